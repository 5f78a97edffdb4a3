"""Reading and editing activations with `HookManager`."""

import inspect
from collections import namedtuple
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookpatch as hp
from hookpatch.toy import BranchedMLP

from references.hooks import Reference, hook_output
from support.cases import CLEAN, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model, snapshot_state
from support.special import build_mock_flash_model
from support.zoo import build_tiny_model

X = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))
Pair = namedtuple("Pair", "hidden extra")


class ContainerOutput(nn.Module):
    def __init__(self, box):
        super().__init__()
        self.box = box

    def forward(self, mask=None, hidden=None):
        return self.box(hidden * 2)


class KeywordCaller(nn.Module):
    def __init__(self, box):
        super().__init__()
        self.inner, self.unused = ContainerOutput(box), nn.ReLU()

    def forward(self, x):
        return self.inner(mask=torch.ones(1), hidden=x)


class RepeatedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Linear(6, 6)

    def forward(self, x):
        return self.step(self.step(x))


@pytest.mark.parametrize("value", [0.5, torch.arange(12.0), lambda x: -x])
def test_patch_accepts_scalar_tensor_or_function(value):
    net = BranchedMLP()
    with hp.HookManager(net) as hooks:
        before = hooks.cache("main.2")
        hooks.patch("main.2", value)
        after = hooks.cache("main.2")
        output = net(X)
    old = net.main[:3](X)
    new = value(old) if callable(value) else torch.zeros(5, 12) + value
    assert_close(before["main.2"], old)
    assert_close(after["main.2"], new)
    assert_close(output, net.logits(net.hidden(torch.cat([net.main[3:](new), X], 1))).softmax(-1))


def test_glob_module_input_and_model_input_sites_are_hooked():
    net = BranchedMLP()
    with hp.HookManager(net) as hooks:
        hooks.patch("input", lambda x: x + 1)
        hooks.patch(hp.Site(path="main.2", input=True, neuron=[0, 1]), 0)
        cache = hooks.cache("main.*", "skip", "output")
        output = net(X)
    assert list(cache) == [*(f"main.{i}" for i in range(6)), "skip", "output"]
    assert_close(cache["skip"], X + 1)
    assert_close(cache["main.2"], net.main[2](net.main[:2](X + 1) * (torch.arange(12) > 1)))
    assert_close(cache["output"], output)


@pytest.mark.parametrize(
    "box",
    [
        lambda h: h,
        lambda h: (h, "x"),
        lambda h: [h, None],
        lambda h: Pair(h, 1),
        lambda h: {"loss": h.sum(), "h": h},
    ],
)
def test_output_containers_are_preserved_and_keyword_inputs_are_hooked(box):
    net = KeywordCaller(box)
    with hp.HookManager(net) as hooks:
        hooks.patch(hp.Site(path="inner", input=True), lambda x: x + 1)
        hooks.patch("inner", lambda h: h * 3)
        output = net(X)
    expected = box((X + 1) * 6)
    assert type(output) is type(expected)
    key = "h" if isinstance(output, dict) else 0
    assert_close(output[key], expected[key])
    assert len(output) == len(expected)


def test_in_place_ops_do_not_modify_cache_or_patch_value():
    net, patch = nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True)), X.clone()
    with hp.HookManager(net) as hooks:
        hooks.patch("0", patch)
        cache = hooks.cache("0")
        output = net(X)
    assert_close(output, X.relu())
    assert torch.equal(patch, X) and torch.equal(cache["0"], X)


def test_each_module_call_is_addressable():
    net = RepeatedLinear()
    with hp.HookManager(net) as hooks:
        cache = hooks.cache("step")
        hooks.patch(hp.Site(path="step", call=0), 1)
        net(X), net(X)
    assert_close(cache[hp.Site(path="step", call=0)], net.step(X))
    assert_close(cache[hp.Site(path="step", call=1)], net.step(torch.ones(5, 6)))
    with pytest.raises(hp.SiteError, match="ran 2 times"):
        cache["step"]
    assert hp.patch_sweep(net, X, -X).patched["site"].values.tolist() == [
        "input",
        "step#0",
        "step#1",
    ]


def test_patching_module_registered_under_two_names_raises():
    relu = nn.ReLU()
    net = nn.Sequential(relu, nn.Linear(6, 6), relu)
    with pytest.raises(hp.SiteError, match="are one module"), hp.HookManager(net) as hooks:
        hooks.patch("2", 0)
        net(X)


