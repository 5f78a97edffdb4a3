"""The CLI commands and their import cost."""

import io
import json
import re
import subprocess
import sys

import numpy as np
import pytest

import hookpatch as hp
from hookpatch.cli import main

from support.processes import run_two_ranks


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Return a function that runs a command in `tmp_path`: (exit code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["hookpatch", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="module")
def folder(text_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    text_model.module.save_pretrained(path)
    text_model.tokenizer.save_pretrained(path)
    return path


def list_output_files(tmp_path):
    return sorted(path.name for path in (tmp_path / "results").iterdir())


@pytest.mark.slow
def test_sweep_finds_known_gpt2_ioi_heads(command, tmp_path):
    code, out, _ = command("sweep")
    assert code == 0 and list_output_files(tmp_path) == [
        "sweep.html",
        "sweep.png",
        "sweep.safetensors",
    ]
    top = hp.load(tmp_path / "results" / "sweep.safetensors").top(8).set_index("name")["effect"]
    # Wang et al.'s S-inhibition, induction and negative name mover heads.
    assert min(top[["attn_L8_H6", "attn_L8_H10", "attn_L5_H5"]]) > 0 > top["attn_L10_H7"]
    assert "attn_L10_H7" in out and "12 layers by 12 heads, on 16 examples" in out


@pytest.mark.slow
def test_run_on_one_example_reproduces_published_baselines(command, tmp_path):
    pair = hp.read_pairs().records[0]
    del pair["foil"]
    (tmp_path / "pairs.json").write_text(json.dumps([pair, pair]))
    code, out, _ = command(
        "run",
        "--dataset",
        "pairs.json",
        "--example_index",
        1,
        "--top_k",
        3,
        "--edge-threshold",
        0.1,
    )
    scores = json.loads((tmp_path / "results" / "scores.json").read_text())
    assert code == 0 and "Sufficiency" in out and scores["example"] == pair
    assert (scores["clean_logit_diff"], scores["corrupted_logit_diff"]) == pytest.approx(
        (1.66, -2.48), abs=0.01
    )
    assert (
        scores["top_k_components"][0]["name"] == "mlp_L0"
        and scores["config"]["edge_threshold"] == 0.1
    )
    assert {"all_component_scores.json", "circuit_graph.png", "report.html"} < set(
        list_output_files(tmp_path)
    )


@pytest.mark.parametrize(
    ("arguments", "says", "writes"),
    [
        (["edges", "--metric", "kl", "--top-k", 30], "CPR", "edges_report.html"),
        (["edges", "--metric", "kl", "--recovery", 0.3], "held-out", "edges_mib.json"),
        (["edges", "--top-k", 60, "--format", "svg"], "lie on a path", "edges_graph.svg"),
        (["run", "--top-k", 3, "--format", "pdf"], "Ranking", "circuit_graph.pdf"),
        (["scope", "Big Ben", "--format", "pdf"], "The target is", "scope.pdf"),
        (["lens", "The capital of", "--token", " Paris"], "rank", "lens.png"),
        (
            [
                "scope",
                "Big Ben is",
                "x",
                "--source-pos",
                "Ben",
                "--target-layer",
                "0-1",
                "--contains",
                "e",
            ],
            "of 8 hold",
            "scope.png",
        ),
        (
            ["sweep", "--site", "mlp_out", "--by", "layer", "--no-bos", "--dtype", "bfloat16"],
            "mlp_L",
            "sweep.png",
        ),
    ],
)
def test_command_prints_summary_and_writes_files(
    command, folder, tmp_path, arguments, says, writes
):
    code, out, _ = command(*arguments, "--model", folder)
    assert code == 0 and says in out and writes in list_output_files(tmp_path)


def test_command_preserves_unrelated_checkpoints(command, folder, tmp_path):
    unrelated_checkpoint = tmp_path / "results" / ".checkpoint" / "of another"
    unrelated_checkpoint.mkdir(parents=True)
    assert command("sweep", "--model", folder)[0] == 0
    assert list(unrelated_checkpoint.parent.iterdir()) == [unrelated_checkpoint]


@pytest.mark.parametrize(
    ("names", "code"), [("clean_prefix,patch_prefix", 0), ("clean,corrupted", 2)]
)
def test_only_prefix_columns_are_aligned_by_default(command, folder, tmp_path, names, code):
    (tmp_path / "a.csv").write_text(f"{names},answer\nThe uncle,The uncles, has\n")
    actual, out, err = command("sweep", "--model", folder, "--dataset", "a.csv")
    assert actual == code and ("--align ends" in err if code else "1 pair(s) of unequal" in out)


def test_check_prints_sites_and_executor(command, folder):
    code, out, _ = command("check", folder)
    assert code == 0 and "pattern" in out and "rung='tokens'" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--dataset", "gone.csv"], "gone.csv could not be read"),
        (["run", "--dataset", "bare.csv"], "--answer-column"),
        (["run", "--example-index", 99], "pairs 0 to 15"),
        (["run", "--output", "bare.csv/x"], "cannot be written"),
        (["sweep", "--layers", "a"], "not a list of numbers"),
        (["sweep", "--layers", "1,3-2"], "not a list of numbers"),
        (["sweep", "--site", "haed"], "Nearest: 'head'"),
        (["sweep", "--device", "abacus"], "cannot be used"),
    ],
)
def test_bad_input_prints_one_line_error_and_exits_with_code_2(
    command, folder, tmp_path, arguments, message
):
    (tmp_path / "bare.csv").write_text("clean,corrupted\na,b\n")
    code, out, err = command(*arguments, "--model", folder)
    assert (code, out) == (2, "") and message in err and len(err.splitlines()) == 1
    assert not (tmp_path / "results").exists()


