"""`load`: load any saved result, dispatching on the kind in its file's metadata."""

from pathlib import Path
from typing import Any

import hookpatch
from hookpatch.errors import InputError
from hookpatch.utils import files

# Maps to public class names, so that a file's metadata cannot trigger an arbitrary import.
_CLASS_NAMES_BY_KIND = {
    "affine": "Affine",
    "attention": "AttentionResult",
    "capture": "Activations",
    "circuit": "Circuit",
    "directions": "Directions",
    "edges": "EdgeScores",
    "faithfulness": "Faithfulness",
    "lens": "LensResult",
    "scope": "ScopeResult",
    "subspaces": "Subspaces",
    "sweep": "SweepResult",
    "top examples": "TopExamples",
}


def load(path: files.PathLike) -> Any:
    """Return a result that hookpatch saved, or a MIB circuit. No code in the file is executed.

    Example:
        >>> hp.logit_lens("gpt2", "Hello there").save("lens.safetensors")
        >>> hp.load("lens.safetensors").top_token.shape
        (1, 12, 3)
    """
    path = Path(path)
    path = path.parent if path.name == "scores.json" else path
    path = path / "circuit.safetensors" if path.is_dir() else path
    try:
        kind = str(files.read_metadata(path)["kind"])
    except InputError:
        if path.suffix.lower() == ".json":
            return hookpatch.EdgeScores.from_mib(path)
        raise
    if kind not in _CLASS_NAMES_BY_KIND:
        raise InputError(f"{path} holds a {kind!r}, which this version of hookpatch cannot open.")
    return getattr(hookpatch, _CLASS_NAMES_BY_KIND[kind]).load(path)
