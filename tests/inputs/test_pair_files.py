"""Reading pair files, both tool-generated and manually edited."""

import json

import numpy as np
import pandas as pd
import pytest

import hookpatch as hp

CLEAN, CORRUPTED = ["Ann, Bo and", 'He said "07'], ["Ann, Cy and", 'He said "08']
ANSWERS, FOILS = [" None", "07"], [" NA", "08"]
ROWS = list(zip(CLEAN, CORRUPTED, ANSWERS, FOILS, strict=True))
CSV = """clean,corrupted,target,foil
"Ann, Bo and","Ann, Cy and", None, NA
"He said ""07","He said ""08",07,08
"""


def make_records(*names):
    return [dict(zip(names, row, strict=True)) for row in ROWS]


NATIVE = make_records("clean", "corrupted", "target", "foil")
LISTED = [{"clean": a, "corrupt": b, "answers": [c], "wrong_answers": [d]} for a, b, c, d in ROWS]
PREFIXES = make_records("clean_prefix", "patch_prefix", "clean_answer", "patch_answer")


def write_and_read_pairs(tmp_path, name, text, **columns):
    path = tmp_path / name
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return hp.read_pairs(path, **columns)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(NATIVE, indent=2)),
        ("a.json", "\ufeff" + json.dumps([row | {"note": 1} for row in NATIVE])),
        ("a.json", json.dumps({"word_idxs": {}, "prompts": LISTED})),
        ("a.json", "\r\n\r\n".join(map(json.dumps, PREFIXES))),
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n,,,\r\n\r\n")),
        ("a.csv", "[My pairs],,,\n\n" + CSV.replace("clean,corrupted", "Clean ,CORRUPTED")),
        (
            "a.csv",
            "sep=;\nclean;corrupted;target;foil\n" + "\n".join(map(";".join, ROWS)),
        ),
        (
            "a.tsv",
            "\tclean\tcorrupted\ttarget\tfoil\n"
            + "".join(f"{i}\t" + "\t".join(row) + "\n" for i, row in enumerate(ROWS)),
        ),
    ],
)
def test_every_file_format_gives_same_pairs(tmp_path, name, text):
    pairs = write_and_read_pairs(tmp_path, name, text)
    assert (pairs.clean, pairs.corrupted, pairs.answers, pairs.foils) == (
        CLEAN,
        CORRUPTED,
        ANSWERS,
        FOILS,
    )


def test_token_ids_answer_sets_and_custom_columns_are_read(tmp_path):
    pairs = write_and_read_pairs(
        tmp_path, "a.csv", "clean,corrupted,correct_idx,incorrect_idx\na,b,5335,1757.0\n"
    )
    assert (pairs.answers, pairs.foils) == ([5335], [1757])
    pairs = write_and_read_pairs(
        tmp_path, "a.json", '[{"clean": "a", "corrupt": "b", "answers": [" x", " y"]}]'
    )
    assert (pairs.answers, pairs.foils) == ([{" x", " y"}], None)
    pairs = write_and_read_pairs(
        tmp_path, "a.csv", "good,bad,label\na,b,52\n", clean="Good", corrupted="bad", answer="label"
    )
    assert (pairs.clean, pairs.answers) == (["a"], ["52"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "clean,corrupted,target,foil\na,b,c\n", "line 2 ends before its 'foil'"),
        ("a.csv", 'clean,corrupted,note\na,b,"x\nc,d,y\ne,f,5"\n', "hold whole rows"),
        ("a.json", '[{"clean": "a", "Clean": "z", "corrupted": "b"}]', "occurs twice"),
        ("a.csv", "clean,corrupted\n", "no pairs"),
        ("a.csv", "good,bad\na,b\n", "no header names"),
        ("a.csv", "clean,corrupted,target\na,b,c\nAnn, Bo,b,c\n", "line 3 has more cells"),
        ("a.csv", "clean,corrupted,target\na,b,c\na,,c\n", "line 3 has no 'corrupted'"),
        ("a.csv", 'clean,corrupted\n"a,b\nc,d\n', "not valid CSV"),
        ("a.csv", "clean,corrupted,target,answer\na,b,c,d\n", "both 'target' and 'answer'"),
        ("a.csv", "clean,corrupted,correct_idx\na,b,Mary\n", "line 2.*not a token id"),
        ("a.csv", "clean,corrupted\né,b\n".encode("cp1252"), "not UTF-8"),
        ("a.json", '[{"clean": "a", "corrupted": "b"},]', "line 1, column 34"),
        ("a.json", '[{"clean": "a", "corrupted": "b", "target": 52}]', "text or an id"),
        ("a.json", json.dumps([NATIVE[0], NATIVE[1] | {"foil": None}]), "record 1 .* no 'foil'"),
        ("a.json", '{"clean": "a", "corrupted": "b"}\n3', "line 2 is not an object"),
    ],
)
def test_invalid_file_raises_with_filename_and_cause(tmp_path, name, text, message):
    with pytest.raises(hp.InputError, match=f"{name}.*{message}"):
        write_and_read_pairs(tmp_path, name, text)


@pytest.mark.parametrize("name", ["wrong_answer", "foils", "incorrect", "corrupted_answer"])
def test_common_foil_column_names_are_recognized(tmp_path, name):
    pairs = write_and_read_pairs(tmp_path, "a.csv", f"clean,corrupted,answer,{name}\na,b,c,d\n")
    assert (pairs.answers, pairs.foils, pairs.unused) == (["c"], ["d"], [])


def test_unused_column_warns_when_foils_are_missing(tmp_path):
    with pytest.warns(hp.HookpatchWarning, match=r"\['other'\] go unused"):
        write_and_read_pairs(tmp_path, "a.csv", "clean,corrupted,answer,other\na,b,c,d\n")


@pytest.mark.parametrize("write", ["to_csv", "to_json"])
@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_list_cells_written_by_pandas_are_read(tmp_path, write, container):
    columns = {"answers": [container([" it's", " b, c"])], "incorrect_idx": [container([7, 8])]}
    frame = pd.DataFrame({"clean": ["a"], "corrupted": ["b"], **columns})
    pairs = write_and_read_pairs(tmp_path, f"a.{write[3:]}", getattr(frame, write)())
    assert (pairs.answers, pairs.foils) == ([{" it's", " b, c"}], [{7, 8}])


def test_nested_fields_are_selected_by_dotted_path(tmp_path):
    record = {"prompt": "a", "flipped": {"prompt": "b"}, "meta": {"name": "c"}}
    columns = {"clean": "prompt", "corrupted": "flipped.prompt", "answer": "meta.name"}
    pairs = write_and_read_pairs(tmp_path, "a.json", json.dumps({"items": [record]}), **columns)
    assert (pairs.clean, pairs.corrupted, pairs.answers) == (["a"], ["b"], ["c"])
