"""Every method on random cases, compared with the raw-hook reference and with other methods.

By default there is one case for each model. `--seeds N` runs N cases.
"""

import numpy as np
import pytest
import torch

import hookpatch as hp

from references.edges import EdgeReference
from support.cases import SCALE, assert_close
from support.random_cases import Case, align_positions, get_input_ids, make_site, make_site_cells

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hookpatch.HookpatchWarning")]
DIRECTIONS = ["denoise", "noise"]


@pytest.fixture
def case(seed):
    return Case(seed)


def map_over_examples(case, value):
    return [value(i) for i in range(len(case.clean))]


def test_patch_sweep_matches_reference(case):
    cells, direction = case.sample_cells(), case.pick(DIRECTIONS)
    result = hp.patch_sweep(
        *case.arguments, site=make_site_cells(cells), direction=direction, **case.paired_options
    )

    def compute_patched(i):
        edits = ([case.make_patch_edit(i, member, direction) for member in cell] for cell in cells)
        return [
            case.compute_metric(i, case.get_target_and_source(i, direction)[0], cell_edits)
            for cell_edits in edits
        ]

    assert_close(result.patched.values, map_over_examples(case, compute_patched), SCALE)
    for actual, side in ((result.clean, case.clean), (result.corrupted, case.corrupted)):
        assert_close(
            actual.values,
            list(map(case.compute_metric, range(len(side)), side, strict=True)),
            SCALE,
        )


def test_ablation_sweep_matches_reference(case):
    cells = case.sample_cells()
    result = hp.ablation_sweep(
        case.model, case.clean, case.metric, site=make_site_cells(cells), **case.options
    )

    def make_zero_edit(i, kind, layer, head, positions):
        return (
            kind,
            layer,
            case.reference.make_patch_fn(
                torch.zeros_like, head, case.resolve_positions(i, positions)
            ),
        )

    def compute_ablated(i):
        return [
            case.compute_metric(i, case.clean[i], [make_zero_edit(i, *m) for m in cell])
            for cell in cells
        ]

    assert_close(result.patched.values, map_over_examples(case, compute_ablated), SCALE)


def test_attribution_sweep_matches_reference_gradients(seed):
    actual, expected = compute_estimates_and_gradients(Case(seed))
    if np.abs(expected).max() > 5 * SCALE:  # Float32 rounding would exceed the tolerance.
        actual, expected = compute_estimates_and_gradients(Case(seed, torch.float64))
    assert_close(actual, expected, SCALE)


def compute_estimates_and_gradients(case):
    members = [case.sample_member() for _ in range(4)]
    direction = "denoise" if case.measure == "kl" else case.pick(DIRECTIONS)
    result = hp.attribution_sweep(
        *case.arguments, site=[*map(make_site, members)], direction=direction, **case.paired_options
    )

    def compute_gradients(i):
        fractions = torch.zeros(len(members), requires_grad=True)
        edits = [
            case.make_patch_edit(i, m, direction, s)
            for m, s in zip(members, fractions, strict=True)
        ]
        value = case.compute_metric(
            i, case.get_target_and_source(i, direction)[0], edits, gradients=True
        )
        return torch.autograd.grad(value, fractions, materialize_grads=True)[0].tolist()

    return result.effect.values, map_over_examples(case, compute_gradients)