@pytest.mark.parametrize("failure", [hp.SiteError, ZeroDivisionError, KeyboardInterrupt])
def test_error_removes_own_hooks_and_keeps_user_hooks(failure):
    module = build_tiny_model("gpt2")
    hook_output(module.lm_head, lambda x: x)
    before = snapshot_state(module)

    def raise_failure(x):
        raise failure

    with pytest.raises(failure), hp.HookManager(module) as hooks:
        hooks.cache("q", "resid_mid", "transformer.h.0.mpl" if failure is hp.SiteError else "embed")
        hooks.patch(hp.Site("attn_out", 2), raise_failure)
        module(torch.tensor([[5, 6]]))
    assert snapshot_state(module) == before


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ("transformer.h.0.mpl", "Nearest: 'transformer.h.0.mlp'"),
        ("resid_pots", "Nearest: 'resid_post'"),
        (hp.Site("head", 4), "layers are 0 to 3"),
        (hp.Site("head", 0, head=4), "4 heads"),
        (hp.Site("head", stack="encoder"), "not an encoder-decoder"),
        (3, "not a site"),
    ],
)
def test_invalid_sites_raise_immediately(site, message):
    with (
        hp.HookManager(get_shared_model("gpt2")) as hooks,
        pytest.raises(hp.SiteError, match=message),
    ):
        hooks.patch(site, 0)


def test_name_matching_both_kind_and_path_is_rejected_as_ambiguous():
    net = nn.ModuleDict({"head": nn.Linear(6, 2)})
    with (
        hp.HookManager(net) as hooks,
        pytest.raises(hp.SiteError, match=r"Site\('head'\) or Site\(path='head'\)"),
    ):
        hooks.cache("head")


def test_hook_that_never_fires_raises():
    net = KeywordCaller(lambda h: h)
    with pytest.raises(hp.SiteError, match="never fired"), hp.HookManager(net) as hooks:
        hooks.patch("unused", 0)
        net(X)
    with pytest.raises(hp.SiteError, match="never fired"):
        hp.patch_sweep(net, X, -X, site="unused")


def test_compiled_model_is_hooked():
    net = BranchedMLP()
    compiled = torch.compile(net, backend="eager")
    compiled(X)
    with hp.HookManager(compiled) as hooks:
        hooks.patch("logits", 0)
        assert (compiled(X) == 0.5).all()


@pytest.mark.parametrize("kind", ["resid_mid", "head_out", "pattern", "k", "mlp_in"])
def test_gradients_through_edits_match_finite_differences(kind):
    model, ids = (
        hp.wrap(
            build_tiny_model("gptj").double()
            if kind == "mlp_in"
            else build_tiny_model("gpt2").double()
        ),
        make_prompt_pairs([6])[0],
    )
    site = hp.Site(kind, 1)

    def compute_logit(step):
        with hp.HookManager(model) as hooks:
            hooks.patch(site, lambda x: x + step * x.detach().cos())
            cache = hooks.cache(site, detach=False)
            return model(ids).logits[0, -1, 7], cache[site]

    step = torch.zeros((), dtype=torch.float64, requires_grad=True)
    value, cached = compute_logit(step)
    by_step, by_cached = torch.autograd.grad(value, [step, cached])
    expected = (compute_logit(1e-3)[0] - compute_logit(-1e-3)[0]) / 2e-3
    assert abs(expected) > 1e-3
    assert_close(by_step, expected, rtol=1e-3, atol=0)
    assert_close((by_cached * cached.cos()).sum(), by_step)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_caching_all_sites_preserves_logits_and_gives_documented_shapes(implementation):
    model, ids = (
        hp.wrap(build_tiny_model("llama", attn_implementation=implementation)),
        torch.stack(make_prompt_pairs([6, 6, 6])[0]),
    )
    shapes = dict.fromkeys(
        ["resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_in", "mlp_out"], (6, 64)
    )
    shapes |= {"neuron": (6, 96), "head": (6, 4, 32), "head_out": (6, 4, 64), "q": (6, 4, 32)}
    shapes |= {"k": (6, 2, 32), "v": (6, 2, 32), "pattern": (4, 6, 6)}
    with hp.HookManager(model) as hooks:
        cache = hooks.cache("embed", *shapes)
        logits = model(ids).logits
    assert torch.equal(logits, model.module(ids).logits)
    assert {kind: cache[kind].shape for kind in shapes} == {
        k: (4, 3, *s) for k, s in shapes.items()
    }
    assert_close(cache["resid_pre"] + cache["attn_out"], cache["resid_mid"])
    assert_close(cache["head_out"].sum(3), cache["attn_out"])
    assert_close(cache["resid_post", -1], cache[hp.Site("resid_post", 3)])
    eager = build_tiny_model("llama", attn_implementation="eager")(ids, output_attentions=True)
    assert_close(cache["pattern"], torch.stack(eager.attentions))


def test_positions_exclude_padding_in_variable_length_batch():
    model, (ragged, _) = get_shared_model("gpt2"), make_prompt_pairs([9, 4])
    sites = hp.Site("head", 2, head=1, pos=-1), hp.Site("resid_post", 3, pos=slice(2, None))
    with hp.HookManager(model) as hooks:
        hooks.patch(sites[0], 0)
        cache = hooks.cache(*sites)
        logits = model(ragged).logits
    for i, ids in enumerate(ragged):
        expected = Reference(model.module).run_patched(
            ids, torch.zeros_like, [("head", 2, 1, [-1])]
        )
        assert_close(logits[i, : len(ids)], expected)
    assert cache[sites[0]].shape == (2, 16)
    assert cache[sites[1]].shape == (2, 7, 64) and not cache[sites[1]][1, 2:].any()


