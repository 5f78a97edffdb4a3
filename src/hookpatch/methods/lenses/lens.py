"""The logit lens, which decodes the residual stream after each layer into token predictions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from hookpatch.adapters.arithmetic import analysis_mode
from hookpatch.adapters.ends import (
    LENS_UNSUPPORTED_REASON,
    get_lens_unsupported_reason,
    unembed_states,
)
from hookpatch.adapters.kernels import use_fast_kernels
from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.engine import Executor, Options, Plan, ResultShard, record_activations, run_reference
from hookpatch.errors import InputError, SiteError
from hookpatch.experiment.edit_builder import EditBuilder
from hookpatch.hooks.sites import LayerSelection
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.answers import (
    AnswerTokenizer,
    broadcast_answers,
    move_trailing_space,
    tokenize_continuation,
)
from hookpatch.inputs.encoder import Inputs, normalize_inputs
from hookpatch.inputs.examples import Examples
from hookpatch.inputs.positions import pad_indices
from hookpatch.mappings import Affine, apply_mapping, parse_layers, resolve_residual_sites
from hookpatch.model import Model, ModelLike, wrap
from hookpatch.results.lens import LensResult
from hookpatch.utils.containers import to_builtin
from hookpatch.utils.memory import validate_result_size

_BYTES_PER_STATE = 48


@restore_state_on_error
def logit_lens(
    model: ModelLike,
    inputs: Inputs,
    *,
    f: Callable[[Tensor], Tensor] | None = None,
    layers: LayerSelection = None,
    tokens: Sequence[str | int] | str | int = (),
    batch_size: int | None = None,
    progress: bool | None = None,
) -> LensResult:
    """Apply the model's final norm and unembedding to `resid_post` at every layer and position.

    Args:
        f: A function that is applied to each hidden state first. An `Affine.fit` of this model
            gives a lens similar to the tuned lens.
        layers: Limits the lens to these layers.
        tokens: The tokens whose ranks and probabilities are stored. Text without a leading space
            gets one if the model finds that more likely. Querying the result for any other token
            reruns the lens.
        batch_size, progress: As in `patch_sweep`.

    Returns:
        A `LensResult`.

    Example:
        >>> lens = hp.logit_lens("gpt2", "The Eiffel Tower is in the city of", tokens="Paris")
        >>> int(lens.rank("Paris").sel(example=0, layer=11)[-1])
        1
    """
    model = wrap(model)
    options = Options(batch_size, progress)
    tracked_tokens = [tokens] if isinstance(tokens, str | int) else list(to_builtin(tokens))
    prompts = normalize_inputs(inputs)
    first_tokens = [tracked_tokens[:1]] * len(prompts) if tracked_tokens else None
    [prompts], stripped_examples = move_trailing_space(model.encoder, [prompts], first_tokens)
    examples = model.encoder.encode(prompts)
    if reason := get_lens_unsupported_reason(model.get_structure(examples)):
        raise SiteError(f"The lens is refused on {model.name}: {reason}.")
    if examples.get_token_ids(0) is None:
        raise InputError("The lens takes prompts of text or token ids.")
    resolved_sites = resolve_residual_sites(model)
    if isinstance(f, Affine):
        f.validate_models(model, model)
    if layers is None:
        layers = sorted({a for a, _ in f.maps}) if isinstance(f, Affine) else list(resolved_sites)
    lens = _LogitLens(
        model,
        examples,
        stripped_examples,
        parse_layers("layers", layers, resolved_sites),
        f,
        options,
    )
    return LensResult(model.name, lens.compute_arrays(tracked_tokens), more=lens.compute_arrays)


@dataclass
class _LogitLens:
    model: Model
    examples: Examples
    stripped_examples: set[int]
    """The indices of the examples whose prompt had a trailing space removed."""
    layers: list[int]
    f: Any
    options: Options

    def __post_init__(self) -> None:
        self.structure, self.resolved_sites = (
            self.model.get_structure(self.examples),
            resolve_residual_sites(self.model),
        )
        ids = [self.examples.get_token_ids(i) or [] for i in range(len(self.examples))]
        self.prompt_ids = pad_indices(ids)
        self.edit_builder = EditBuilder(self.model, self.examples)

    @restore_state_on_error
    def compute_arrays(self, tracked_tokens: list[str | int]) -> dict[str, xr.DataArray]:
        byte_count = (
            self.prompt_ids.size * len(self.layers) * (_BYTES_PER_STATE + 8 * len(tracked_tokens))
        )
        validate_result_size(byte_count, "Limit it with layers=, or use fewer prompts.")
        ids = self._resolve_token_ids(tracked_tokens)
        self._validate_unembedding()
        return self._label_statistics(
            tracked_tokens, ids, self._collect_statistics(ids, self.layers, self.f)
        )

    def _resolve_token_ids(self, tracked_tokens: list[str | int]) -> np.ndarray:
        """Return the `[example, token]` ids of `tracked_tokens`, tokenized like metric answers."""
        encoder = self.model.encoder
        example_count = len(self.examples)
        vocab_size = self.structure.logits_shape[-1]
        answer_tokenizer = AnswerTokenizer(
            encoder,
            self.examples,
            vocab_size,
            None,
            self.stripped_examples,
            self._score_leading_space,
        )
        ids = np.zeros((example_count, len(tracked_tokens)), dtype=int)
        for token_index, token in enumerate(tracked_tokens):
            [tokenized] = answer_tokenizer.tokenize_answers(broadcast_answers(token, example_count))
            for i, [tokens] in enumerate(tokenized):
                token_ids = (
                    tokens if len(tokens) == 1 else tokenize_continuation(encoder, str(token))
                )
                if len(token_ids) != 1:
                    raise InputError(
                        f"{token!r} is not one token but {encoder.get_token_labels(tokens)}."
                    )
                ids[i, token_index] = token_ids[0]
        return ids

    def _score_leading_space(
        self, ids_with_space: list[list[int]], ids_without_space: list[list[int]]
    ) -> float:
        """Return the total probability of the ids with a leading space, minus that of the others.

        The model's output probabilities are summed over all positions, as the lens reads them all.
        """
        padded_ids = pad_indices(ids_with_space), pad_indices(ids_without_space)
        ids = np.hstack(padded_ids)
        last_layer = [max(self.resolved_sites)]
        probs = np.nansum(
            self._collect_statistics(ids.clip(0), last_layer, None)["prob"], (1, 2)
        ) * (ids >= 0)
        return float(
            probs[:, : padded_ids[0].shape[1]].sum() - probs[:, padded_ids[0].shape[1] :].sum()
        )

    def _unembed(self, states: Tensor) -> Tensor:
        with analysis_mode(self.model.wrapper), use_fast_kernels(self.model.wrapper):
            return unembed_states(self.structure, states).float()

    def _validate_unembedding(self) -> None:
        """Raise `SiteError` unless the lens reproduces the final logits of the shortest example."""
        lengths = self.edit_builder.lengths
        last_site = self.resolved_sites[max(self.resolved_sites)]
        plan_inputs = self.edit_builder.build_plan_inputs(lengths[:, None] - 1, [last_site])
        reference_run = run_reference(Plan(self.structure, plan_inputs), int(lengths.argmin()))
        lens_logits = self._unembed(reference_run.target_activations[last_site][:, -1])
        if not is_within_tolerance(
            lens_logits, reference_run.readouts[plan_inputs].last_logits, self.structure.tolerance
        ):
            raise SiteError(f"The lens is refused on {self.model.name}: {LENS_UNSUPPORTED_REASON}.")

    def _collect_statistics(
        self, ids: np.ndarray, layers: list[int], f: Any
    ) -> dict[str, np.ndarray]:
        """Return the lens statistics by (example, layer, pos), padded with -1 or NaN."""

        def compute_microbatch_statistics(executor: Executor) -> dict[str, Tensor]:
            row, pos = np.nonzero(self.prompt_ids[executor.microbatch.sequences] >= 0)
            states = self._map_to_last_layer(
                f,
                {n: executor.target_activations[self.resolved_sites[n]][row, pos] for n in layers},
            )
            row_ids = torch.from_numpy(
                np.tile(ids[executor.microbatch.sequences[row]], (len(layers), 1))
            )
            chunks = [
                _compute_token_statistics(self._unembed(states[row_slice]), row_ids[row_slice])
                for row_slice in executor.budget.get_logit_slices(len(states))
            ]
            return {name: torch.cat([chunk[name] for chunk in chunks]).cpu() for name in chunks[0]}

        def merge_shards(shards: Iterator[ResultShard]) -> dict[str, np.ndarray]:
            shape = len(self.examples), len(layers), self.prompt_ids.shape[1]
            arrays = {"top_id": np.full(shape, -1), "top_prob": np.full(shape, np.nan, np.float32)}
            arrays |= {
                name: np.full((*shape, ids.shape[1]), np.nan, np.float32)
                for name in ("rank", "prob")
            }
            for shard in shards:
                row, pos = np.nonzero(self.prompt_ids[shard.sequences] >= 0)
                index = shard.sequences[row], np.arange(len(layers))[:, None], pos
                for name, values in shard.by_sequence.items():
                    arrays[name][index] = values.unflatten(0, (len(layers), -1)).numpy()
            return arrays

        plan = self.edit_builder.build_recording_plan(
            [self.resolved_sites[layer] for layer in layers]
        )
        return record_activations(plan, self.options, merge_shards, compute_microbatch_statistics)

    def _map_to_last_layer(self, f: Any, by_layer: dict[int, Tensor]) -> Tensor:
        """Map each layer's states to the last layer with `f`, and concatenate them by layer."""
        last_layer = max(self.resolved_sites)
        template = by_layer[max(by_layer)]
        mapped_states = (
            apply_mapping(f, states, (layer, last_layer), template.shape[-1])
            for layer, states in by_layer.items()
        )
        return torch.cat([states.to(template) for states in mapped_states])

    def _label_statistics(
        self, tracked_tokens: list[str | int], ids: np.ndarray, statistics: dict[str, np.ndarray]
    ) -> dict[str, xr.DataArray]:
        top_id, top_prob, rank, prob = statistics.values()
        coords = {
            "example": range(len(top_id)),
            "layer": self.layers,
            "pos": range(top_id.shape[2]),
        }
        token_coords = {"asked": list(map(repr, tracked_tokens))}
        get_labels = self.model.encoder.get_label_array
        example_coords = {"example": coords["example"]}
        return {
            "tokens": xr.DataArray(
                get_labels(self.prompt_ids), example_coords | {"pos": coords["pos"]}
            ),
            "top_id": xr.DataArray(top_id, coords),
            "top_token": xr.DataArray(get_labels(top_id), coords),
            "top_prob": xr.DataArray(top_prob, coords),
            "rank": xr.DataArray(rank, coords | token_coords),
            "prob": xr.DataArray(prob, coords | token_coords),
            "spelling": xr.DataArray(get_labels(ids), example_coords | token_coords),
        }


def _compute_token_statistics(logits: Tensor, ids: Tensor) -> dict[str, Tensor]:
    """Return each row's top id and its probability, and the rank and probability of `ids`."""
    top = logits.max(-1)
    log_normalizer = logits.logsumexp(-1)
    tracked_logits = logits.gather(1, ids.to(logits.device))
    ranks = torch.zeros_like(tracked_logits)
    for k, token_logits in enumerate(tracked_logits.unbind(1)):
        ranks[:, k] = (logits > token_logits[:, None]).sum(-1)
    return {
        "top_id": top.indices.where(log_normalizer.isfinite(), -1),
        "top_prob": (top.values - log_normalizer).exp(),
        "rank": ranks.where(tracked_logits.isfinite(), torch.nan),
        "prob": (tracked_logits - log_normalizer[:, None]).exp(),
    }
