"""Builds the HTML page of an `AttentionResult`."""

from contextlib import suppress

import numpy as np

from hookpatch.errors import InputError
from hookpatch.visualization.pages.details import Details
from hookpatch.visualization.pages.page import Page
from hookpatch.visualization.plots.heatmap import Heatmap
lazy from hookpatch.results.attention import AttentionResult, HeadType

_KEY_DESCRIPTIONS: dict[HeadType, str] = {
    "previous": "the previous token",
    "duplicate": "earlier copies of the token",
    "induction": "what followed earlier copies",
}
_PROMPTS_TOO_LONG_NOTE = (
    "The prompts are too long for a page to hold every head. Choose some with layers=."
)


def build_page(result: AttentionResult) -> Page:
    names = result.head_names
    scores = _compute_head_scores(result)
    patterns = result.get_page_patterns()
    # Most heads default to the first token, so the weight on other tokens shows which are active.
    first_token_weights = result.pattern.isel(key=0, pos=slice(1, None), drop=True)
    activity = 1 - first_token_weights.sum(["example", "pos"]) / first_token_weights.count(
        ["example", "pos"]
    )
    unit = "attention off the first token"
    cell_names = np.reshape(names, activity.shape)
    top_head_descriptions = (
        f"{names[int(head_scores.argmax())]} attends most to "
        f"{_KEY_DESCRIPTIONS[head_type]} ({head_scores.max():.2f})"
        for head_type, head_scores in scores.items()
    )
    facts = {
        name: [
            f"Mean weight on {_KEY_DESCRIPTIONS[head_type]}: {head_scores[i]:.2f}"
            for head_type, head_scores in scores.items()
        ]
        for i, name in enumerate(names)
    }
    initial_selection = names[int(np.nan_to_num(activity.values).argmax())]
    return Page(
        f"{result.model}: attention",
        ("; ".join(top_head_descriptions) or "The prompts have one token, which attends to itself")
        + ".",
        notes=describe_omitted_examples(len(patterns), result.pattern.sizes["example"]),
        heatmap=Heatmap.from_array(activity, "head", unit, is_fraction=True, names=cell_names),
        details=Details(initial_selection, facts, heads=names, patterns=patterns),
    )


def describe_omitted_examples(shown_count: int, example_count: int) -> list[str]:
    """Return a note if the page omits the attention patterns of some examples."""
    if shown_count == example_count:
        return []
    if not shown_count:
        return [_PROMPTS_TOO_LONG_NOTE]
    return [
        f"The page holds the attention patterns of {shown_count} of {example_count} examples, the "
        "first that fit. For others, call hp.attention on them, or on fewer layers."
    ]


def _compute_head_scores(result: AttentionResult) -> dict[HeadType, np.ndarray]:
    """Return the per-head scores of each head type that has matching keys in these prompts."""
    scores: dict[HeadType, np.ndarray] = {}
    for head_type in _KEY_DESCRIPTIONS:
        with suppress(InputError):
            scores[head_type] = result.score(head_type).values.ravel()
    return scores
