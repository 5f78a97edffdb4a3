"""Saved or cached results are never reused after one of their inputs has changed."""

import random
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pytest
import torch

import hookpatch as hp
from hookpatch.adapters import structure
from hookpatch.engine.runner import fingerprint

from support.cases import make_prompt_pairs
from support.processes import IS_EXHAUSTIVE
from support.zoo import build_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::hookpatch.HookpatchWarning")
EDGES = [("input", "mlp_L0"), ("mlp_L0", "logits")]


class GainLinear(torch.nn.Linear):
    """Reads its gain from NumPy's global state, which no digest covers."""

    def forward(self, x):
        return super().forward(x) * np.geterrcall()


@dataclass
class Setup:
    """All the inputs that a result depends on."""

    module: torch.nn.Module
    clean: list
    corrupted: list
    foil: int = 6
    vector: torch.Tensor = field(default_factory=lambda: torch.linspace(-1, 1, 64))


class Gain(float):
    def __call__(self):
        """NumPy stores only a callable."""


def build_setup():
    module = build_tiny_model("llama", num_hidden_layers=1, num_attention_heads=2)
    module.model.layers[0].mlp.down_proj.__class__ = GainLinear
    return Setup(module, *([ids.tolist() for ids in side] for side in make_prompt_pairs([5] * 21)))


def scale_embedding_row(setup, generator):
    token = generator.choice(setup.clean[1:4])[-1]
    setup.module.model.embed_tokens.weight.data[token] *= generator.choice([2, -1])


def negate_weight(setup, generator):
    generator.choice(list(setup.module.model.layers.parameters())).data.neg_()


def scale_buffer(setup, generator):
    setup.module.model.rotary_emb.inv_freq.mul_(generator.choice([2, 0.5]))


def change_edit(setup, generator):
    setup.vector[generator.randrange(64)] += 3


def change_input(setup, generator):
    setup.corrupted[generator.randrange(1, 4)][-1] = 3


def change_metric(setup, generator):
    setup.foil = generator.randrange(7, 99)


def change_hidden_state(setup, generator):
    np.seterrcall(Gain(generator.choice([2, -1])))


CHANGES = [
    *(scale_embedding_row, negate_weight, scale_buffer, change_edit),
    *(change_input, change_metric, change_hidden_state),
]


def drop_corrupted_inputs(task):
    return task[0], task[1], task[3]


def search_circuit(task, **options):
    result = hp.smallest_circuit(*task, recovery=0.5, **options)
    return np.append(result.edges.edge_mask, [result.unpruned, result.held_out.recovery])


# Each takes (model, clean, corrupted, metric), and the option `checkpoint`.
RESUMABLE_METHODS = {
    "patch": lambda t, **o: hp.patch_sweep(*t, site="head", **o).patched,
    "ablate": lambda t, **o: hp.ablation_sweep(*drop_corrupted_inputs(t), fill="mean", **o).patched,
    "steer": lambda t, **o: (
        hp.steering_sweep(*drop_corrupted_inputs(t), torch.ones(64), **o).patched
    ),
    "score": lambda t, **o: hp.score(*drop_corrupted_inputs(t), **o),
    "capture": lambda t, **o: hp.capture(t[0], t[2], "mlp_L0", **o)["mlp_L0"],
    "attribute": lambda t, **o: hp.attribution_sweep(*t, site="head", **o).patched,
    "paths": lambda t, **o: hp.path_sweep(*t, receivers="logits", **o).patched,
    "trace": lambda t, **o: hp.causal_trace(t[0], t[2][:4], 1, 5, samples=1, **o).patched,
    "layers": lambda t, **o: hp.layer_trace(*t[:3], **o).sweep.patched,
    "components": lambda t, **o: hp.find_circuit(*t, top_k=1, random_sets=1, **o).validation,
    "eap-ig": lambda t, **o: hp.score_edges(*t, method="eap-ig", steps=2, **o).values,
    "exact edges": lambda t, **o: hp.score_edges(*t, method="exact", **o).values,
    "learned edges": lambda t, **o: hp.score_edges(*t, method="learned", steps=3, **o).values,
    "faithfulness": lambda t, **o: hp.faithfulness(*t, EDGES, **o).circuit,
    "search": search_circuit,
    "subspace": lambda t, **o: hp.learn_subspace(*t, pos=-1, steps=3, **o).learned.patched,
}
STEPWISE_METHODS = "learned edges", "search", "subspace"


def run_method(name, model, setup, **options):
    task = model, setup.clean, setup.corrupted, hp.logit_diff(5, setup.foil)
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("mlp_out", 0), lambda x, vector=setup.vector: x + vector)
        return np.asarray(RESUMABLE_METHODS[name](task, **options), float)


@pytest.mark.parametrize("name", RESUMABLE_METHODS)
def test_resumed_result_matches_fresh_result_after_any_change(name, tmp_path):
    generator, setup = random.Random(name), build_setup()
    # By default each method gets two of the changes, in rotation.
    start = 2 * list(RESUMABLE_METHODS).index(name)
    changes = [CHANGES[(start + i) % len(CHANGES)] for i in range(2)]
    changes += [change_hidden_state] * (name in STEPWISE_METHODS)
    changes = CHANGES if IS_EXHAUSTIVE else dict.fromkeys(changes)
    with np.errstate(call=Gain(1)):
        model = hp.wrap(setup.module)
        run_method(name, model, setup, checkpoint=tmp_path)
        for change in changes:
            change(setup, generator)
            resumed = run_method(name, model, setup, checkpoint=tmp_path)
            expected = run_method(name, model, setup)
            np.testing.assert_allclose(resumed, expected, atol=1e-4, err_msg=change.__name__)


def test_weights_are_hashed_only_when_checkpointing():
    task = build_tiny_model("llama", num_hidden_layers=1), *make_prompt_pairs([5] * 2), hp.logit(5)
    with mock.patch.object(fingerprint, "_describe_weights", side_effect=AssertionError):
        assert hp.smallest_circuit(*task, recovery=0.5).held_out.recovery.size == 1


class SwitchedBlock(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block
        self._normalizes = False

    def forward(self, *args, **kwargs):
        output = self.block(*args, **kwargs)
        return torch.nn.functional.normalize(output, dim=-1) if self._normalizes else output


def test_private_attribute_of_custom_module_changes_digest():
    module = build_tiny_model("llama")
    module.model.layers[1] = block = SwitchedBlock(module.model.layers[1])
    wrapper = hp.wrap(module).wrapper
    before = fingerprint.digest_code(wrapper)
    block._normalizes = True
    assert fingerprint.digest_code(wrapper) != before


def test_standard_model_is_probed_only_after_state_change():
    model = hp.wrap(build_tiny_model("llama"))
    first = model.get_structure()
    with hp.HookManager(model), mock.patch.object(structure, "compute_probe_sample") as compute:
        assert model.get_structure() is first and not compute.called
    with torch.no_grad():
        model.module.lm_head.weight.mul_(2)
    assert (second := model.get_structure()) is not first
    model.module.model.layers[0].self_attn.scaling *= 2
    assert model.get_structure() is not second


def test_wrapped_model_revalidates_only_after_outputs_change():
    module = build_tiny_model("llama")
    module.model.layers[1] = block = SwitchedBlock(module.model.layers[1])
    model, task = hp.wrap(module), (*make_prompt_pairs([5]), hp.logit(5))
    hp.score_edges(model, *task, method="eap")
    assert model.get_structure() is model.get_structure()
    block._normalizes = True
    with pytest.raises(hp.SiteError, match="not a plain sum"):
        hp.score_edges(model, *task, method="eap")
