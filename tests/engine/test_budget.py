"""Forward passes are sized by measured memory, and verification by the size of the task."""

import pytest
import torch
from torch import nn

import hookpatch as hp
from hookpatch.engine import Budget, MemoryDemand, budget
from hookpatch.engine.executors.dense import BatchedExecutor
from hookpatch.engine.executors.packed.executor import PackedExecutor
from hookpatch.engine.runner import fingerprint, verification

from support.cases import make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model
from support.zoo import build_tiny_model


def test_footprint_counts_live_and_allocated_elements():
    """The widths are 100, 30 and 5. An in-place ReLU and a view allocate nothing."""
    layers = nn.Linear(4, 100), nn.ReLU(inplace=True), nn.Linear(100, 30), nn.Flatten()
    model = hp.wrap(
        nn.Sequential(*layers, nn.Linear(30, 5)), layout=hp.Layout(example=torch.ones(1, 4))
    )
    assert model.get_structure().footprint == (100 + 30, 100 + 30 + 5)


def measure_graph_bytes(module, ids):
    """Return the bytes of the activations that autograd saves in a pass of frozen weights."""
    weights, saved = {p.untyped_storage().data_ptr() for p in module.parameters()}, {}

    def record_tensor(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        module.model(inputs_embeds=module.model.embed_tokens(ids).requires_grad_(), use_cache=False)
    return sum(t.untyped_storage().nbytes() for key, t in saved.items() if key not in weights)


@pytest.mark.parametrize("layer_count", [2, 16])
def test_autograd_graph_fits_in_free_memory_at_any_depth(layer_count, monkeypatch):
    module, free_bytes = (
        build_tiny_model("llama", num_hidden_layers=layer_count).requires_grad_(False),
        2**25,
    )
    monkeypatch.setattr(budget, "_measure_free_bytes", lambda structure: free_bytes)
    structure = hp.wrap(module).get_structure()
    limits = Budget.create_for_model(structure, None, MemoryDemand(keeps_graph=True))
    ids = torch.ones(
        limits.max_activation_elements // structure.max_activation_width // 10, 10, dtype=torch.long
    )
    assert 0.1 * free_bytes < measure_graph_bytes(module, ids) < 0.45 * free_bytes


def test_weights_are_hashed_once_per_call(monkeypatch, tmp_path):
    hash_weights, calls = fingerprint._describe_weights, []
    monkeypatch.setattr(
        fingerprint, "_describe_weights", lambda n: calls.append(n) or hash_weights(n)
    )
    options = {"site": "neuron", "by": ("layer", "neuron", "pos"), "checkpoint": tmp_path}
    for call_count in (1, 2):
        result = hp.patch_sweep(
            get_shared_model("llama"), *make_prompt_pairs([4]), sum_weighted_logits, **options
        )
        assert result.patched.size > 2 * 512 and len(calls) == call_count


@pytest.fixture
def long_prefix_task(monkeypatch):
    """Return pairs with a 100-token shared prefix, and remove verification's minimum budget."""
    monkeypatch.setattr(verification, "_MIN_ALLOWED_MULTIPLICATIONS", 0)
    clean, corrupted = make_prompt_pairs([6] * 8)
    prefix = make_prompt_pairs([100], seed=1)[0][0]
    sides = ([torch.cat([prefix, ids]) for ids in side] for side in (clean, corrupted))
    return (
        hp.wrap(build_tiny_model("llama", max_position_embeddings=128)),
        *sides,
        sum_weighted_logits,
    )


def test_verification_with_long_prefix_checks_one_cell_of_one_pair(long_prefix_task, monkeypatch):
    run, row_counts = BatchedExecutor.run_requests, []

    def run_counted(executor, requests):
        row_counts.append(sum(len(request.sequences) for request in requests))
        return run(executor, requests)

    monkeypatch.setattr(BatchedExecutor, "run_requests", run_counted)
    result = hp.patch_sweep(*long_prefix_task, site="head")
    assert result.rung == "tokens" and row_counts == [1]


@pytest.mark.expects_fallback
def test_minimal_verification_detects_incorrect_executor(long_prefix_task, monkeypatch):
    run = PackedExecutor.run_requests
    monkeypatch.setattr(PackedExecutor, "run_requests", lambda *arguments: run(*arguments) + 0.01)
    assert hp.patch_sweep(*long_prefix_task, site="head").rung == "layers"
