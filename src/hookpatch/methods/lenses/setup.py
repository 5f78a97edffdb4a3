"""Validates the arguments of a Patchscope, expands them into rows, and caches source states."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from hookpatch.adapters.ends import get_lens_unsupported_reason
from hookpatch.engine import Options, Plan, ResultShard, record_activations
from hookpatch.errors import InputError
from hookpatch.experiment.edit_builder import EditBuilder
from hookpatch.hooks.sites import PerExample, Position, Span, is_single_token, normalize_position
from hookpatch.inputs.columns import PositionColumn, build_columns, format_column_tokens
from hookpatch.inputs.examples import Examples
from hookpatch.mappings import Affine, LayerPair, parse_layers, resolve_residual_sites
from hookpatch.model import Model, wrap
from hookpatch.utils.containers import to_builtin


@dataclass
class PatchRow:
    """One patch. `index` is its (example, layer pair, source position) index in the result."""

    index: tuple[int, int, int]
    layers: LayerPair
    source_pos: list[int]
    target_pos: list[int]

    @property
    def example(self) -> int:
        return self.index[0]


class PatchscopeSetup:
    """The prompts, layers and positions of a Patchscope, and its cache of source states."""

    def __init__(self, model: Any, source: Any, target: Any, target_model: Any, f: Any) -> None:
        self.source = wrap(model)
        self.f = f
        self.target = self.source if target_model is None else wrap(target_model)
        if not self.target.wrapper.can_generate or self.target.wrapper.is_encoder_decoder:
            raise InputError(
                f"The target of a Patchscope is a causal language model; {self.target.name} is not."
            )
        if f is not None and not callable(f):
            raise InputError(f"f={f!r} is not a function.")
        self._state_cache: dict[tuple, Tensor] = {}
        self._pair_prompts(source, target)

    def _pair_prompts(self, source: Any, target: Any) -> None:
        sources = self.source.encoder.encode(source, "source")
        self._set_targets(source if target is None else target, len(sources))
        self.sources = sources.select_examples(np.arange(self.example_count) % len(sources))
        if self.sources.get_token_ids(0) is None:
            raise InputError("The source of a Patchscope is text, token ids or vectors.")
        self._is_one_source = len(sources) == 1
        ids_match = (
            self.sources.get_token_ids(i) == self.targets.get_token_ids(i)
            for i in range(self.example_count)
        )
        self.is_same_prompt = target is None or all(ids_match)
        self.is_comparable = self._can_compare_predictions()

    def _set_targets(self, target: Any, source_count: int) -> None:
        targets = self.target.encoder.encode(target, "target")
        self.example_count = max(source_count, len(targets))
        if {source_count, len(targets)} - {1, self.example_count}:
            raise InputError(f"There are {source_count} sources and {len(targets)} targets.")
        self.targets = targets.select_examples(np.arange(self.example_count) % len(targets))
        if self.targets.get_token_ids(0) is None:
            raise InputError("The target of a Patchscope is text or token ids.")

    def decode_prompts(self) -> dict[str, Any]:
        """Return the texts of the "source" and the "target" prompts, by example."""
        return {
            "source": decode_examples(self.source, self.sources),
            "target": decode_examples(self.target, self.targets),
        }

    def _can_compare_predictions(self) -> bool:
        """Whether the source model has a prediction that is comparable with the target model's."""
        if self.source is not self.target:
            source_vocab, target_vocab = (
                model.tokenizer and model.tokenizer.get_vocab()
                for model in (self.source, self.target)
            )
            vocab_sizes = {
                model.get_structure().logits_shape[-1] for model in (self.source, self.target)
            }
            if source_vocab != target_vocab or len(vocab_sizes) > 1:
                return False
        return get_lens_unsupported_reason(self.source.get_structure()) is None

    @property
    def title(self) -> str:
        return " into ".join(dict.fromkeys([self.source.name, self.target.name]))

    def resolve_layers(self, source_layer: Any, target_layer: Any) -> None:
        if source_layer is None:
            raise InputError("Specify which layer to read the source at, with source_layer=.")
        source_resolved_sites = resolve_residual_sites(self.source)
        self.write_resolved_sites = resolve_residual_sites(self.target)
        source_layers = parse_layers("source_layer", source_layer, source_resolved_sites)
        self.last_layer = max(source_resolved_sites)
        self.axes: dict[str, list] = (
            {"source_layer": source_layers} if _is_layer_sequence(source_layer) else {}
        )
        if target_layer is None:
            fitted_targets = [
                self.f.get_target_layers(read_layer) if isinstance(self.f, Affine) else []
                for read_layer in source_layers
            ]
            # A negative layer counts from the end of each model.
            shift = (max(self.write_resolved_sites) - self.last_layer) * _is_negative(source_layer)
            target_layers = [
                candidates[0] if len(candidates) == 1 else read_layer + shift
                for read_layer, candidates in zip(source_layers, fitted_targets, strict=True)
            ]
            parse_layers("target_layer", target_layers, self.write_resolved_sites)
            self.layer_pairs = list(zip(source_layers, target_layers, strict=True))
        else:
            target_layers = parse_layers("target_layer", target_layer, self.write_resolved_sites)
            self.layer_pairs = [
                (read_layer, write_layer)
                for read_layer in source_layers
                for write_layer in target_layers
            ]
            self.axes |= {"target_layer": target_layers} if _is_layer_sequence(target_layer) else {}
        self.read_resolved_sites = {
            read_layer: source_resolved_sites[read_layer]
            for read_layer in [*source_layers, *[self.last_layer] * self.is_comparable]
        }
        self._validate_mapping(
            source_resolved_sites[source_layers[0]].width,
            self.write_resolved_sites[target_layers[0]].width,
        )

    def _validate_mapping(self, width: int, target_width: int) -> None:
        if self.f is None and width != target_width:
            raise InputError(
                f"{self.source.name} has states of width {width} and {self.target.name} of "
                f"{target_width}. Map them with f=hp.Affine.fit(model, texts, target_model=...)."
            )
        if isinstance(self.f, Affine):
            self.f.validate_models(self.source, self.target)
            for pair in self.layer_pairs:
                self.f.between(*pair)

    def resolve_positions(self, source_pos: Any, target_pos: Any) -> None:
        source = self._parse_position(source_pos)
        target = (
            self._parse_position(target_pos)
            if target_pos is not None
            else source
            if self.is_same_prompt
            else -1
        )
        prompts = self.source.get_prompts(self.sources)
        self._source_positions = [prompt.resolve_position(source) for prompt in prompts]
        self._target_positions = [
            prompt.resolve_position(target) for prompt in self.target.get_prompts(self.targets)
        ]
        self.columns: list[PositionColumn] = []
        if (
            not is_single_token(source)
            and target is not source
            and all(len(positions) == 1 for positions in self._target_positions)
        ):
            self.columns = build_columns(source, prompts)
            self.axes["source_pos"] = [column.label for column in self.columns]
            self._token_labels = [format_column_tokens(column, prompts) for column in self.columns]
            return
        for i, (read_positions, write_positions) in enumerate(
            zip(self._source_positions, self._target_positions, strict=True)
        ):
            if len(read_positions) != len(write_positions):
                raise InputError(
                    f"Example {i} has {len(read_positions)} source position(s) and "
                    f"{len(write_positions)} target positions. Give as many of each, or one "
                    "target position."
                )

    def _parse_position(self, pos: Any) -> Position:
        def select_last_token(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return tuple(map(select_last_token, item))
            return Span(item, token="last") if isinstance(item, str) else item

        pos = slice(None) if pos is None else to_builtin(pos)
        if isinstance(pos, list) and len(pos) == self.example_count > 1:
            return PerExample(select_last_token(pos))
        return normalize_position(select_last_token(pos))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.example_count, len(self.layer_pairs), len(self.columns) or 1

    def get_source_key(self, example: int) -> tuple:
        """Return a cache key that is equal for examples that read the same source states."""
        # Prompts with images or masks are known to be equal only if one source was broadcast.
        is_known = self.sources.has_only_token_ids or self._is_one_source
        prompt = tuple(self.sources.get_token_ids(example) or ()) if is_known else (example,)
        return prompt, tuple(self._source_positions[example])

    def iter_rows(self, example: int) -> Iterator[PatchRow]:
        positions_by_column = [column.positions[example].tolist() for column in self.columns] or [
            self._source_positions[example]
        ]
        for pair_index, pair in enumerate(self.layer_pairs):
            for column_index, read_positions in enumerate(positions_by_column):
                if read_positions[0] >= 0:
                    yield PatchRow(
                        (example, pair_index, column_index),
                        pair,
                        read_positions,
                        self._target_positions[example],
                    )

    def iter_batches(self, get_rows_per_pass: Callable[[int], int]) -> Iterator[list[int]]:
        """Yield batches of examples that fill about one pass, keeping equal sources adjacent."""
        lengths = [self.targets.get_token_count(i) or 1 for i in range(self.example_count)]
        order = self._get_example_order()
        batch_size = max(1, get_rows_per_pass(max(lengths)) // (self.shape[1] * self.shape[2]))
        return (
            order[start : start + batch_size] for start in range(0, self.example_count, batch_size)
        )

    def _get_example_order(self) -> list[int]:
        return sorted(
            range(self.example_count),
            key=lambda i: (self.sources.get_token_count(i), self.get_source_key(i)),
        )

    def cache_source_states(self, examples: Sequence[int], options: Options) -> None:
        """Cache the source states of `examples`, computing missing ones and evicting all others."""
        example_by_key = {self.get_source_key(example): example for example in examples}
        self._state_cache = {
            key: states for key, states in self._state_cache.items() if key in example_by_key
        }
        missing = [
            example for key, example in example_by_key.items() if key not in self._state_cache
        ]

        def store_states(shards: Iterator[ResultShard]) -> None:
            for shard in shards:
                for i, example in enumerate(shard.sequences):
                    read_positions = self._source_positions[example]
                    device = self.source.wrapper.device
                    states = [
                        shard.by_sequence[resolved_site][i, read_positions].to(device)
                        for resolved_site in self.read_resolved_sites.values()
                    ]
                    self._state_cache[self.get_source_key(example)] = torch.stack(states)

        if missing:
            record_activations(
                replace(self._source_plan, selected_sequences=missing),
                options.derive_preliminary_options(),
                store_states,
            )

    @cached_property
    def _source_plan(self) -> Plan:
        return EditBuilder(self.source, self.sources).build_recording_plan(
            [*self.read_resolved_sites.values()]
        )

    def get_source_states(self, row: PatchRow, layer: int) -> Tensor:
        """Return the `[pos, d]` source states of `row` at `layer`. They must already be cached."""
        by_layer = self._state_cache[self.get_source_key(row.example)]
        read_positions = self._source_positions[row.example]
        return by_layer[
            list(self.read_resolved_sites).index(layer),
            [read_positions.index(p) for p in row.source_pos],
        ]

    def label_values(self, values: np.ndarray, *trailing_axes: str) -> xr.DataArray:
        """Label `values`, of shape `self.shape` plus `trailing_axes`, with the requested axes."""
        coords = {"example": list(range(self.example_count)), **self.axes}
        sizes = [*map(len, coords.values()), *values.shape[3:]]
        array = xr.DataArray(values.reshape(sizes), coords, [*coords, *trailing_axes])
        if "target_layer" not in self.axes and any(a != b for a, b in self.layer_pairs):
            target_layers = [b for _, b in self.layer_pairs]
            layer_coord = (
                ("source_layer", target_layers) if "source_layer" in self.axes else target_layers[0]
            )
            array = array.assign_coords(target_layer=layer_coord)
        return (
            array.assign_coords(token=("source_pos", self._token_labels)) if self.columns else array
        )


def _is_negative(layers: Any) -> bool:
    return not isinstance(layers, slice) and bool((np.asarray(layers) < 0).all())


def _is_layer_sequence(layers: Any) -> bool:
    return isinstance(layers, slice) or np.ndim(layers) > 0


def decode_examples(model: Model, examples: Examples) -> xr.DataArray:
    texts = [model.encoder.decode(examples.get_token_ids(i) or []) for i in range(len(examples))]
    return xr.DataArray(np.array(texts, dtype=object), {"example": range(len(texts))})
