"""The commands `hookpatch run` and `hookpatch edges`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import hookpatch as hp
from hookpatch.cli.options import (
    DataOptions,
    JobOptions,
    ModelOptions,
    make_option,
    with_option_groups,
)
lazy from hookpatch.results.edge_report import EdgeReport


@with_option_groups
def run(
    model: ModelOptions,
    data: DataOptions,
    job: JobOptions,
    top_k: Annotated[int, make_option("top_k", "How many heads and MLPs to keep.", min=1)] = 20,
    edge_threshold: Annotated[
        float, make_option("edge_threshold", "The minimum direct effect of an edge.", min=0)
    ] = 0.05,
) -> None:
    """Find the heads and MLPs that cause a behaviour, validate the circuit, and write a report."""
    pairs = data.read_pairs()
    with job.manage_checkpoint("run", model, data) as options:
        circuit = hp.find_circuit(
            model.load_model(),
            pairs.clean,
            pairs.corrupted,
            data.build_metric(pairs),
            top_k=top_k,
            edge_threshold=edge_threshold,
            align=data.align or pairs.align,
            **options,
        )
        if job.is_reporting_rank:
            example = pairs.records[0] if data.example_index >= 0 else None
            circuit.save(job.output, dataset=data.name, example=example, format=job.format)
            print(circuit)
            print(f"\nWrote {job.output / 'report.html'}, and its data beside it.")


@with_option_groups
def edges(
    model: ModelOptions,
    data: DataOptions,
    job: JobOptions,
    method: Annotated[
        Literal["eap", "eap-ig", "exact", "learned"],
        make_option("method", "The edge scoring method."),
    ] = "eap-ig",
    objective: Annotated[
        Literal["faithful", "metric"],
        make_option("objective", "The training objective of a learned ranking."),
    ] = "faithful",
    steps: Annotated[
        int | None,
        make_option("steps", "The step count. [default: 5 for eap-ig, 250 for learned]", min=1),
    ] = None,
    top_k: Annotated[int, make_option("top_k", "How many edges to keep.", min=1, max=1000)] = 100,
    verify: Annotated[
        int, make_option("verify", "How many of the top edges to run exactly.", min=0)
    ] = 10,
    recovery: Annotated[
        float | None,
        make_option("recovery", "Search for the smallest circuit that reaches this recovery."),
    ] = None,
) -> None:
    """Score all edges between heads and MLPs, measure the top edges' faithfulness, and report."""
    pairs = data.read_pairs()
    with job.manage_checkpoint("edges", model, data, method, objective, steps) as options:
        loaded_model = model.load_model()
        options |= {"align": data.align or pairs.align}

        def get_task_args(subset: hp.Pairs) -> tuple[hp.Model, Any, Any, Any]:
            return loaded_model, subset.clean, subset.corrupted, data.build_metric(subset)

        scores = hp.score_edges(
            *get_task_args(pairs),
            method=method,
            objective=objective,
            steps=steps,
            verify=verify,
            **options,
        )
        train_pairs = pairs
        test_pairs = pairs
        baseline = None
        search_result = None
        if curve := scores.held_out:
            held_out_indices = set(curve.clean["example"].values.tolist())
            test_pairs = pairs[sorted(held_out_indices)]
            train_pairs = pairs[[i for i in range(len(pairs)) if i not in held_out_indices]]
            eap_ig = hp.score_edges(*get_task_args(train_pairs), method="eap-ig", **options)
            baseline = hp.faithfulness(*get_task_args(test_pairs), eap_ig, **options)
        curve = curve or hp.faithfulness(*get_task_args(pairs), scores, **options)
        if recovery is not None:
            ranking = scores if scores.is_learned else None
            search_result = hp.smallest_circuit(
                *get_task_args(train_pairs), recovery=recovery, scores=ranking, **options
            )
        circuit = (
            search_result.edges.replace_scores(scores)
            if search_result
            else scores.select(min(top_k, len(scores)))
        )
        circuit_faithfulness = hp.faithfulness(*get_task_args(test_pairs), circuit, **options)
        if search_result and scores.is_learned:
            # The ranking was trained on the pairs that the search held out.
            search_result = replace(search_result, held_out=circuit_faithfulness)
        report = EdgeReport(circuit, circuit_faithfulness, curve, search_result, baseline)
        if job.is_reporting_rank:
            report.write_files(job.output, job.format)
            print(report)
            print(f"\nWrote {job.output / 'edges_report.html'}, and its data beside it.")
