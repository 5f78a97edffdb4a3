"""Capturing activations over a dataset."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookpatch as hp
from hookpatch.toy import BranchedMLP

from references.hooks import Reference, hook_output
from support.cases import make_prompt_pairs
from support.models import get_shared_model

X = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("on_disk", [False, True])
def test_capture_pads_masks_and_averages_activations(on_disk, tmp_path):
    model, (inputs, _), path = (
        get_shared_model("llama"),
        make_prompt_pairs([5, 9, 5, 2]),
        tmp_path / "a.safetensors",
    )
    last = hp.Site("head", 1, head=2, pos=-1)
    sites = ["resid_post", last, "model.layers.*.mlp", hp.Site("pattern", 0)]
    activations = hp.capture(model, inputs, sites, batch_size=1, save_to=path if on_disk else None)
    activations = hp.load(path) if on_disk else activations
    reference = Reference(model.module)
    streams = [reference.read_activations(ids, "resid_post", 2)[0] for ids in inputs]
    assert activations.mask.sum(1).tolist() == [5, 9, 5, 2]
    assert_close(activations["resid_post", 2], nn.utils.rnn.pad_sequence(streams, batch_first=True))
    assert_close(
        activations.mean("resid_post")[2], torch.cat([stream[1:] for stream in streams]).mean(0)
    )
    assert_close(
        activations[last],
        torch.stack([reference.read_activations(ids, "head", 1)[0][-1, 2] for ids in inputs]),
    )
    assert_close(activations.mean(last), activations[last].mean(0))
    assert_close(
        activations["model.layers.3.mlp"][1], reference.read_activations(inputs[1], "mlp_out", 3)[0]
    )
    assert_close(activations[sites[3]].sum(-1)[:, 0], activations.mask.float())


def test_capture_stops_forward_pass_after_last_site():
    net, recorded = BranchedMLP(), []
    model = hp.wrap(net)
    hp.capture(model, X, "skip")
    with hook_output(net.main[3], lambda x: recorded.append(x) or x):
        activations = hp.capture(model, X, ["main.0", "main.2"], batch_size=2)
    assert list(map(len, recorded)) == [1]  # Only the probe sample runs the whole model.
    assert_close(activations["main.2"], net.main[:3](X))
    assert_close(activations.mean("main.0"), net.main[0](X).mean(0))


def test_capture_distinguishes_sites_with_same_name():
    sites = [hp.Site("embed", pos=hp.PerExample(positions)) for positions in ([1, 2], [3, 4])]
    model, (inputs, _) = get_shared_model("gpt2"), make_prompt_pairs([6, 6])
    activations = hp.capture(model, inputs, sites)
    for site, positions in zip(sites, ([1, 2], [3, 4]), strict=True):
        ids = torch.stack([ids[position] for ids, position in zip(inputs, positions, strict=True)])
        assert_close(activations[site], model.module.transformer.wte(ids))


def test_mask_of_covers_only_selected_positions():
    site = hp.Site("resid_post", 0, pos=slice(3, None))
    activations = hp.capture(get_shared_model("gpt2"), make_prompt_pairs([6, 4])[0], site)
    assert activations.mask_of(site).tolist() == [[True] * 3, [True, False, False]]