def test_path_sweep_matches_reference(case):
    layers, direction = case.layers["head"], case.pick(DIRECTIONS)
    sender = "head", layers[0], 1, case.pick([None, [1, -1]])
    receiver = case.pick([None, ("head", layers[-1], 2), ("resid_pre", layers[-1], None)])
    result = hp.path_sweep(
        *case.arguments,
        site=[make_site(sender)],
        receivers="logits" if receiver is None else [make_site((*receiver, None))],
        direction=direction,
        **case.paired_options,
    )
    # In a hybrid model, the layers without heads have token mixers, which are frozen too.
    mixer_layers = sorted(set(case.layers["resid_pre"]) - set(layers))
    frozen_sites = [("head", n) for n in layers] + [("mixer_out", n) for n in mixer_layers]

    def compute_path_patched(i):
        target, received = case.get_target_and_source(i, direction)[0], []
        baselines = {site: case.read_activations(i, target, *site) for site in frozen_sites}
        first = [(*site, lambda x, value=value: value) for site, value in baselines.items()]
        first.append(case.make_patch_edit(i, sender, direction))
        if receiver is None:
            return case.compute_metric(i, target, first)
        kind, layer, head = receiver
        case.compute_metric(
            i, target, [(kind, layer, lambda x: received.append(x.clone()) or x), *first]
        )
        return case.compute_metric(
            i, target, [(kind, layer, case.reference.make_patch_fn(received, head, None))]
        )

    assert_close(result.patched.values[:, 0], map_over_examples(case, compute_path_patched), SCALE)


def test_edge_scores_and_faithfulness_match_reference(case):
    method = "eap-ig" if case.measure == "kl" else case.pick(["eap", "eap-ig"])
    scoring = {"method": method, "steps": 2, "align": "ends"}
    try:
        scores = hp.score_edges(*case.arguments, **scoring, verify=2, **case.options)
    except hp.SiteError as error:
        assert "Edges are refused" in str(error)
        assert case.name in ("gemma4_text", "lfm2", "jamba", "masked_lm")
        return
    plain = hp.score_edges(*case.arguments, **scoring, rung="plain")
    assert_close(np.nan_to_num(scores.values), np.nan_to_num(plain.values), SCALE)
    frame, sign = scores.to_frame(), -1 if case.measure == "kl" else 1
    without_top_edge, none, half = (
        hp.faithfulness(*case.arguments, kept, **case.paired_options)
        for kept in (frame[1:], [], frame[::2])
    )
    assert_close(
        frame["exact"][0],
        sign * float((without_top_edge.clean - without_top_edge.circuit).mean()),
        SCALE,
    )
    corrupted = map_over_examples(case, lambda i: case.compute_metric(i, case.corrupted[i]))
    assert_close(none.circuit.values, corrupted, SCALE)
    if case.name in ("gpt2", "gpt_neox", "llama", "gemma2", "olmo2") and not case.inserts:
        edges, cut = (
            EdgeReference(case.model.module),
            list(frame[1::2].iloc[:, :3].itertuples(index=False)),
        )
        outside = edges.run(case.append_answer(0, case.corrupted[0]))[1]
        logits = edges.run(case.append_answer(0, case.clean[0]), cut, outside)[0]
        assert_close(half.circuit.values[0], case.score_logits(0, logits), SCALE)


def test_capture_matches_reference(case):
    kind, layer, *_ = case.sample_member()
    site, size = hp.Site(kind, layer), case.options["batch_size"]
    captured = hp.capture(case.model, case.clean, site, batch_size=size)[site]
    for actual, example in zip(captured, case.clean, strict=True):
        [expected] = case.reference.read_activations(example, kind, layer)
        assert_close(actual[: len(expected)], expected, SCALE)


def test_hook_manager_edits_match_reference(case):
    kind, layer, *_ = case.sample_member()
    last, lengths = (
        hp.Site(kind, layer, pos=-1),
        {len(get_input_ids(inputs)) for inputs in case.clean},
    )
    if case.name == "rescaling_phi3" and len(lengths) > 1 and max(lengths) > 8:
        with pytest.raises(hp.InputError, match="padding would change its output"):
            case.model(case.clean)
        return
    with hp.HookManager(case.model) as hooks:
        cache = hooks.cache(last)
        hooks.patch(last, torch.neg)
        logits = case.model(case.clean).logits.detach()
    for i, example in enumerate(case.clean):
        assert_close(
            cache[last][i], case.reference.read_activations(example, kind, layer)[0][-1], SCALE
        )
        edited = case.reference.run_patched(example, torch.neg, [(kind, layer, None, [-1])])
        assert_close(torch.atleast_2d(logits[i])[-1], torch.atleast_2d(edited)[-1], SCALE)


