"""Reading texts and chats from files and tables, and accepting list-like containers."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hookpatch as hp

from support.cases import make_prompt_pairs
from support.chat_templates import QUESTION, build_chat_model
from support.models import get_shared_model

TEXTS = ["Name a river.", ' Say "hi",\nthen stop ', "42"]
CHATS = [[QUESTION], [QUESTION, {"role": "assistant", "content": "The"}]]
WRITERS = {
    "records.json": lambda frame, path: frame.to_json(path, orient="records", indent=2),
    "columns.json": lambda frame, path: frame.to_json(path),
    "lines.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "lines.txt": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "table.csv": lambda frame, path: frame.to_csv(path),
    "table.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "table.parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize("values", [TEXTS, CHATS])
@pytest.mark.parametrize("name", WRITERS)
def test_single_text_column_is_read_from_file(tmp_path, name, values):
    WRITERS[name](pd.DataFrame({"prompt": values, "label": range(len(values))}), tmp_path / name)
    assert hp.read_texts(tmp_path / name) == values


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (json.dumps(TEXTS, indent=2), TEXTS),
        ("\n".join(map(json.dumps, TEXTS)), TEXTS),
        (json.dumps(CHATS), CHATS),
        ("\n".join(map(json.dumps, CHATS)), CHATS),
        (json.dumps(CHATS[1]), CHATS[1:]),
        (json.dumps({"messages": CHATS[1]}), CHATS[1:]),
        (json.dumps({"prompts": TEXTS}), TEXTS),
        (json.dumps({"name": "mine", "data": TEXTS}), TEXTS),
        (json.dumps([{"id": "a", "text": text} for text in TEXTS]), TEXTS),
    ],
)
def test_json_texts_and_chats_are_read(tmp_path, content, expected):
    (tmp_path / "data.json").write_text(content)
    assert hp.read_texts(tmp_path / "data.json") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,response\nHi,Ho\n", r"each of \['prompt', 'response'\].*column="),
        ("a.csv", "Oslo is in Norway.,1\nLima is in Peru.,1\n", "no header names"),
        ("a.csv", "text,label\nHi,1\n,0\n", "line 3: 'text' is ''"),
        ("a.csv", "text\nHello, world\n", "more cells than the header"),
        ("a.csv", "text,label\nHi,1\nTotal,1\n", "may be a footer"),
        ("a.csv", "```csv\ntext,label\nHi,1\n```\n", "may be a footer"),
        ("a.csv", "word\ncat\ninput\nhouse\n", "no header names"),
        ("a.csv", "question,answer\n12,Yes\n", "could be the column"),
        ("a.json", '[{"source": "wiki", "input_ids": [1]}]', "could be the column"),
        ("a.json", '[{"id": "x1", "turns": [{"from": "me"}]}]', "neither text nor a chat"),
        ("a.json", '{"train": [{"q": "a"}], "test": [{"q": "b"}]}', "holds records"),
        ("a.json", '[{"label": 1}]', "no column of texts"),
        ("a.json", "[]", "holds no text"),
        ("a.jsonl", '{"role": "user", "content": "Hi"}\n' * 2, "is one message"),
        ("a.parquet", "text", "could not be read as Parquet"),
    ],
)
def test_ambiguous_file_raises_with_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(hp.InputError, match=message):
        hp.read_texts(tmp_path / name)


@pytest.mark.parametrize("build_table", [pd.DataFrame, datasets.Dataset.from_dict])
def test_table_input_uses_text_column(build_table):
    model = build_chat_model()
    actual = hp.score(model, build_table({"claim": TEXTS, "label": [0, 1, 0]}), hp.loss())
    assert actual.equals(hp.score(model, TEXTS, hp.loss()))
    table = build_table({"claim": TEXTS, "reply": TEXTS[::-1]})
    assert hp.read_texts(table, column="reply") == TEXTS[::-1]
    with pytest.raises(hp.InputError, match="could be the column"):
        hp.score(model, table, hp.loss())


def test_dataset_is_accepted_in_any_format_but_streams_and_splits_raise():
    model, dataset = build_chat_model(), datasets.Dataset.from_dict({"text": TEXTS})
    expected = hp.score(model, TEXTS, hp.loss())
    assert hp.score(model, dataset.with_format("torch"), hp.loss()).equals(expected)
    for table in (dataset.to_iterable_dataset(), datasets.DatasetDict(train=dataset)):
        with pytest.raises(hp.InputError, match="give one split"):
            hp.score(model, table, hp.loss())


def test_single_column_tsv_may_contain_commas(tmp_path):
    (tmp_path / "a.tsv").write_text("text\nHello, world\n")
    assert hp.read_texts(tmp_path / "a.tsv") == ["Hello, world"]


def test_pairs_are_read_from_parquet_and_dataset(tmp_path):
    columns = {"clean": CHATS, "corrupted": CHATS[::-1], "answer": ["a", "b"]}
    pd.DataFrame(columns).to_parquet(tmp_path / "pairs.parquet")
    for source in (tmp_path / "pairs.parquet", datasets.Dataset.from_dict(columns)):
        pairs = hp.read_pairs(source)
        assert [pairs.clean, pairs.corrupted, pairs.answers] == list(columns.values())


@pytest.mark.parametrize(
    "convert", [np.array, lambda values: pd.Series(values, index=range(len(values), 0, -1))]
)
def test_arrays_and_series_behave_like_lists(convert):
    model = build_chat_model()

    def run_calls(convert):
        columns = ["ab", "cd"], ["xb", "xd"], [5, 6], [6, 5]
        pairs = hp.Pairs(*map(convert, columns), positions={"first": convert([0, 0])})[[1, 0]]
        sites = convert(["mlp_L0", "attn_L1_H2"])
        return [
            hp.patch_sweep(model, pairs, site=sites).patched.values.tolist(),
            hp.path_sweep(model, pairs, receivers=sites[1:]).patched.values.tolist(),
            hp.faithfulness(model, pairs, edges=sites).circuit.values.tolist(),
            list(hp.capture(model, pairs, sites)),
            hp.logit_lens(model, pairs, tokens=convert([5, 6])).rank(6).values.tolist(),
            hp.make_pairs(
                model, convert(["{a}b"]), "xb", answer=" ", fills={"a": ["c"]}, n=1
            ).clean,
        ]

    assert run_calls(convert) == run_calls(list)


def test_numpy_integers_are_accepted_as_token_ids():
    [ids], _ = make_prompt_pairs([5])
    assert hp.score(get_shared_model("llama"), list(ids.numpy())).equals(
        hp.score(get_shared_model("llama"), [ids])
    )


NONBLANK_TEXT = st.text(min_size=1).filter(str.strip)
PROMPT = NONBLANK_TEXT | st.lists(st.integers(0, 9), min_size=1) | st.sampled_from(CHATS)
ONE_ANSWER = st.text(min_size=1) | st.integers(0, 9) | st.sampled_from(["a ", "[]", "7"])
ANSWER = ONE_ANSWER | st.sets(ONE_ANSWER, min_size=2, max_size=3)


@given(st.lists(st.tuples(PROMPT, PROMPT, ANSWER, ANSWER), min_size=1, max_size=3))
def test_pairs_round_trip_through_json(tmp_path_factory, rows):
    positions = {"A": [0] * len(rows), "a": [-1] * len(rows)}
    pairs = hp.Pairs(*map(list, zip(*rows, strict=True)), positions=positions)
    pairs.save(path := tmp_path_factory.mktemp("pairs") / "pairs.json")
    loaded = hp.read_pairs(path)
    for name in ("clean", "corrupted", "answers", "foils", "positions"):
        assert getattr(loaded, name) == getattr(pairs, name)
