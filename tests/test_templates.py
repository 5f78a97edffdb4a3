"""Generating datasets from templates."""

import functools

import pytest

import hookpatch as hp

from support.cases import assert_close

NAMES = ["Mary", "John", "Anna", "Tom", "Bartholomew"]
ABB = "When {A} and {B} went to the {place}, {B} gave a drink to"
ABA = "When {A} and {B} went to the {place}, {A} gave a drink to"
FILLS = {"A": NAMES, "B": NAMES[::-1], "place": ["store", "old harbour", "Tom Tom Club"]}


def make_ioi_pairs(model, **options):
    options = {"answer": " {A}", "foil": " {B}", "fills": FILLS, "n": 24} | options
    return hp.make_pairs(model, ABB, ABA, **options)


def test_generated_pairs_are_unique_filled_and_seeded(text_model):
    pairs = make_ioi_pairs(text_model)
    assert len(set(pairs.clean)) == 24 and list(pairs.positions) == [
        "A",
        "B",
        "place",
        "B2",
        "last",
    ]
    for i, record in enumerate(pairs.records):
        slots = record["slots"]
        assert slots["A"] != slots["B"] and "Bartholomew" not in (slots["A"], slots["B"])
        assert (pairs.clean[i], pairs.corrupted[i]) == (ABB.format(**slots), ABA.format(**slots))
        assert (pairs.answers[i], pairs.foils[i]) == (f" {slots['A']}", f" {slots['B']}")
    assert list(pairs.left_out) == ["prompts of unequal length"] and "left out" in str(pairs)
    assert make_ioi_pairs(text_model) == pairs != make_ioi_pairs(text_model, seed=1)


def test_slot_position_is_correct_when_its_value_repeats(text_model):
    pairs = make_ioi_pairs(text_model)
    result = hp.patch_sweep(text_model, pairs, layers=0)
    assert result.effect["pos"].values.tolist() == ["A", "B", "place", "B2", "last"]
    assert any("Club, Tom" in prompt for prompt in pairs.clean)
    # In the first layer, the one token that differs accounts for the entire effect.
    assert (result.effect.drop_sel(pos="B2") == 0).all()
    assert abs(result.recovery.sel(pos="B2") - 1).max() < 1e-2


def test_templates_support_tuple_fills_template_lists_and_subword_slots(text_model):
    nouns = [("cat", "cats"), ("dog", "dogs")]
    pairs = hp.make_pairs(
        text_model,
        ["The {noun[0]} near the {other}s", "A {{{other}}} and the {noun[0]}"],
        ["The {noun[1]} near the {other}s", "A {{{other}}} and the {noun[1]}"],
        answer=" is",
        fills={"noun": nouns, "other": ["car"]},
        n=4,
    )
    assert sorted(pairs.clean)[::2] == ["A {car} and the cat", "The cat near the cars"]
    first = pairs.clean.index("The cat near the cars")
    assert pairs.foils is None and pairs.positions["noun"][first] == hp.Span("cat")
    assert pairs.positions["other"][first] == 5


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("The {x}s near it", "old cat", {"x": (2, 3)}),
        ("It lasted from 19{x} to", "32", {"x": 4}),
        ("She is {x} and he is un{x}", "happy", {"x": hp.Span("happy"), "x2": 7}),
    ],
)
def test_subword_slot_resolves_to_containing_tokens(text_model, template, value, expected):
    pairs = hp.make_pairs(
        text_model, template + " a", template + " b", answer=" c", fills={"x": [value]}, n=1
    )
    assert {name: positions[0] for name, positions in pairs.positions.items()} == expected | {
        "last": -1
    }


def test_difference_outside_slots_gets_changed_column(text_model):
    sides = "{A} met me. He waved to", "{A} met me. She waved to"
    pairs = hp.make_pairs(text_model, *sides, answer=" me", fills={"A": ["Tom"]}, n=1)
    recovery = hp.patch_sweep(text_model, pairs, layers=0).recovery[0].to_series()
    assert recovery.to_dict() == pytest.approx({"A": 0, "last": 0, "changed": 1}, abs=1e-3)


def test_mean_ablation_uses_named_positions_of_reference(text_model):
    def make_single_pair(a, b):
        sides = "Then {A} met {B} and waved", "Then {A} met {B} and went"
        return hp.make_pairs(text_model, *sides, answer=" {A}", fills={"A": [a], "B": [b]}, n=1)

    pairs, reference = make_single_pair("Tom", "Mary"), make_single_pair("Mary", "Tom")
    mean = functools.partial(hp.ablation_sweep, text_model, pairs, fill="mean", layers=0)
    numbered = mean(reference=reference.clean).effect
    assert (numbered.sel(pos=[2, 4]) != 0).all()
    assert_close(
        mean(reference=reference).effect.sel(pos=["A", "B"]).values,
        numbered.sel(pos=[2, 4]).values,
        1,
    )


def test_too_few_fills_warn(text_model):
    with pytest.warns(hp.HookpatchWarning, match="Only 36 of the 50 pairs.* 24 fills gave"):
        make_ioi_pairs(text_model, n=50)


def test_saved_dataset_keeps_named_positions(text_model, tmp_path):
    pairs = make_ioi_pairs(text_model)
    pairs.save(tmp_path / "pairs.json")
    read = hp.read_pairs(tmp_path / "pairs.json")
    for name in ("clean", "corrupted", "answers", "foils", "positions", "unused"):
        assert getattr(read, name) == getattr(pairs, name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fills": {"A": NAMES}}, r"no values for the slots \['B', 'place'\]"),
        ({"fills": FILLS | {"place": "store"}}, "must be a list"),
        ({"fills": FILLS | {"A": ["Tom"], "B": ["Tom"]}}, "need 2 different values"),
        ({"answer": " {A"}, "is not a valid template"),
        ({"answer": " {A[9]}"}, "cannot be filled"),
        ({"answer": " {A} {B}"}, "No pair can be made.*an answer of several tokens"),
        ({"answer": [" a", " b"], "foil": [" a", " b", " c"]}, "differ in length"),
        ({"n": 0}, "n"),
    ],
)
def test_invalid_templates_raise(text_model, options, message):
    with pytest.raises(hp.InputError, match=message):
        make_ioi_pairs(text_model, **options)
