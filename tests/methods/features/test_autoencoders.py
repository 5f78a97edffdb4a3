"""SAELens and sparsify SAEs, trained in the tests. `nox -s autoencoders` installs the packages."""

import functools
import itertools
import os

import pytest
import torch

import hookpatch as hp

from references.bases import patch_latents, train_autoencoder
from references.hooks import Reference
from support.cases import SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model

CLEAN, CORRUPTED = make_prompt_pairs([7, 6])
TEXTS, TRAINING_TEXTS = (
    make_prompt_pairs([20] * count, seed)[0] for count, seed in ((12, 1), (100, 2))
)
ARCHITECTURES = {
    "standard": {},
    "gated": {},
    "jumprelu": {},
    "topk": {"k": 24},
    "topk rescaled": {"k": 24, "rescale_acts_by_decoder_norm": True},
    "abstopk": {"k": 24},
    "matching_pursuit": {"max_iterations": 12},
    "topk_bsf": {"k": 8},
    "jumprelu_bsf": {},
}
NORMALISATIONS = "none", "layer_norm", "constant_norm_rescale"


@functools.cache
def collect_activations(kind):
    reference = Reference(get_shared_model("gpt2").module)
    return torch.cat([reference.read_activations(ids, kind, 1)[0][1:] for ids in TRAINING_TEXTS])


def build_sae_lens_sae(architecture, hook="hook_resid_post", **settings):
    sae_lens = pytest.importorskip("sae_lens")
    config = {"architecture": architecture.split()[0], "d_in": 64, "d_sae": 128}
    config |= ARCHITECTURES.get(architecture, {}) | settings
    return sae_lens.SAE.from_dict(config | {"metadata": {"hook_name": f"blocks.1.{hook}"}})


def save_and_reload(sae, directory):
    sae.save_model(directory)
    return type(sae).load_from_disk(directory)


def assert_site_matches_reference(site, basis):
    """Compare `site` with raw hooks that call the library's `encode` and `decode` via `basis`."""
    model, whole = get_shared_model("gpt2"), site.where(basis=None)
    reference, task = Reference(model.module), (model, CLEAN, CORRUPTED, sum_weighted_logits)
    source = reference.read_activations(CLEAN[0], site.kind, 1)[0]
    with torch.no_grad():
        assert_close(hp.capture(model, CLEAN, site)[site][0], basis.encode(source.flatten(1)), 10)
    cells = hp.patch_sweep(*task, site=[whole, (site, site.where(feature="error"))]).patched
    assert_close(*cells.values.T, SCALE)
    exact, estimated = (f(*task, site=site) for f in (hp.patch_sweep, hp.attribution_sweep))
    feature = int(abs(exact.effect[0]).idxmax())

    def score_interpolation(fraction):
        with reference.hook_site(
            site.kind, 1, lambda x: x.lerp(patch_latents(basis, x, source, feature), fraction)
        ):
            return sum_weighted_logits(reference.compute_logits(CORRUPTED[0])[-1].double())

    assert_close(exact.patched[0].sel(feature=feature).values, score_interpolation(1), SCALE)
    slope = (
        8 * (score_interpolation(0.05) - score_interpolation(-0.05))
        - score_interpolation(0.1)
        + score_interpolation(-0.1)
    ) / 0.6
    assert_close(estimated.effect[0].sel(feature=feature).values, slope, SCALE)


class ReferenceBasis:
    """Wraps a library's SAE as a reference basis, centering its input if the site does."""

    def __init__(self, site, encode, decode):
        self.is_centred, self._encode, self.decode = site.basis.is_centred, encode, decode

    def encode(self, x):
        return self._encode(x - self.is_centred * x.mean(-1, keepdim=True))


@pytest.mark.parametrize(
    ("architecture", "normalisation"),
    [*itertools.product(ARCHITECTURES, NORMALISATIONS), ("befond", "none")],  # It offers no other.
)
def test_every_sae_lens_architecture_matches_reference(architecture, normalisation, tmp_path):
    sae = build_sae_lens_sae(architecture, normalize_activations=normalisation)
    sae = save_and_reload(train_autoencoder(sae, collect_activations("resid_post")), tmp_path)
    site = hp.features(get_shared_model("gpt2"), sae, texts=TEXTS)
    assert (site.kind, site.layer) == ("resid_post", 1) and site.basis.explained_variance > 0.5
    assert_site_matches_reference(site, ReferenceBasis(site, sae.encode, sae.decode))


