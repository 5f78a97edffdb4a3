"""Sites given by module path: output selection and axis detection."""

import pytest
import torch
from torch import nn

import hookpatch as hp

from references.hooks import Reference
from support.cases import SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.zoo import build_randomized_model, build_tiny_model

IDS = torch.randint(20, (2, 5, 5), generator=torch.Generator().manual_seed(0))


class Recurrent(nn.Module):
    """Returns its LSTM's final hidden state and discards the LSTM's first output."""

    def __init__(self):
        super().__init__()
        self.tokens, self.lstm = nn.Embedding(20, 8), nn.LSTM(8, 8, batch_first=True)

    def forward(self, ids):
        _, (hidden, _) = self.lstm(self.tokens(ids))
        return hidden[-1]


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.gru = nn.Embedding(20, 4), nn.GRU(4, 4)

    def forward(self, ids):
        return self.gru(self.tokens(ids).transpose(0, 1))[0][-1]


def test_patching_only_path_to_output_gives_full_recovery():
    result = hp.patch_sweep(build_randomized_model(Recurrent), *IDS, hp.logit_diff(0, 1))
    assert float(result.recovery.sel(site="lstm")) == pytest.approx(1)


def test_nested_output_is_patchable_and_unused_first_output_is_rejected():
    module = build_randomized_model(Recurrent)
    with hp.HookManager(module) as hooks:
        hooks.patch(hp.Site(path="lstm", output=(1, 0)), 2.0)
        assert (module(IDS[0]) == 2).all()
    with pytest.raises(hp.SiteError, match=r"output=\(1, 0\)"), hp.HookManager(module) as hooks:
        hooks.patch("lstm", 2.0)
        module(IDS[0])


def test_router_patch_replaces_all_its_outputs():
    module, (clean, corrupted) = build_tiny_model("mixtral"), make_prompt_pairs([7])
    gate, recorded = module.model.layers[1].mlp.gate, []
    with gate.register_forward_hook(lambda *call: recorded.append(call[-1]) or recorded[0]):
        _, expected = (Reference(module).compute_logits(ids[0])[-1] for ids in (clean, corrupted))
    result = hp.patch_sweep(
        module, clean, corrupted, sum_weighted_logits, site="model.layers.1.mlp.gate"
    )
    assert_close(result.patched.item(), sum_weighted_logits(expected), SCALE)
    assert abs(result.effect.item()) > 1e-2


def test_position_indexing_on_module_with_flattened_tokens():
    module, site = build_tiny_model("mixtral"), hp.Site(path="model.layers.1.mlp.gate", pos=-1)
    recorded = []
    with module.model.layers[1].mlp.gate.register_forward_hook(
        lambda *c: recorded.append(c[-1][0])
    ):
        module(IDS[0])
    with hp.HookManager(module) as hooks:
        cache = hooks.cache(site)
        module(IDS[0])
    assert torch.equal(cache[site], recorded[0].unflatten(0, (5, 5))[:, -1])


@pytest.mark.parametrize("examples", [3, 5])
def test_position_indexing_on_time_first_module(examples):
    module = build_randomized_model(TimeFirst)
    with hp.HookManager(module) as hooks:
        hooks.patch(hp.Site(path="gru", pos=-1), 0)
        assert (module(IDS[0, :examples]) == 0).all()
