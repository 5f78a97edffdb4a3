"""Runs the model's own `generate` on many copies of a few prompts, each with its own patch."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hookpatch.adapters.arithmetic import analysis_mode
from hookpatch.adapters.blocks import is_projection
from hookpatch.adapters.decoding import StopTracker
from hookpatch.adapters.kernels import use_fast_kernels
from hookpatch.adapters.structure import ModelStructure
from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.adapters.wrapper import find_cache, get_logits
from hookpatch.engine.budget import Budget
from hookpatch.engine.executors.passes import HookFunctions
from hookpatch.engine.executors.writes import Write, get_persistent_writes, locate_in_dense_batch
from hookpatch.engine.options import Options
from hookpatch.engine.plan import Microbatch, Plan
from hookpatch.engine.runner import ranks
from hookpatch.engine.runner.comparison import Comparison, verify_comparisons
from hookpatch.engine.runner.microbatches import group_compatible_sequences, run_in_batches
from hookpatch.engine.tasks.recording import run_reference
from hookpatch.hooks.edits import TokenIndices
from hookpatch.hooks.hook_points import Hooks
from hookpatch.hooks.state import attach_forward_hook, patch_attribute
from hookpatch.utils import compat
from hookpatch.utils.transfers import DeviceIndex, IndexBuffer


class DecodedBatch(NamedTuple):
    runs: list[int]
    new_tokens: list[list[int]]
    """The generated token ids of each row, up to and including its stop token."""
    first_logits: Tensor


def decode_prompts(
    plan: Plan, options: Options, settings: dict[str, Any], tokenizer: Any, optimize: bool
) -> Iterator[DecodedBatch]:
    """Generate from each prompt of `plan` under its persistent edits, in batches of equal shape.

    With `optimize`, computation that rows share runs once. Batches 1, 2, 4 and so on are then
    verified, and a mismatch raises `VerificationError`. Without it, even the KV cache is disabled.
    """
    ranks.validate_same_plan(plan, options)
    inputs = plan.target
    budget = Budget.create_for_model(plan.structure, options.batch_size)
    batch_counter = itertools.count(1)
    # A KV cache may evict its earliest keys, which would invalidate an edit's key indices.
    optimize &= all(edit.keys is None for edit in inputs.persistent_edits)
    if not optimize:
        settings = settings | {"use_cache": False, "cache_implementation": None}

    def get_max_rows(budget: Budget, run: int) -> int:
        return budget.get_decoding_batch_size(
            inputs.prompt_lengths[run], settings["max_new_tokens"]
        )

    def decode_batch(runs: list[int], budget: Budget) -> DecodedBatch:
        stop_criteria = StopTracker(settings, tokenizer)
        with analysis_mode(plan.structure.wrapper):
            sequences, logits = _generate_sequences(
                Microbatch(plan, runs), stop_criteria.settings, optimize
            )
        if optimize and next(batch_counter).bit_count() == 1:
            _verify_generation(plan, runs, sequences, logits)
        return DecodedBatch(
            runs, stop_criteria.get_new_tokens(sequences, inputs.prompt_lengths[runs[0]]), logits[0]
        )

    return run_in_batches(
        group_compatible_sequences(plan, plan.sequences, budget, False),
        budget,
        get_max_rows,
        decode_batch,
    )


def _generate_sequences(
    microbatch: Microbatch, settings: dict, optimize: bool
) -> tuple[Tensor, list[Tensor]]:
    """Return the prompts with their generated tokens, and the first and last steps' logits."""
    structure = microbatch.structure
    inputs = microbatch.plan.target
    rows = np.arange(len(microbatch))
    wrapper = structure.wrapper
    prompt_length = int(inputs.prompt_lengths[microbatch.sequences[0]])
    if not _can_drop_logits(structure):
        settings = settings | {"logits_to_keep": 0}
    logits: list[Tensor] = []
    end = prompt_length

    def locate_tokens(tokens: TokenIndices, activation: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Index `activation`, which holds the latest token, or all tokens without a KV cache."""
        row, pos = locate_in_dense_batch(tokens, activation)
        return row, pos - end + activation.shape[1]

    def finish_step(module: nn.Module, args: tuple, output: Any) -> None:
        nonlocal end
        if optimize and not logits:
            prefill_hooks.close()
            _preallocate_cache(
                hook_fns, find_cache(output), prompt_length + settings["max_new_tokens"]
            )
        logits[1:] = [get_logits(output)[:, -1].contiguous()]
        end = end + 1

    writes = get_persistent_writes(microbatch, inputs, rows)
    with HookFunctions(len(microbatch)) as hook_fns, Hooks() as prefill_hooks:
        if optimize:
            hook_fns.enter_context(use_fast_kernels(wrapper))
            _deduplicate_unpatched_tokens(prefill_hooks, microbatch, writes)
        hook_fns.add_writes([writes], locate_tokens, runs_once=False)
        hook_fns.enter_context(attach_forward_hook(wrapper.base_model, finish_step))
        return wrapper.generate_tokens(
            microbatch.get_examples(inputs).build_batch(rows), settings
        ), logits


def _verify_generation(
    plan: Plan, runs: list[int], sequences: Tensor, logits: list[Tensor]
) -> None:
    """Raise `VerificationError` if the most atypical row's logits differ from the reference's.

    One forward pass over its prompt and generated tokens checks both the first and the last step.
    """
    first_logits = logits[0].float()
    inputs = plan.target
    row = int((first_logits - first_logits.mean(0)).std(-1).nan_to_num().argmax())
    generated_ids = sequences[row, inputs.prompt_lengths[runs[row]] : -1].tolist()
    examples = inputs.examples.append_tokens(
        [generated_ids * (run == runs[row]) for run in range(len(plan))]
    )
    readout_positions = inputs.prompt_lengths[:, None] - 1 + np.array([0, len(generated_ids)])
    inputs = replace(
        inputs,
        examples=examples,
        lengths=inputs.prompt_lengths + len(generated_ids),
        readout_positions=readout_positions,
    )
    actual = torch.stack([logits[0][row], logits[-1][row]])

    def compare_logits() -> list[Comparison]:
        readout = run_reference(replace(plan, target=inputs), runs[row]).readouts[inputs]
        expected = torch.cat([readout.first_logits, readout.last_logits])
        is_close = is_within_tolerance(actual, expected, plan.structure.tolerance)
        return [Comparison(actual, expected, is_close, "the logits of a generated token differ")]

    verify_comparisons(plan.structure, compare_logits)


def _can_drop_logits(structure: ModelStructure) -> bool:
    """Whether all blocks still run on every position when only the last logits are requested."""
    return structure.full_sequence_end >= structure.get_blocks()[-1].call.end


def _deduplicate_unpatched_tokens(
    hooks: Hooks, microbatch: Microbatch, writes: list[Write]
) -> None:
    """Patch each linear layer to compute tokens that are equal in copies of a prompt only once."""
    ids = np.array(
        [microbatch.plan.target.examples.get_token_ids(run) for run in microbatch.sequences]
    )
    shape = len(ids), ids.shape[1]
    prompt_indices = np.unique(ids, axis=0, return_inverse=True)[1].reshape(-1, 1)
    indices = IndexBuffer()
    for block in microbatch.structure.get_blocks():
        first_patched = np.full(len(microbatch), shape[1])
        for resolved_site, _, tokens in writes:
            if resolved_site.trace_order <= block.call.start and len(set(tokens.row)) < len(
                microbatch
            ):
                np.minimum.at(first_patched, tokens.row, tokens.pos)
        is_patched = np.arange(shape[1]) >= first_patched[:, None]
        keys = np.where(is_patched, -1 - np.arange(shape[0])[:, None], prompt_indices) * shape[
            1
        ] + np.arange(shape[1])
        _, unique_indices, inverse_indices = np.unique(
            keys.ravel(), return_index=True, return_inverse=True
        )
        if len(unique_indices) < 0.9 * keys.size:
            deduplicator = _TokenDeduplicator(
                shape, indices.add_array(unique_indices), indices.add_array(inverse_indices)
            )
            for call in block.call.find_outermost_calls(is_projection):
                forward = functools.partial(deduplicator.project_unique_tokens, call.module.forward)
                hooks.enter_context(patch_attribute(call.module, "forward", forward))


class _TokenDeduplicator(NamedTuple):
    """Maps the tokens of a `[row, pos]` batch to its unique tokens, and back."""

    shape: tuple[int, int]
    unique_indices: DeviceIndex
    inverse_indices: DeviceIndex

    def project_unique_tokens(self, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and args[0].shape[:-1] == self.shape:
            tokens = args[0].flatten(0, 1)
            unique_tokens = tokens[self.unique_indices(tokens.device)]
            # Checking that the duplicates are equal keeps the result exact for any architecture.
            if torch.equal(unique_tokens[self.inverse_indices(tokens.device)], tokens):
                output = forward(unique_tokens[None])
                if isinstance(output, Tensor) and output.shape[:-1] == (1, len(unique_tokens)):
                    return output[0, self.inverse_indices(output.device)].unflatten(0, self.shape)
        return forward(*args, **kwargs)


def _preallocate_cache(hooks: Hooks, cache: Any, length: int) -> None:
    """Make `cache` append in place. By default it copies all of its contents at every step."""
    for layer in compat.get_dynamic_cache_layers(cache):
        hooks.enter_context(patch_attribute(layer, "update", _CacheAppender(layer, length)))


class _CacheAppender:
    def __init__(self, layer: Any, length: int) -> None:
        self.layer = layer
        self.length = length
        self.buffers: list[Tensor] = []

    def __call__(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple:
        layer = self.layer
        cached_length = self.layer.keys.shape[2]
        if not self.buffers:
            for cached in (layer.keys, layer.values):
                self.buffers.append(
                    cached.new_empty(*cached.shape[:2], self.length, cached.shape[3])
                )
                self.buffers[-1][:, :, :cached_length] = cached
        for buffer, appended in zip(self.buffers, (keys, values), strict=True):
            buffer[:, :, cached_length : cached_length + appended.shape[2]] = appended
        layer.keys, layer.values = (
            buffer[:, :, : cached_length + keys.shape[2]] for buffer in self.buffers
        )
        return layer.keys, layer.values
