"""Patchscopes (Ghandeharioun et al. 2024), which decode a hidden state by generating from it."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hookpatch.adapters.arithmetic import analysis_mode
from hookpatch.adapters.decoding import StopTracker, build_decoding_settings, find_irregular_setting
from hookpatch.adapters.ends import unembed_states
from hookpatch.engine import Budget, Options, Plan, can_fall_back, decode_prompts, describe_failure
from hookpatch.errors import HookpatchError, InputError, validate_minimum
from hookpatch.experiment.edit_builder import EditBuilder, build_value_index_table
from hookpatch.generation import seed_rng, validate_context_length
from hookpatch.hooks.edits import Edit, TableLookup
from hookpatch.hooks.sites import Position
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.examples import group_indices
from hookpatch.inputs.positions import pad_indices
from hookpatch.mappings import apply_mapping
from hookpatch.methods.lenses.setup import PatchRow, PatchscopeSetup
from hookpatch.methods.lenses.vectors import VectorSetup, is_vector_source
from hookpatch.model import ModelLike
from hookpatch.results.scope import ScopeResult
from hookpatch.utils.memory import validate_result_size
from hookpatch.utils.provenance import report_fallback

_TOP_TOKEN_COUNT = 10
_BYTES_PER_TOKEN = 40
_UNSUPPORTED_GENERATE_KWARGS = (
    *("num_beams", "num_return_sequences", "return_dict_in_generate"),
    *("max_length", "generation_config"),
)
_log = logging.getLogger("hookpatch")


@restore_state_on_error
def patchscope(
    model: ModelLike,
    source: Inputs,
    target: Inputs | None = None,
    *,
    source_layer: int | slice | Sequence[int] | None = None,
    target_layer: int | slice | Sequence[int] | None = None,
    source_pos: Position | None = -1,
    target_pos: Position | None = None,
    f: Callable[[Tensor], Tensor] | None = None,
    target_model: ModelLike | None = None,
    max_new_tokens: int = 1,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool | None = None,
    **generate_kwargs: Any,
) -> ScopeResult:
    """Read `resid_post` in a source prompt, write `f` of it into a target prompt, and generate.

    Args:
        source, target: Prompts. Lists are zipped, and a single prompt is broadcast. `target`
            defaults to `source`. `source` can also be a tensor of vectors, `[d]` or `[n, d]`.
        source_layer, target_layer: With several source layers only, each is patched into the
            matching target layer. With several of both, every combination is patched. Vectors need
            only `target_layer`.
        source_pos, target_pos: A string selects its last token, and a list with one entry per
            prompt gives per-prompt positions. Several source positions (None for all) are patched
            together into the same number of target positions, or one at a time into a single one.
            `target_pos` defaults to `source_pos` for the same prompt, and else to the last token.
        f: A function of `[n, d]` hidden states, or an `Affine`.
        target_model: The model that generates. By default `model`.
        seed: The seed for `do_sample=True`. Samples are reproducible for a given `batch_size`.
        batch_size, progress: As in `patch_sweep`.
        generate_kwargs: Passed to transformers' `generate`.

    Returns:
        A `ScopeResult`.

    Example:
        >>> prompts = "Co-founder of company Apple", "Co-founder of x"
        >>> scope = hp.patchscope("gpt2", *prompts, source_layer=range(4), max_new_tokens=8)
        >>> bool(scope.contains("Steve Jobs").any())
        True
    """
    validate_minimum("seed", seed, 0, maximum=None)
    validate_minimum("max_new_tokens", max_new_tokens, 1)
    unsupported_names = [name for name in _UNSUPPORTED_GENERATE_KWARGS if name in generate_kwargs]
    if name := next(iter(unsupported_names), find_irregular_setting(generate_kwargs)):
        raise InputError(f"patchscope decodes one continuation of each patch; leave {name} out.")
    setup = (VectorSetup if is_vector_source(source) else PatchscopeSetup)(
        model, source, target, target_model, f
    )
    setup.resolve_layers(source_layer, target_layer)
    setup.resolve_positions(source_pos, target_pos)
    wrapper = setup.target.wrapper
    options = Options(batch_size, progress)
    validate_context_length(wrapper, setup.targets, max_new_tokens)
    byte_count = math.prod(setup.shape) * (max_new_tokens + 2 * _TOP_TOKEN_COUNT) * _BYTES_PER_TOKEN
    validate_result_size(byte_count, "Use fewer prompts, layers or new tokens.")
    settings = build_decoding_settings(
        wrapper, generate_kwargs | {"max_new_tokens": max_new_tokens}
    )

    def run_patchscope(use_optimizations: bool) -> ScopeResult:
        with analysis_mode(setup.source.wrapper), seed_rng(seed, wrapper.device):
            return _PatchscopeRunner(setup, settings, options, use_optimizations).run_batches()

    try:
        return run_patchscope(use_optimizations=True)
    except Exception as error:  # An error caused by the user's input recurs in the fallback.
        if isinstance(error, HookpatchError) or not can_fall_back(
            setup.target.get_structure(), error
        ):
            raise
        _log.debug("Falling back from cached decoding.", exc_info=True)
        failure = describe_failure("Cached decoding", error)
    result = run_patchscope(use_optimizations=False)
    report_fallback(failure)
    return result


class _PatchscopeRunner:
    """Runs a Patchscope in batches, so that activation memory does not grow with the dataset."""

    def __init__(
        self,
        setup: PatchscopeSetup,
        settings: dict[str, Any],
        options: Options,
        use_optimizations: bool,
    ) -> None:
        self.setup = setup
        self.settings = settings
        self.options = options
        self.use_optimizations = use_optimizations
        self.structure = setup.target.get_structure(setup.targets)
        self.budget = Budget.create_for_model(self.structure, options.batch_size)
        shape = setup.shape
        self.generated_ids = np.full((*shape, settings["max_new_tokens"]), -1)
        self.top_ids = np.full((*shape, min(_TOP_TOKEN_COUNT, self.structure.logits_shape[-1])), -1)
        self.top_probs = np.full(self.top_ids.shape, np.nan)
        self.precision = np.full(shape, np.nan)
        self.surprisal = np.full(shape, np.nan)

    def run_batches(self) -> ScopeResult:
        setup = self.setup
        with self.options.create_progress_bar(
            "decoding", int(np.prod(setup.shape)), "patch"
        ) as bar:
            for examples in setup.iter_batches(self._get_rows_per_pass):
                setup.cache_source_states(examples, self.options)
                rows = [row for example in examples for row in setup.iter_rows(example)]
                self._decode_rows(rows)
                bar.update(len(rows))
        return self._build_result()

    def _get_rows_per_pass(self, length: int) -> int:
        return self.budget.get_decoding_batch_size(length, self.settings["max_new_tokens"])

    def _decode_rows(self, rows: list[PatchRow]) -> None:
        setup = self.setup
        runs = [(row.example, ()) for row in rows]
        max_new_tokens = self.settings["max_new_tokens"]
        plan_inputs = EditBuilder(
            setup.target, setup.targets, runs=runs, generated=max_new_tokens - 1
        ).build_plan_inputs()
        plan = Plan(
            self.structure,
            replace(
                plan_inputs,
                persistent_edits=(*plan_inputs.persistent_edits, *self._build_edits(rows)),
            ),
        )
        for decoded in decode_prompts(
            plan, self.options, self.settings, setup.target.tokenizer, self.use_optimizations
        ):
            self._store_outputs(
                [rows[run] for run in decoded.runs], decoded.new_tokens, decoded.first_logits
            )

    def _build_edits(self, rows: list[PatchRow]) -> Iterator[Edit]:
        """Yield one edit per target layer, which writes only to the rows that target that layer."""
        target_positions = pad_indices([row.target_pos for row in rows])
        slots = build_value_index_table(target_positions, np.arange(target_positions.shape[1]))
        states_by_row = self._map_states(rows)
        for row_indices in group_indices(row.layers[1] for row in rows):
            resolved_site = self.setup.write_resolved_sites[rows[row_indices[0]].layers[1]]
            table = pad_sequence([states_by_row[i] for i in row_indices], batch_first=True)
            is_in_layer = np.isin(np.arange(len(rows)), row_indices)
            value = TableLookup(table, np.cumsum(is_in_layer) - 1, slots)
            yield Edit(
                resolved_site, value, positions=np.where(is_in_layer[:, None], target_positions, -1)
            )

    def _map_states(self, rows: list[PatchRow]) -> dict[int, Tensor]:
        """Return `f` of each row's source states, calling `f` once for each pair of layers."""
        setup = self.setup
        states_by_row: dict[int, Tensor] = {}
        for row_indices in group_indices(row.layers for row in rows):
            layer_pair = rows[row_indices[0]].layers
            states = [setup.get_source_states(rows[i], layer_pair[0]) for i in row_indices]
            mapped_states = apply_mapping(
                setup.f,
                torch.cat(states),
                layer_pair,
                setup.write_resolved_sites[layer_pair[1]].width,
            )
            states_by_row.update(
                zip(row_indices, mapped_states.split(list(map(len, states))), strict=True)
            )
        return states_by_row

    def _store_outputs(
        self, rows: list[PatchRow], new_tokens: list[list[int]], logits: Tensor
    ) -> None:
        index = tuple(np.transpose([row.index for row in rows]))
        top = logits.float().softmax(-1).topk(self.top_ids.shape[-1])
        if not top.values.isfinite().all():
            raise InputError("The patched model gave NaN or infinity. Check f, and the precision.")
        self.top_ids[index] = top.indices.cpu()
        self.top_probs[index] = top.values.cpu()
        for row, token_ids in zip(rows, new_tokens, strict=True):
            self.generated_ids[row.index][: len(token_ids)] = token_ids
        if self.setup.is_comparable:
            self._compare_with_source(rows, index, top.indices[:, 0])

    def _compare_with_source(
        self, rows: list[PatchRow], index: tuple, predicted_ids: Tensor
    ) -> None:
        """Store precision@1 and surprisal, relative to the source's prediction at its position."""
        setup = self.setup
        rows_by_source = list(
            group_indices((setup.get_source_key(row.example), row.source_pos[-1]) for row in rows)
        )
        final_states = torch.stack(
            [
                self.setup.get_source_states(rows[row_indices[0]], setup.last_layer)[-1]
                for row_indices in rows_by_source
            ]
        )
        logprobs = (
            unembed_states(setup.source.get_structure(), final_states).float().log_softmax(-1)
        )
        source_indices = np.empty(len(rows), int)
        for i, row_indices in enumerate(rows_by_source):
            source_indices[row_indices] = i
        predicted_ids = predicted_ids.to(logprobs.device)
        self.precision[index] = (logprobs.argmax(-1)[source_indices] == predicted_ids).cpu()
        self.surprisal[index] = -logprobs[source_indices, predicted_ids].cpu()

    def _build_result(self) -> ScopeResult:
        setup = self.setup
        stop_ids = StopTracker(self.settings, None).stop_token_ids
        encoder = setup.target.encoder
        text = np.empty(setup.shape, dtype=object)
        for index in np.ndindex(setup.shape):
            text[index] = encoder.decode_continuation(
                [i for i in self.generated_ids[index].tolist() if i >= 0 and i not in stop_ids]
            )
        return ScopeResult(
            model=setup.title,
            text=setup.label_values(text),
            token_ids=setup.label_values(self.generated_ids, "step"),
            tokens=setup.label_values(encoder.get_label_array(self.generated_ids), "step"),
            top_tokens=setup.label_values(encoder.get_label_array(self.top_ids), "rank"),
            top_probs=setup.label_values(self.top_probs, "rank"),
            precision_at_1=setup.label_values(self.precision),
            surprisal=setup.label_values(self.surprisal),
            **setup.decode_prompts(),
        )
