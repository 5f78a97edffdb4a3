"""Features of sparse autoencoders, and learned subspaces."""

import functools

import numpy as np
import peers
import plain
import torch
from bench_memory import measure_memory_growth, run_in_subprocess
from harness import (
    MIXED_TEMPLATES,
    check_max_difference,
    format_cost_row,
    format_memory_row,
    format_speedup_row,
    format_value_row,
    make_ioi_pairs,
    make_task,
    register_benchmark,
    time_call,
    time_interleaved,
    time_sampled_cells,
    wrap_fresh_model,
)

import hookpatch as hp

from references.bases import TopKAutoencoder, train_autoencoder
from references.hooks import hook_output

PYTHIA = "EleutherAI/pythia-70m"


def _train_sae_on_generated_text(layer):
    """Return a top-32 SAE with 4,096 features, briefly trained on text that GPT-2 generates."""
    model, site = wrap_fresh_model("gpt2"), hp.Site("resid_post", layer, pos=slice(1, None))
    starts = make_ioi_pairs(128, MIXED_TEMPLATES).clean
    texts = model.generate(starts, do_sample=True, seed=0, max_new_tokens=48, min_new_tokens=48)
    output = hp.capture(
        model, list(map(str.__add__, starts, texts, strict=True)), site, progress=False
    )
    x, sae = output[site][output.mask_of(site)], TopKAutoencoder(768, 4096, k=32)
    rows = torch.nn.functional.normalize(x[torch.randperm(len(x))[:4096]] - x.mean(0))
    sae.reads.data, sae.writes.data, sae.bias.data = rows / 10, rows.clone(), x.mean(0)
    return train_autoencoder(sae, x, steps=200, rate=1e-3).requires_grad_(False)


@register_benchmark
def features_exactly():
    torch.manual_seed(0)
    pairs, sae, model = make_ioi_pairs(8), _train_sae_on_generated_text(6), wrap_fresh_model("gpt2")
    site, block = hp.features(model, sae, site="resid_post_L6"), model.module.transformer.h[6]
    sweep = functools.partial(hp.patch_sweep, site=site, progress=False)
    seconds, result = time_call(lambda: sweep(*make_task("gpt2", pairs)), 3)
    batches = [plain.make_text_batch(model, side) for side in (pairs.clean, pairs.corrupted)]
    metric, features = plain.make_logit_diff_fn(model, pairs), result.patched["feature"].values

    def compute_latents(batch):
        output = []
        with hook_output(
            block,
            lambda x: output.append(sae.encode(x - site.basis.is_centred * x.mean(-1, True))) or x,
        ):
            model.module(**batch)
        return output[0]

    def run_cell(change, feature):
        with hook_output(block, lambda x: x + change[..., feature, None] * sae.writes[feature]):
            return metric(model.module(**batches[1]).logits).numpy()

    with torch.no_grad():
        baseline_seconds, values = time_sampled_cells(
            lambda: torch.sub(*map(compute_latents, batches)), run_cell, features
        )
    actual = result.patched.sel(feature=list(values)).T
    job = f"all {len(features)} changed features of one layer, 8 pairs"
    yield format_speedup_row(
        job,
        seconds,
        "plain loop",
        baseline_seconds,
        20,
        check_max_difference(actual, list(values.values()), 1e-3),
    )


def _make_feature_sites(features):
    """Return a site for each layer. The SAEs are random, since training does not affect cost."""
    saes = {f"h.{layer}": TopKAutoencoder(768, features, k=32, seed=layer) for layer in range(12)}
    return hp.features(wrap_fresh_model("gpt2"), saes, texts=make_ioi_pairs(1).clean, check=False)


def _run_attribution(sites):
    return hp.attribution_sweep(
        *make_task("gpt2", make_ioi_pairs(32, MIXED_TEMPLATES)), site=sites, progress=False
    )


def _measure_attribution_memory(features):
    sites = _make_feature_sites(features)
    return measure_memory_growth(lambda: _run_attribution(sites))


@register_benchmark
def features_estimated():
    model, pairs = wrap_fresh_model("gpt2"), make_ioi_pairs(32, MIXED_TEMPLATES)
    batch, metric = (
        plain.make_text_batch(model, pairs.clean),
        plain.make_logit_diff_fn(model, pairs),
    )
    x = torch.randn(sum(map(len, map(model.tokens, pairs.clean))), 768)

    def run_forward_and_backward():
        metric(model.module(**batch).logits).sum().backward()
        model.module.zero_grad()

    @torch.no_grad()
    def run_autoencoders(sites):
        """Encode both runs, and take one gradient through the decoder."""
        for sae in (site.basis.sae for site in sites):
            sae.encode(x), sae.encode(x), x @ sae.writes.T

    for features in (4096, 32768):
        sites, job = (
            _make_feature_sites(features),
            f"attribution to 12 layers of {features:,} features",
        )
        calls = (functools.partial(call, sites) for call in (_run_attribution, run_autoencoders))
        seconds, sae_seconds, forward_backward_seconds = time_interleaved(
            *calls, run_forward_and_backward, repeats=3
        )
        yield format_cost_row(
            job,
            seconds,
            "2 passes with backward, and the SAEs",
            2 * forward_backward_seconds + sae_seconds,
            1,
        )
        del sites, calls
        yield format_memory_row(job, run_in_subprocess(_measure_attribution_memory, features), 2)


def make_agreement_pairs(model, count, seed=0):
    people = "guard pilot doctor teacher farmer author driver dancer officer student lawyer artist"
    fills = {
        "subject": [(noun, f"{noun}s") for noun in people.split()],
        "near": ["near", "behind", "beside", "with"],
        "old": ["old", "young", "tall", "new"],
        "car": ["car", "cars", "house", "houses", "tree", "trees"],
    }
    templates = (f"The {{subject[{plural}]}} {{near}} the {{old}} {{car}}" for plural in (1, 0))
    return hp.make_pairs(
        model, *templates, answer=" are", foil=" is", fills=fills, n=count, seed=seed
    )


@register_benchmark
def features_subspaces():
    pairs = make_agreement_pairs(
        wrap_fresh_model(PYTHIA), 266
    )  # 200 are used for training, in 4 epochs of 25 steps.
    learn = functools.partial(hp.learn_subspace, pos=slice(2, None), progress=False)
    seconds, output = time_call(lambda: learn(wrap_fresh_model(PYTHIA), pairs), 3)
    model, training_pairs = wrap_fresh_model(PYTHIA), pairs[:200]
    ids = (
        plain.make_text_batch(model, side)["input_ids"]
        for side in (training_pairs.clean, training_pairs.corrupted)
    )
    answers = [
        model.tokenizer.encode(word, add_special_tokens=False)[0] for word in (" are", " is")
    ]
    cells = [(layer, pos) for layer in range(6) for pos in range(2, 7)]
    baseline_seconds = peers.time_transformer_lens_das(
        PYTHIA, *ids, answers, cells, epochs=4, batch_size=8
    )
    yield format_speedup_row(
        "`learn_subspace`, 6 layers by 5 positions",
        seconds,
        "TransformerLens",
        baseline_seconds,
        20,
    )
    learned = float(output.learned.recovery.sel(layer=0, pos=2))
    yield format_value_row(
        "its held-out recovery at the subject after layer 0", learned, least=0.85
    )
    random = float(np.abs(output.random.recovery).max())
    yield format_value_row("that of a random direction, in the best cell", random, most=0.1)
