"""`hp.features` corrects or rejects an SAE that does not fit the given site."""

import functools
from types import SimpleNamespace

import peft
import pytest
import torch

import hookpatch as hp
from hookpatch.adapters import kernels

from references.bases import PCAAutoencoder, TopKAutoencoder
from references.hooks import Reference, hook_output
from support.cases import assert_close, make_prompt_pairs
from support.models import get_shared_model, snapshot_state
from support.zoo import build_tiny_model

TEXTS, TRAINING_TEXTS = (
    make_prompt_pairs([20] * count, seed)[0] for count, seed in ((12, 1), (40, 2))
)


def collect_activations(model, kind, layer, texts=TRAINING_TEXTS):
    reference = Reference(model.module)
    return torch.cat(
        [reference.read_activations(ids, kind, layer)[0][1:].flatten(1) for ids in texts]
    )


def fit_autoencoder(model, kind="resid_post", layer=1, **metadata):
    sae = PCAAutoencoder(collect_activations(model, kind, layer), 40)
    sae.cfg = SimpleNamespace(metadata=SimpleNamespace(**metadata))
    return sae


@functools.cache
def build_model_with_large_mean(family):
    """Return a model whose residual stream has a large per-token mean (GPT-2's is small)."""
    module = build_tiny_model(family)
    table = module.get_input_embeddings().weight.data
    table += 6 * table.std() * (1 + torch.rand(len(table), 1))
    return hp.wrap(module)


def fit_centered_autoencoder(model):
    x = collect_activations(model, "resid_post", 0)
    return PCAAutoencoder(x - x.mean(1, keepdim=True), 40)


@pytest.mark.parametrize(
    ("place", "kind"),
    [
        ("resid_post_L1", "resid_post"),
        ("h.1", "resid_post"),
        ("transformer.h.1.mlp", "mlp_out"),
        ("blocks.1.hook_resid_pre", "resid_pre"),
        ("blocks.1.attn.hook_z", "head"),
    ],
)
def test_hook_name_from_any_library_resolves_to_site_with_fit_statistics(place, kind):
    model = get_shared_model("gpt2")
    sae, before = fit_autoencoder(model, kind), snapshot_state(model.module)
    site, x = (
        hp.features(model, sae, site=place, texts=TEXTS),
        collect_activations(model, kind, 1, TEXTS),
    )
    assert site.where(basis=None) == hp.Site(kind, 1) and snapshot_state(model.module) == before
    x = x - x.mean(1, keepdim=True) if site.basis.is_centred else x
    error = (x - sae.decode(sae.encode(x))).square().sum()
    total = collect_activations(model, kind, 1, TEXTS).var(0, correction=0).sum() * len(x)
    assert_close(site.basis.explained_variance, 1 - error / total, 1)
    assert site.basis.active_features == 40
    assert_close(hp.capture(model, TEXTS[:1], site)[site][0, 1:], sae.encode(x[:19]), 10)


def test_site_is_inferred_from_mapping_key_or_sae_metadata():
    model = get_shared_model("gpt2")
    saes = {"h.0": fit_autoencoder(model, layer=0), "h.2": fit_autoencoder(model, layer=2)}
    assert [site.layer for site in hp.features(model, saes, texts=TEXTS)] == [0, 2]
    sae = fit_autoencoder(model, hook_name="blocks.1.hook_resid_post", model_name="another")
    with pytest.warns(hp.HookpatchWarning, match="was trained on another, and the model is"):
        assert hp.features(model, sae, texts=TEXTS).layer == 1


@pytest.mark.parametrize(
    "place", ["resid_post_L0", "resid_pre_L1", "h.2", "mlp_L1", "neuron_L1", None]
)
def test_wrong_site_error_suggests_best_fitting_site(place):
    model = get_shared_model("gpt2")
    with pytest.raises(hp.SiteError, match=r"fits best with .* Site\('resid_post', 1\)"):
        hp.features(model, fit_autoencoder(model), site=place, texts=TEXTS)


def test_sae_for_other_model_is_rejected_unless_check_is_disabled():
    sae, other = fit_autoencoder(get_shared_model("gpt2")), get_shared_model("gpt_neox")
    with pytest.raises(hp.SiteError, match="fits nowhere in this model"):
        hp.features(other, sae, site="resid_post_L1", texts=TEXTS)
    site = hp.features(other, sae, site="resid_post_L1", texts=TEXTS, check=False)
    assert site.layer == 1 and site.basis.explained_variance < 0.7