def test_cached_layer_stack_can_be_patched_back():
    model, (clean, corrupted) = get_shared_model("opt"), make_prompt_pairs([7, 7])
    with hp.HookManager(model) as hooks:
        cache = hooks.cache("attn_out", "mlp_out", "embed")
        expected = model(clean).logits
    with hp.HookManager(model) as hooks:
        for key, value in cache.items():
            hooks.patch(key, value)
        assert_close(model(corrupted).logits, expected)


def test_patch_with_wrong_shape_is_rejected(text_model):
    with (
        pytest.raises(hp.InputError, match=r"\(3,\) does not fit"),
        hp.HookManager(text_model) as hooks,
    ):
        hooks.patch(hp.Site("resid_pre", 0, pos="store"), torch.zeros(3))
        text_model(CLEAN)


def test_ambiguous_layer_or_example_axis_is_rejected():
    with (
        pytest.raises(hp.InputError, match="may or may not"),
        hp.HookManager(get_shared_model("gpt2")) as hooks,
    ):
        hooks.patch(hp.Site("mlp_out", pos=-1), torch.zeros(4, 64))
        get_shared_model("gpt2")(make_prompt_pairs([5] * 4)[0])


def test_positional_attention_mask_is_detected_on_model_and_base_model():
    module, ids = get_shared_model("gpt2").module, torch.tensor([[5, 6, 7, 0, 0], [4, 5, 6, 7, 8]])
    site = hp.Site("embed", pos=-1)
    for run in (module, module.transformer):
        with hp.HookManager(module) as hooks:
            cache = hooks.cache(site)
            names = list(inspect.signature(run.forward).parameters)
            run(ids, *[None] * (names.index("attention_mask") - 1), (ids > 0).long())
        assert_close(cache[site], module.transformer.wte(torch.tensor([7, 8])))


def test_forward_with_type_checking_only_annotations_is_hooked():
    class Doubler(nn.Module):
        def forward(self, x: Unimported) -> Unimported:  # noqa: F821
            return 2 * x

    class Caller(nn.Module):
        def __init__(self):
            super().__init__()
            self.doubler = Doubler()

        def forward(self, x: Unimported) -> Unimported:  # noqa: F821
            return self.doubler(x=x)

    net = Caller()
    with hp.HookManager(net) as hooks:
        hooks.patch("doubler", lambda x: x + 1)
        assert_close(net(torch.ones(1, 3)), torch.full((1, 3), 3.0))


def test_cache_drops_module_not_called_in_latest_pass():
    net = KeywordCaller(lambda h: h)
    with hp.HookManager(net) as hooks:
        cache = hooks.cache("unused")
        net.unused(X), net(X)
    assert "unused" not in cache


def test_gradients_flow_to_cached_layer_stack():
    model, ids, recorded = get_shared_model("llama"), torch.tensor([[5, 6, 7]]), []
    with ExitStack() as stack:
        for block in model.module.model.layers:
            stack.enter_context(hook_output(block, lambda x: recorded.append(x) or x))
        expected = torch.autograd.grad(
            sum_weighted_logits(model.module(ids).logits[0, -1]), recorded
        )
    with hp.HookManager(model) as hooks:
        cache = hooks.cache("resid_post", detach=False)
        [actual] = torch.autograd.grad(
            sum_weighted_logits(model(ids).logits[0, -1]), cache["resid_post"]
        )
    torch.testing.assert_close(actual, torch.stack(expected))


def test_last_logits_of_padded_batch_match_unbatched():
    model, (rows, _) = get_shared_model("gpt2"), make_prompt_pairs([7, 4])
    logits = model(rows).logits.detach()
    for actual, ids in zip(logits, rows, strict=True):
        expected = Reference(model.module).compute_logits(ids)
        assert_close(actual[: len(ids)], expected, atol=1e-4, rtol=0)
        assert_close(actual[-1], expected[-1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("lengths", [[12, 12], [12, 9]])
def test_flash_attention_pattern_respects_window_and_padding(lengths):
    rows, site = make_prompt_pairs(lengths)[0], hp.Site("pattern", 1)
    model = hp.wrap(build_mock_flash_model("mistral"))
    with hp.HookManager(model) as hooks:
        cache = hooks.cache(site)
        model(rows)
    eager = build_tiny_model("mistral", attn_implementation="eager")
    for actual, ids in zip(cache[site], rows, strict=True):
        expected = eager(ids[None], output_attentions=True).attentions[1][0].detach()
        assert_close(actual[:, : len(ids), : len(ids)], expected, atol=1e-4, rtol=0)