@pytest.mark.parametrize("normalisation", ["expected_average_only_in", "covariance_whitening"])
def test_normalization_must_be_folded_into_weights(normalisation):
    sae, x = (
        build_sae_lens_sae("standard", normalize_activations=normalisation),
        collect_activations("resid_post"),
    )
    with pytest.raises(hp.InputError, match="Fold that into"):
        hp.features(get_shared_model("gpt2"), sae, texts=TEXTS)
    if normalisation == "covariance_whitening":
        root = torch.linalg.cholesky(x.T.cov()).T
        train_autoencoder(sae, (x - x.mean(0)) @ root.inverse())
        sae.fold_activation_whitening(x.mean(0), root.inverse(), root)
    else:
        train_autoencoder(sae, 3 * x).fold_activation_norm_scaling_factor(3)
    site = hp.features(get_shared_model("gpt2"), sae, texts=TEXTS)
    assert_site_matches_reference(site, ReferenceBasis(site, sae.encode, sae.decode))


def test_sae_on_concatenated_heads_matches_reference():
    sae = train_autoencoder(
        build_sae_lens_sae("topk", "attn.hook_z", reshape_activations="hook_z"),
        collect_activations("head"),
    )
    site = hp.features(get_shared_model("gpt2"), sae, texts=TEXTS)
    basis = ReferenceBasis(
        site, lambda x: sae.encode(x.unflatten(1, (4, 16))), lambda c: sae.decode(c).flatten(1)
    )
    assert_site_matches_reference(site, basis)


def test_unsupported_or_misplaced_sae_is_rejected():
    model, sae = (
        get_shared_model("gpt2"),
        train_autoencoder(
            build_sae_lens_sae("topk", "hook_resid_pre"), collect_activations("resid_post")
        ),
    )
    with pytest.raises(
        hp.SiteError, match=r"fits best with .* Site\(('resid_post', 1|'resid_pre', 2)\)"
    ):
        hp.features(model, sae, texts=TEXTS)
    with pytest.raises(hp.InputError, match="transcoder"):
        hp.features(
            model,
            build_sae_lens_sae("transcoder", d_out=64, apply_b_dec_to_input=False),
            texts=TEXTS,
        )
    with pytest.raises(hp.InputError, match="earlier tokens"):
        hp.features(model, build_sae_lens_sae("temporal", bottleneck_factor=1), texts=TEXTS)
    sae_lens = pytest.importorskip("sae_lens")
    in_training = sae_lens.BatchTopKTrainingSAE(sae_lens.BatchTopKTrainingSAEConfig(64, 128, k=8))
    with pytest.raises(hp.InputError, match="BatchTopK"):
        hp.features(model, in_training, site="h.1", texts=TEXTS)


@pytest.mark.parametrize("activation", ["topk", "groupmax"])
def test_sparsify_sae_matches_reference(activation, tmp_path):
    os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
    sparsify = pytest.importorskip("sparsify")
    sae = sparsify.Sae(64, sparsify.SaeConfig(activation, num_latents=128, k=32))
    train_autoencoder(sae, collect_activations("mlp_out"), lambda x: sae(x).sae_out).save_to_disk(
        tmp_path / "h.1.mlp"
    )
    [site] = hp.features(
        get_shared_model("gpt2"), sparsify.Sae.load_many(tmp_path, local=True), texts=TEXTS
    )
    assert (site.kind, site.layer) == ("mlp_out", 1)

    def encode(x):
        acts, indices, _ = sae.encode(x)
        return torch.zeros(len(x), 128).scatter(1, indices, acts)

    def decode(codes):
        return sae.decode(codes, torch.arange(128).expand_as(codes))

    assert_site_matches_reference(site, ReferenceBasis(site, encode, decode))
    with pytest.raises(hp.InputError, match="transcoder"):
        hp.features(
            get_shared_model("gpt2"),
            sparsify.Sae(64, sparsify.SaeConfig(transcode=True)),
            site="h.1",
        )
    with pytest.raises(hp.SiteError, match=r"hp\.features adapts"):
        hp.capture(get_shared_model("gpt2"), CLEAN, hp.Site("mlp_out", 1, basis=sae))
