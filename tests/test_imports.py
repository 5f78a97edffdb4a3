"""Imports go in one direction, and the engine is reached through its list of exports."""

import ast
import re
from pathlib import Path

import pytest

import hookpatch

ROOT = Path(hookpatch.__file__).parent
# A place imports only from its own line and those above it. docs/architecture.md explains them.
ORDER = [
    "errors",
    "utils",
    "hooks",
    "backends",
    "adapters",
    "inputs",
    "metrics",
    "engine",
    "check generation",
    "model",
    "experiment templates",
    "interactive mappings directions",
    "visualization",
    "results",
    "methods",
    "toy loading cli",
    "__main__",
]
LEVEL = {name: level for level, names in enumerate(ORDER) for name in names.split()}
FILES = sorted(set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"})


def list_package_imports(path):
    """Yield the dotted name of all that a file imports from the package."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hookpatch"):
            yield from (f"{node.module}.{alias.name}".split(".")[1:] for alias in node.names)


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_follow_layer_order(path):
    place = path.relative_to(ROOT).with_suffix("").parts[0]
    for target, *inside in list_package_imports(path):
        assert target in (place, "__version__") or LEVEL[target] < LEVEL[place], target
        assert target != "engine" or place == "engine" or len(inside) == 1, inside


def test_private_torch_and_transformers_names_appear_only_in_compat():
    private = re.compile(r"torch\._|\._forward_|_hf_hook|_orig_mod|[\"']_attn_impl|\._base\b")
    found = [path.name for path in FILES if private.search(path.read_text(encoding="utf-8"))]
    assert found == ["compat.py"]