def test_centered_input_is_used_under_layer_norm_and_rejected_otherwise():
    model, rms = build_model_with_large_mean("gpt2"), build_model_with_large_mean("llama")
    options = {"site": "resid_post_L0", "texts": TEXTS}
    sae, x = fit_centered_autoencoder(model), collect_activations(model, "resid_post", 0, TEXTS[:1])
    site = hp.features(model, sae, **options)
    codes = hp.capture(model, TEXTS[:1], site)[site][0, 1:]
    assert_close(codes, sae.encode(x - x.mean(1, keepdim=True)), 10)
    assert site.basis.is_centred
    assert not hp.features(model, fit_autoencoder(model, layer=0), **options).basis.is_centred
    with pytest.raises(hp.InputError, match="exact only under LayerNorm"):
        hp.features(rms, fit_centered_autoencoder(rms), **options)


class BatchTopKAutoencoder(TopKAutoencoder):
    def encode(self, x):
        preactivations = x @ self.reads.T
        return preactivations * (
            preactivations >= preactivations.flatten().topk(self.k * len(x)).values[-1]
        )


@pytest.mark.parametrize(
    ("sae", "options", "message"),
    [
        (BatchTopKAutoencoder(64), {"site": "mlp_L1", "texts": TEXTS}, "as BatchTopK"),
        (TopKAutoencoder(64), {"site": "mlp_out", "texts": TEXTS}, "one vector in one layer"),
        (TopKAutoencoder(64), {"site": "mlp_L1"}, "no tokenizer"),
        (TopKAutoencoder(64), {"site": "mlp_L1", "texts": [[5]]}, "too short"),
        ("sae.safetensors", {}, "needs encode"),
    ],
)
def test_invalid_features_arguments_raise(sae, options, message):
    with pytest.raises(hp.HookpatchError, match=message):
        hp.features(get_shared_model("gpt2"), sae, **options)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_onednn_kernels_preserve_sae_values_and_gradients(is_frozen, monkeypatch):
    monkeypatch.setattr(kernels, "measure_onednn_speedup", lambda transposed: 2.0)
    sae = TopKAutoencoder(64, 2048).requires_grad_(not is_frozen)
    basis = hp.features(
        get_shared_model("llama"), sae, site="mlp_L1", texts=TEXTS, check=False
    ).basis
    x, weights = torch.randn(5, 64, requires_grad=True), torch.randn(5, 64)

    def compute_output_and_gradients(own):
        reconstruction, inputs = own.decode(own.encode(x)), [x] if is_frozen else [x, sae.reads]
        return reconstruction, *torch.autograd.grad(reconstruction, inputs, weights)

    torch.testing.assert_close(
        compute_output_and_gradients(basis), compute_output_and_gradients(sae)
    )


class DropoutAutoencoder(TopKAutoencoder):
    def encode(self, x):
        return torch.nn.functional.dropout(super().encode(x), 0.1)


@pytest.mark.parametrize("basis", [DropoutAutoencoder(64), BatchTopKAutoencoder(64)])
def test_stochastic_or_batch_dependent_basis_is_rejected(basis):
    with pytest.raises(hp.InputError, match="as BatchTopK and dropout"):
        hp.capture(get_shared_model("gpt2"), TEXTS, hp.Site("mlp_out", 1, basis=basis))


class OneCoordinate:
    """A basis with no tensors, whose state changes on every call to `encode`."""

    def __init__(self, index):
        self.index, self.uses = index, set()

    def encode(self, x):
        self.uses.add(str(len(self.uses)))
        return x[:, self.index, None]

    def decode(self, codes):
        return codes * torch.eye(64)[self.index]


@pytest.mark.parametrize("make", [OneCoordinate, lambda i: hp.Directions(torch.eye(64)[i])])
def test_capture_distinguishes_similar_bases(make, tmp_path):
    model, whole, path = (
        get_shared_model("gpt2"),
        hp.Site("mlp_out", 1),
        tmp_path / "codes.safetensors",
    )
    sites = [whole.where(basis=make(i)) for i in range(3)]
    expected = hp.capture(model, TEXTS, whole)[whole]
    in_memory, streamed = (hp.capture(model, TEXTS, sites[:2], save_to=to) for to in (None, path))
    for activations in (in_memory, streamed, hp.load(path)):
        for i in range(2):
            torch.testing.assert_close(activations[sites[i]][..., 0], expected[..., i])
        assert sites[2] not in activations
    assert whole.where(basis=make(1)) in hp.load(path)
    with pytest.raises(hp.SiteError, match="cannot tell two of these bases apart"):
        hp.capture(model, TEXTS, [sites[0], whole.where(basis=make(0))], save_to=path)


