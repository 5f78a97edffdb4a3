"""Tiny models of the Hugging Face causal families, site by site against bare hooks."""

from pathlib import Path

import pytest
import transformers

import hookpatch as hp

from support import survey
from support.cases import make_prompt_pairs
from support.zoo import FAMILIES, build_tiny_model

ALL = set(survey.KINDS)
PARALLEL, EXPERTS = ALL - {"resid_mid"}, ALL - {"neuron"}
STREAM = {"resid_pre", "resid_post"}
HEADS = STREAM | {"attn_out", "mlp_out", "head", "head_out"}
REQUIRED = {
    **dict.fromkeys(
        ["gpt2", "opt", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"], ALL
    ),
    **dict.fromkeys(["phi3", "olmo2", "granite", "starcoder2", "bert"], ALL),
    **dict.fromkeys(["gptj", "gpt_neox", "phi", "cohere"], PARALLEL),
    **dict.fromkeys(["mixtral", "qwen3_moe", "gpt_oss"], EXPERTS),
    **dict.fromkeys(["gpt_neo", "bloom", "falcon", "mpt"], HEADS),
    **dict.fromkeys(["mamba", "jamba", "lfm2", "qwen3_next", "gemma4_text"], STREAM),
    **{key: set() for key in ["dory", "xlnet"]},
}
# One of each structure: fused, flat, grouped and windowed, branch-normed, scaled, parallel with one
# norm, post-norm, experts with sinks, summed inside, in place, recurrent, hybrid, looped,
# and time-first.
QUICK = [
    "gpt2",
    "opt",
    "mistral",
    "gemma2",
    "olmo2",
    "granite",
    "cohere",
    "bert",
    "gpt_oss",
    "bloom",
    "falcon",
    "mamba",
    "jamba",
    "gemma4_text",
    "dory",
    "xlnet",
]
MINIMUM_COUNTS = {
    "edges": 105,
    "resid_pre": 180,
    "resid_post": 180,
    "head": 170,
    "attn_out": 145,
    "mlp_out": 145,
    "q": 160,
    "k": 160,
    "v": 160,
}
WITH_EDGES = [
    "gpt2",
    "gpt_neox",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "olmo2",
    "phi3",
]
POPULAR_FAMILIES = [
    *("llama", "qwen2", "qwen3", "gemma2", "gemma3_text"),
    *("mistral", "gpt_oss", "olmo2", "gpt_neox", "gpt2"),
]
TABLE = Path(__file__).parents[2] / "docs" / "families.md"


@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.zoo) for f in FAMILIES]
)
@pytest.mark.slow
def test_each_site_is_right_or_refused(family, request):
    report = survey.survey_family(family)
    if cache := getattr(request.config, "cache", None):
        cache.set(f"families/{family}", report)
    assert report["edges"] == "yes" or family not in WITH_EDGES
    assert {kind for kind in survey.KINDS if report[kind] == "yes"} >= REQUIRED.get(family, set())


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
@pytest.mark.slow
def test_eager_attention_supports_every_site(family):
    report = survey.survey_family(family, attn_implementation="eager")
    assert set(report.values()) == {"yes", "tokens"}


def test_attention_bypassing_interface_rejects_only_q_k_and_v():
    module = build_tiny_model("gpt2", attn_implementation="eager", reorder_and_upcast_attn=True)
    assert set(hp.wrap(module).check().refused) == {"q", "k", "v"}


@pytest.mark.parametrize(
    ("family", "kind", "reason"),
    [
        ("bitnet", "head", "heads are mixed"),
        ("mixtral", "neuron", "mixture of experts"),
        ("gpt_neox", "resid_mid", "before the MLP reads it"),
        ("mamba", "head", "no softmax attention"),
        ("dory", "resid_pre", "more than once"),
    ],
)
def test_unsupported_site_error_names_site_and_reason(family, kind, reason):
    if family not in FAMILIES:
        pytest.skip(f"This transformers has no {family}.")
    with pytest.raises(hp.SiteError, match=f"'{kind}'.*{reason}"):
        hp.patch_sweep(build_tiny_model(family), *make_prompt_pairs(), site=kind)


def test_hybrid_model_head_sweep_covers_only_attention_layers():
    result = hp.patch_sweep(build_tiny_model("lfm2"), *make_prompt_pairs(), site="head")
    assert result.patched["layer"].values.tolist() == [1, 3]


def format_table(columns, reports):
    rows = [["family", *columns, "executor"], ["---"] * (len(columns) + 2)]
    for family, report in reports.items():
        marks = ["✓" if report[column] == "yes" else "-" for column in columns]
        rows.append([family, *marks, report["rung"]])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


@pytest.mark.zoo
def test_coverage_and_its_table(request):
    """The reports are those that `test_each_site_is_right_or_refused` stored in pytest's cache."""
    reports = {family: request.config.cache.get(f"families/{family}", None) for family in FAMILIES}
    columns = [column for column in reports["gpt2"] if column != "rung"]
    counts = {c: sum(report[c] == "yes" for report in reports.values()) for c in columns}
    fast_count = sum(report["rung"] in ("tokens", "layers") for report in reports.values())
    assert all(counts[column] >= minimum for column, minimum in MINIMUM_COUNTS.items()), counts
    assert fast_count >= 180
    popular_reports = {family: reports.pop(family) for family in POPULAR_FAMILIES}
    totals = ", ".join(f"`{column}` on {count}" for column, count in counts.items())
    text = (
        "# Families\n\n`nox -s zoo -- --update-docs` generates this page from a tiny random model "
        f"of each causal family in transformers {transformers.__version__}.\n"
        "A ✓ means that patching the site gave the same result as bare hooks. A - means that the\n"
        "site is refused, and `hookpatch check MODEL` prints the reason. Module paths were\n"
        "compared on every family. The column `direct` is logit attribution. The executor is the\n"
        "one that ran a default sweep of 12 pairs of different lengths.\n\n"
        f"## Widely used families\n\n{format_table(columns, popular_reports)}\n"
        f"## Totals\n\nOf {len(FAMILIES)} families, {fast_count} run on the `tokens` or `layers` "
        f"executor. These work: {totals}.\n\n"
        f"## Other families\n\n{format_table(columns, reports)}"
    )
    if request.config.getoption("--update-docs"):
        TABLE.write_text(text, encoding="utf-8")
