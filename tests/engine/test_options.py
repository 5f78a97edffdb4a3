"""Progress bars."""

import sys

import hookpatch as hp

from support.cases import make_prompt_pairs
from support.models import get_shared_model


def test_progress_bar_has_label_and_rarely_redraws_without_terminal(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    hp.patch_sweep(get_shared_model("gpt2"), *make_prompt_pairs(), rung="plain", progress=True)
    drawn = capsys.readouterr().err.split("\r")[1:]
    assert len(drawn) == 2 and all(bar.startswith("patching:") for bar in drawn)