def test_cell_names_include_selected_head():
    task, head = (get_shared_model("gpt2"), TEXTS, hp.logit(5)), hp.Site("head", 1, head=2, pos=-1)
    whole = hp.ablation_sweep(*task, site=head, by="pos")
    assert whole.top(1)["name"].item() == "attn_L1_H2@-1" and "head 2" in whole.title
    coded = hp.ablation_sweep(*task, site=head.where(basis=hp.Directions(torch.ones(16))))
    assert coded.top(1)["name"].item() == "attn_L1_H2_F0"


def capture_latents(model, hook_name, width, **processing):
    """Return the input that an identity SAE receives at a TransformerLens hook name."""
    sae = hp.Directions(torch.eye(width))
    metadata = SimpleNamespace(hook_name=hook_name, model_from_pretrained_kwargs=processing)
    sae.cfg = SimpleNamespace(metadata=metadata)
    site = hp.features(model, sae, texts=make_prompt_pairs()[0])
    return hp.capture(model, make_prompt_pairs()[0][0], site)[site][0]


@pytest.mark.parametrize(
    ("hook", "path"),
    [
        ("mlp.hook_in", "pre_feedforward_layernorm"),
        ("mlp.hook_out", "mlp"),
        ("hook_mlp_out", "post_feedforward_layernorm"),
        ("attn.hook_in", "input_layernorm"),
        ("attn.hook_out", "self_attn"),
        ("hook_attn_out", "post_attention_layernorm"),
        ("attn.hook_q", "self_attn.q_proj"),
        ("attn.hook_k", "self_attn.k_proj"),
        ("attn.hook_v", "self_attn.v_proj"),
    ],
)
def test_transformer_lens_hook_names_resolve_with_rope_and_branch_norms(hook, path):
    model, outputs = get_shared_model("gemma3_text"), []
    module = model.module.model.layers[1].get_submodule(path)
    with hook_output(module, lambda x: outputs.append(x[0]) or x):
        Reference(model.module).compute_logits(make_prompt_pairs()[0][0])
    assert_close(capture_latents(model, f"blocks.1.{hook}", outputs[0].shape[-1]), outputs[0], 1)


def test_hook_name_without_matching_tensor_is_rejected():
    with pytest.raises(hp.SiteError, match="before the rotary embedding"):
        capture_latents(get_shared_model("gpt_neox"), "blocks.1.attn.hook_q", 64)
    with pytest.raises(hp.InputError, match="fold_ln=True"):
        capture_latents(get_shared_model("gpt2"), "blocks.1.mlp.hook_in", 64, fold_ln=True)


@pytest.mark.parametrize("fold_ln", [False, True])
def test_folded_value_bias_is_subtracted(fold_ln):
    model = get_shared_model("gpt2")
    block = model.module.transformer.h[1]
    bias = block.attn.c_attn(block.ln_1.bias * fold_ln)[128:].detach()
    [heads] = Reference(model.module).read_activations(make_prompt_pairs()[0][0], "head", 1)
    processing = {"fold_ln": fold_ln, "fold_value_biases": True}
    actual = capture_latents(model, "blocks.1.attn.hook_z", 64, **processing)
    assert_close(actual, heads.flatten(1) - bias, 1)


def test_sae_side_effects_do_not_modify_user_object():
    class Rescaling:
        def encode(self, x):
            self.scale = x.norm(dim=-1, keepdim=True)
            return x / self.scale

        def decode(self, codes):
            return codes * self.scale

    site = hp.features(
        get_shared_model("gpt2"), sae := Rescaling(), site="mlp_L1", texts=make_prompt_pairs()[0]
    )
    assert site.basis.explained_variance == pytest.approx(1) and not vars(sae)


def test_sparsify_key_resolves_inside_peft_model():
    module = peft.get_peft_model(build_tiny_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
    saes = {"layers.2.mlp": hp.Directions(torch.eye(64))}
    assert hp.features(module, saes, texts=make_prompt_pairs()[0])[0].name == "mlp_L2_features"
