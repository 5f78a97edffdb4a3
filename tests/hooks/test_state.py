"""Every call restores the state of the model and of the process."""

import gc
import sys
import weakref

import pytest
import torch

import hookpatch as hp
from hookpatch.hooks.state import force_eager_mode

from support.cases import RUNGS, make_prompt_pairs
from support.models import get_shared_model, snapshot_state
from support.zoo import build_tiny_model


@pytest.mark.parametrize("rung", RUNGS)
@pytest.mark.parametrize("failure", [None, RuntimeError, KeyboardInterrupt])
def test_sweep_restores_state_on_success_and_on_error(rung, failure):
    module, calls = build_tiny_model("gpt2").train(), []
    module.transformer.h[1].eval()
    module.lm_head.weight.requires_grad_(False)

    def record_and_fail(x):
        calls.append(module.transformer.h[0].training)
        if failure and len(calls) > 1:
            raise failure
        return x

    model = hp.wrap(module)
    model.check()
    mlp = module.transformer.h[3].mlp
    mlp.forward = lambda x: record_and_fail(type(mlp).forward(mlp, x))
    dataset, before = make_prompt_pairs(), snapshot_state(module)
    if failure:
        with pytest.raises(failure):
            hp.patch_sweep(model, *dataset, site=["mlp_out", "q", "pattern", "head"], rung=rung)
    else:
        hp.patch_sweep(model, *dataset, site=["mlp_out", "q", "pattern", "head"], rung=rung)
    assert snapshot_state(module) == before
    assert calls and not any(calls), "dropout must be off while the model runs"


@pytest.mark.parametrize("rung", RUNGS)
def test_tensors_are_freed_without_garbage_collection(rung):
    model, dataset = get_shared_model("llama"), make_prompt_pairs()

    def count_live_tensors():
        return sum(type(obj) is torch.Tensor for obj in gc.get_objects())

    def run_calls():
        hp.patch_sweep(model, *dataset, site=["head", "mlp_out", "pattern", "v"], rung=rung)
        with hp.HookManager(model) as hooks, torch.no_grad():
            cache = hooks.cache("resid_post")
            model(dataset[0])
        return weakref.ref(cache["resid_post", 0])

    run_calls()
    gc.collect()
    gc.disable()
    try:
        before = count_live_tensors()
        assert run_calls()() is None
        assert count_live_tensors() == before
    finally:
        gc.enable()


def _run_sweep(model):
    hp.patch_sweep(model, *make_prompt_pairs([5]), site=["q", "mlp_out"], rung="tokens")


def _run_edge_scoring(model):
    hp.score_edges(model, *make_prompt_pairs([5]), method="eap")


def _run_manual_hooks(model):
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("pattern", 0), torch.neg)
        hooks.cache("mlp_out")
        model.generate([5, 6], max_new_tokens=2)


def _is_library_frame(frame):
    return frame.f_globals.get("__name__", "").startswith(("hookpatch", "contextlib"))


def _is_function_mode_frame(frame):
    return (
        _is_library_frame(frame)
        and frame.f_back.f_code is torch.overrides.handle_torch_function.__code__
    )


def run_with_interrupt(work, model, at, counts=_is_library_frame):
    """Run `work(model)`, raising KeyboardInterrupt on entry to its `at`-th Python call.

    Python handles signals on function entry. Only frames for which `counts(frame)` is true are
    counted. Return the number of such calls.
    """
    count = 0

    def trace_call(frame, event, argument):
        nonlocal count
        if counts(frame):
            count += 1
            if count == at:
                raise KeyboardInterrupt

    sys.settrace(trace_call)
    try:
        work(model)
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("work", [_run_sweep, _run_edge_scoring, _run_manual_hooks])
@pytest.mark.slow
def test_keyboard_interrupt_at_any_call_restores_state(work):
    model = hp.wrap(build_tiny_model("gpt2", n_layer=2).train())
    work(model)
    before, calls = snapshot_state(model.module), run_with_interrupt(work, model, at=None)
    for at in [*range(1, calls, calls // 40), *range(calls - 40, calls)]:
        run_with_interrupt(work, model, at)
        assert snapshot_state(model.module) == before, f"at call {at} of {calls}"


@pytest.mark.parametrize("work", [_run_sweep, _run_manual_hooks])
def test_keyboard_interrupt_preserves_user_function_mode_stack(work):
    model = hp.wrap(build_tiny_model("gpt2", n_layer=2))
    with torch.device("cpu"):
        work(model)
        stack = torch.overrides._get_current_function_mode_stack()
        assert len(stack) == 1
        for at in range(1, 30):
            assert run_with_interrupt(work, model, at, _is_function_mode_frame) == at
            assert torch.overrides._get_current_function_mode_stack() == stack, f"at call {at}"


def test_overlapping_uncompiled_contexts_restore_compiler_stance():
    from torch._dynamo import eval_frame

    first, second = force_eager_mode(), force_eager_mode()
    first.__enter__()
    second.__enter__()
    first.__exit__()
    assert eval_frame._stance.stance == "force_eager"
    second.__exit__()
    assert eval_frame._stance.stance == "default"
