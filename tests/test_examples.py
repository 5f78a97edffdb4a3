"""Every example, and all the Python in the manual, runs."""

import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("ignore:The model does not predict")
ROOT = Path(__file__).parent.parent


def extract_python_code(page):
    return "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )


PAGES = [page for page in sorted(ROOT.glob("docs/**/*.md")) if extract_python_code(page)]
PROGRAMS = [
    pytest.param(ROOT / "README.md", marks=pytest.mark.slow),  # CI runs only this one.
    *(
        pytest.param(path, marks=pytest.mark.examples)
        for path in [*sorted(ROOT.glob("examples/*.py")), *PAGES]
    ),
]
EXPECTED_OUTPUT = {
    # The negative name mover and the induction head of Wang et al. (2022).
    "README.md": ["attn_L10_H7", "attn_L5_H5"],
    "toy_layer_trace.py": ["Verdict: early", "Verdict: late"],
    "ioi_path_patching.py": [
        f"attn_L{head.replace('.', '_H')}@"
        for head in (
            "9.9",
            "9.6",
            "10.0",
            "10.7",
            "11.10",
            "8.6",
            "8.10",
            "7.9",
            "7.3",
            "5.5",
            "6.9",
        )
    ],
}


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
def test_example_runs_and_prints_expected_output(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if path.suffix == ".md":
        (tmp_path / "page.py").write_text(extract_python_code(path), encoding="utf-8")
    runpy.run_path(str(tmp_path / "page.py" if path.suffix == ".md" else path))
    printed = capsys.readouterr().out
    assert printed and all(text in printed for text in EXPECTED_OUTPUT.get(path.name, []))
