"""Builds the HTML page and the heatmap of a `Circuit`."""

from dataclasses import replace

import numpy as np
import pandas as pd

from hookpatch.results import sweep_view
from hookpatch.results.attention_view import describe_omitted_examples
from hookpatch.results.sweep import SweepMetadata
from hookpatch.utils.text import Section, escape_text
from hookpatch.visualization.pages.details import Details
from hookpatch.visualization.pages.page import Page
from hookpatch.visualization.plots.heatmap import Heatmap
lazy from hookpatch.results.circuit import Circuit

_MAX_PROMPTS = 20
_ROLE_DESCRIPTIONS = {
    "helps": "It helps",
    "works against": "It works against the answer",
    "unclear": "Its role is unclear",
    "none": "It has no role",
}


def build_page(circuit: Circuit) -> Page:
    about = circuit.scores.about
    details = _build_details(circuit)
    legend = ["Blue helps and red works against the answer, in all pictures."]
    if circuit.attention is not None:
        legend += describe_omitted_examples(len(details.patterns), len(circuit.scores.clean))
    return Page(
        f"Circuit of {about.model}",
        _describe_finding(circuit),
        circuit.notes,
        build_heatmap(circuit),
        circuit.graph,
        details=details,
        legend=legend,
        sections=[*circuit.build_sections(), *_build_prompt_sections(about)],
    )


def build_heatmap(circuit: Circuit) -> Heatmap:
    scores = circuit.scores
    layer_heatmap = sweep_view.build_layer_heatmap(
        scores.mean(scores.effect), f"change in {scores.about.metric}"
    )
    assert layer_heatmap is not None
    return replace(layer_heatmap, is_lower_better=not scores.about.higher_is_better)


def _describe_finding(circuit: Circuit) -> str:
    nodes = circuit.nodes
    last_row = circuit.validation.iloc[-1]
    if not np.isfinite(last_row["recovery"]):
        return "No circuit was found, as there is no gap between the two runs to explain."
    subject = f"the top {len(nodes)} of {circuit.scores.patched[0].size} heads and MLPs"
    column = "recovery"
    test_description = f"Restoring {subject}"
    if np.isfinite(last_row.get("faithfulness", np.nan)):
        column = "faithfulness"
        test_description = f"Keeping only {subject}"
    return (
        f"{test_description} recovers {last_row[column]:z.0%} of the gap in "
        f"{circuit.scores.about.metric}, where "
        f"random sets recover {last_row[f'random_{column}']:z.0%}. "
        f"The strongest: {', '.join(nodes[:3])}."
    )


def _build_details(circuit: Circuit) -> Details:
    details = sweep_view.build_details(circuit.scores, sweep_view.get_named_cells(circuit.scores))
    facts = {
        name: [*lines, *_describe_component(circuit, name)] for name, lines in details.facts.items()
    }
    details = replace(
        details, facts=facts, is_lower_better=not circuit.scores.about.higher_is_better
    )
    if circuit.direct is not None:
        attributions_by_name = {
            name: attributions.values for name, attributions in circuit.direct.to_pandas().items()
        }
        details = replace(
            details, series={**details.series, "logit attribution": attributions_by_name}
        )
    if (attention := circuit.attention) is None:
        return details
    # Select the strongest head initially, because an MLP has no attention pattern to display.
    initial_selection = next(
        (name for name in circuit.nodes if name in attention.head_names), details.initial_selection
    )
    return replace(
        details,
        initial_selection=initial_selection,
        heads=attention.head_names,
        patterns=attention.get_page_patterns(),
    )


def _describe_component(circuit: Circuit, name: str) -> list[str]:
    if name not in circuit.stability.index:  # Its effect is NaN or below the noise floor.
        return []
    low, high = circuit.stability.loc[name, ["low", "high"]]
    interval = f": the 95% interval is {low:+.3g} to {high:+.3g}" if np.isfinite(low) else ""
    facts = [f"{_ROLE_DESCRIPTIONS[circuit.roles[name]]}{interval}."]
    if circuit.direct is not None:
        mean = circuit.direct.values[:, circuit.direct.get_index("site").get_loc(name)].mean()
        facts.append(f"By logit attribution it adds {mean:+.3g} on the clean prompts.")
    return facts


def _build_prompt_sections(about: SweepMetadata) -> list[Section]:
    if not about.tokens:
        return []
    columns = {
        "clean prompt, by token": [escape_text("|".join(tokens), 400) for tokens in about.tokens],
        "answer": about.answers,
        "foil": about.foils,
        "top token is the answer": about.correct,
    }
    table = pd.DataFrame({name: values for name, values in columns.items() if values})
    lines = [f"The first {_MAX_PROMPTS} of {len(table)}."] if len(table) > _MAX_PROMPTS else []
    return [Section("Prompts", lines, table[:_MAX_PROMPTS])]