def test_torchrun_writes_single_process_result_from_one_rank(command, folder, tmp_path):
    out = run_two_ranks(
        "-m", "hookpatch", "run", "--model", folder, "--top-k", 3, "--output", tmp_path / "two"
    ).stdout
    command("run", "--model", folder, "--top-k", 3)
    distributed_result, single_process_result = (
        hp.load(tmp_path / "two"),
        hp.load(tmp_path / "results"),
    )
    assert out.count("== Ranking") == 1 and distributed_result.nodes == single_process_result.nodes
    np.testing.assert_allclose(
        distributed_result.validation, single_process_result.validation, rtol=1e-3, atol=1e-3
    )


@pytest.mark.slow
def test_successful_command_writes_nothing_to_stderr(folder):
    words = [sys.executable, "-m", "hookpatch", "check", folder]
    assert subprocess.run(words, check=True, capture_output=True, text=True).stderr == ""


def test_help_does_not_import_torch_numpy_or_transformers():
    code = "import sys, hookpatch.cli as c; c.app(['run', '--help'], standalone_mode=False)"
    code += "; print(*sys.modules)"
    out = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout
    assert "--top-k" in out and not {"torch", "numpy", "transformers"} & set(out.split())


def test_unencodable_tokens_are_escaped_on_stdout(command, folder, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", pipe)
    assert command("lens", "は", "--model", folder)[0] == 0
    pipe.flush()
    assert b"\\u306f" in pipe.buffer.getvalue()


def test_sweep_runs_loss_ablation_on_text_file(command, folder, text_model, tmp_path):
    (tmp_path / "texts.txt").write_bytes(b"\xef\xbb\xbfA cat sat. \r\n\r\nDogs bark at night\r\n")
    options = "--metric", "loss", "--dataset", "texts.txt", "--fill", "mean", "--layers", "1"
    code, out, _ = command("sweep", "--model", folder, *options)
    texts = ["A cat sat.", "Dogs bark at night"]
    expected = hp.ablation_sweep(text_model, texts, hp.loss(), fill="mean", site="head", layers=1)
    actual = hp.load(tmp_path / "results" / "sweep.safetensors")
    assert code == 0 and "mean ablation" in out
    np.testing.assert_allclose(actual.patched, expected.patched, atol=1e-4)


@pytest.mark.slow
def test_learned_edges_report_compares_with_eap_ig_on_held_out_pairs(command, folder, tmp_path):
    words = [f"{a} {b}" for a in "abcdefgh" for b in "ijklmnop"]
    rows = [
        {"clean": f"{w} is", "corrupted": "x y is", "target": " a", "foil": " b"} for w in words
    ]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    arguments = "edges", "--model", folder, "--method", "learned", "--steps", 2, "--top-k", 30
    code, out, _ = command(*arguments, "--dataset", "pairs.json")
    scores = hp.load(tmp_path / "results" / "edges.safetensors")
    assert code == 0 and len(scores.circuit) == 30 and len(scores.held_out.clean) == 16
    assert re.search(r"edges +learned +EAP-IG", out) and "on the held-out examples" in out
    code, out, _ = command(*arguments, "--dataset", "pairs.json", "--recovery", 0.1)
    searched, tested = re.findall(r"recover (-?\d\.\d+)", out)
    assert code == 0 and searched == tested and "on 16 held-out" in out
    code, _, error = command(*arguments)
    assert code == 2 and "Of 16 pairs, 12 are left to learn from, which is too few" in error


@pytest.mark.parametrize("column", [[], ["--column", "prompt"]])
def test_sweep_reads_texts_from_jsonl(command, folder, text_model, tmp_path, column):
    texts = ["A cat sat.", "Dogs bark"]
    records = [{"prompt": text, "reply": "No" if column else None} for text in texts]
    (tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = "--metric", "loss", "--dataset", "texts.jsonl", "--layers", "1", *column
    assert command("sweep", "--model", folder, *options)[0] == 0
    actual = hp.load(tmp_path / "results" / "sweep.safetensors").clean
    np.testing.assert_allclose(actual, hp.score(text_model, texts, hp.loss()), atol=1e-4)