def test_lens_and_patchscope_match_reference(case):
    if not case.generates:
        with pytest.raises(hp.InputError, match="causal language model"):
            hp.patchscope(case.model, case.clean, source_layer=0)
        return
    layer, last = case.pick(case.layers["resid_post"]), case.layers["resid_post"][-1]
    size = {"batch_size": case.options["batch_size"]}
    lens = hp.logit_lens(case.model, case.clean, tokens=7, **size).prob(7)
    scope = hp.patchscope(
        case.model, case.clean, case.corrupted, source_layer=layer, target_pos=-2, **size
    )
    for i, (source, target) in enumerate(zip(case.clean, case.corrupted, strict=True)):
        [state] = case.reference.read_activations(source, "resid_post", layer)
        skipping = case.reference.run_patched(
            source, lambda x, state=state: state, [("resid_post", last, None, None)]
        )
        assert_close(lens.values[i, layer, : len(state)], skipping.softmax(-1)[:, 7], 1)
        logits = case.reference.run_patched(
            target,
            lambda x, state=state: state[-1].expand_as(x),
            [("resid_post", layer, None, [-2])],
        )
        assert_close(scope.top_probs.values[i], logits[-1].softmax(-1).topk(10).values, 1)


def test_find_circuit_scores_match_reference(case):
    search = {"top_k": 3, "random_sets": 1} | case.paired_options
    if "mlp_out" not in case.layers:
        with pytest.raises(hp.SiteError, match="could be its MLP"):
            hp.find_circuit(*case.arguments, **search)
        return
    circuit, layer = hp.find_circuit(*case.arguments, **search), case.pick(case.layers["head"])
    member, actual = ("head", layer, 2, None), circuit.scores.patched.sel(site=f"attn_L{layer}_H2")

    def compute_restored(i):
        return case.compute_metric(
            i, case.corrupted[i], [case.make_patch_edit(i, member, "denoise")]
        )

    assert_close(actual.values, map_over_examples(case, compute_restored), SCALE)


def test_causal_trace_restoring_last_state_recovers_clean_probability(case):
    """Restoring the final hidden state removes the noise's effect on the scored position."""
    if case.generates:
        trace = hp.causal_trace(case.model, case.clean, -3, 9, samples=2, **case.options)
        clean = [
            case.reference.compute_logits(example)[-1].softmax(-1)[9] for example in case.clean
        ]
        assert_close(trace.patched.sel(pos="last token").values[:, -1], clean, 0.1)
        assert (trace.corrupted != trace.clean).all()


def test_sweep_with_persistent_edits_matches_reference(case):
    """One edit is a function at some positions, and the other has a value for each example."""
    (kind, layer, head, positions), cells = case.sample_member(), case.sample_cells()
    direction, rows = (
        case.pick(DIRECTIONS),
        torch.tensor(case.random.normal(size=(len(case.clean), 1, 64))).float(),
    )
    stream = case.pick(case.layers["resid_pre"])
    with hp.HookManager(case.model) as hooks:
        hooks.patch(hp.Site("resid_pre", stream, pos=[0]), rows)
        hooks.patch(make_site((kind, layer, head, positions)), torch.sin)
        result = hp.patch_sweep(
            *case.arguments, site=make_site_cells(cells), direction=direction, **case.paired_options
        )

    def get_persistent_edits(i, example):
        alignment = align_positions(get_input_ids(case.clean[i]), get_input_ids(example))
        first, named = (
            [alignment[p] for p in case.resolve_positions(i, item) if p in alignment]
            for item in ([0], positions)
        )
        write = case.reference.make_patch_fn
        return [
            ("resid_pre", stream, write(rows[i].expand_as, None, first)),
            (kind, layer, write(torch.sin, head, None if positions is None else named)),
        ]

    case.get_persistent_edits = get_persistent_edits

    def compute_patched(i):
        edits = ([case.make_patch_edit(i, member, direction) for member in cell] for cell in cells)
        return [
            case.compute_metric(i, case.get_target_and_source(i, direction)[0], item)
            for item in edits
        ]

    assert_close(result.patched.values, map_over_examples(case, compute_patched), SCALE)
