"""Mappings between the hidden states of two layers or models, for `patchscope` and `logit_lens`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hookpatch.engine import Options, ResultShard, record_activations
from hookpatch.errors import InputError, validate_count
from hookpatch.experiment.edit_builder import EditBuilder
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.row_mixing import validate_row_independence
from hookpatch.hooks.sites import Site
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.model import Model, ModelLike, wrap
from hookpatch.utils import files

type LayerPair = tuple[int, int]
"""A source layer and a target layer."""
_Stream = tuple[EditBuilder, dict[int, ResolvedSite]]


def identity(state: Tensor) -> Tensor:
    return state


class Affine:
    """Affine maps, `state @ weight + bias`, one for each pair of layers. Create with `Affine.fit`.

    Fit it on many times more tokens than the model's hidden size. A Patchscope with no
    `target_layer` uses the layer pairs that were fitted.

    Example:
        >>> texts = [f"On day {n} it rained, and {n * n} people stayed at home." for n in range(99)]
        >>> list(hp.Affine.fit("gpt2", texts, source_layer=[3, 6]).maps)
        [(3, 11), (6, 11)]
    """

    def __init__(
        self, maps: Mapping[LayerPair, tuple[Tensor, Tensor]], models: Sequence[str] = ()
    ) -> None:
        self.maps = dict(maps)
        self.models = tuple(models)

    def validate_models(self, source: Model, target: Model) -> None:
        """Raise `InputError` if a cross-model map is used within one model or in reverse.

        Any other mismatch is accepted, because a model's name may change.
        """
        if len(set(self.models)) == 2 and (
            source is target or self.models == (target.name, source.name)
        ):
            raise InputError(f"This mapping is from {self.models[0]} into {self.models[1]}.")

    @classmethod
    @restore_state_on_error
    def fit(
        cls,
        model: ModelLike,
        inputs: Inputs,
        *,
        source_layer: int | Sequence[int] | None = None,
        target_layer: int | Sequence[int] | None = None,
        target_model: ModelLike | None = None,
        ridge: float = 1e-3,
        batch_size: int | None = None,
    ) -> Affine:
        """Return maps fitted by least squares from `resid_post` to `resid_post`, over `inputs`.

        By default each layer maps to the last layer, as in a tuned lens. With a `target_model`,
        it maps to the target layer at the same relative depth. With `target_layer`, every source
        layer maps to every target layer. `ridge` is the penalty as a fraction of each feature's
        variance. First tokens are excluded, because their states are far larger than the others
        and would dominate the fit.
        """
        if not 0 <= ridge < np.inf:
            raise InputError(f"ridge={ridge!r} must be a number, 0 or more.")
        source = wrap(model)
        target = source if target_model is None else wrap(target_model)
        examples = source.encoder.encode(inputs)
        target_examples = target.encoder.encode(inputs)
        if any(
            examples.get_token_ids(i) != target_examples.get_token_ids(i)
            for i in range(len(examples))
        ):
            raise InputError(
                "The two models tokenize the inputs differently, so no tokens pair up."
            )
        resolved_sites = resolve_residual_sites(source)
        target_resolved_sites = resolve_residual_sites(target)
        pairs = _select_layer_pairs(
            resolved_sites, target_resolved_sites, source_layer, target_layer, source is target
        )
        token_count = sum((examples.get_token_count(i) or 1) - 1 for i in range(len(examples)))
        if token_count <= (width := resolved_sites[pairs[0][0]].width):
            raise InputError(
                f"Fitting {width} features takes more than {width} tokens; there are {token_count}."
            )
        streams = (
            (EditBuilder(source, examples), resolved_sites),
            (EditBuilder(target, target_examples), target_resolved_sites),
        )
        statistics = _collect_statistics(pairs, *streams, Options(batch_size))
        return cls(
            {pair: statistics.solve_ridge(pair, ridge) for pair in pairs},
            (source.name, target.name),
        )

    def get_target_layers(self, source_layer: int) -> list[int]:
        return [target for source, target in self.maps if source == source_layer]

    def between(self, source_layer: int, target_layer: int) -> Callable[[Tensor], Tensor]:
        """Return the map from `source_layer` to `target_layer`, as a function."""
        if (source_layer, target_layer) not in self.maps:
            raise InputError(
                f"This mapping was not fitted from layer {source_layer} to layer {target_layer}, "
                f"only for {list(self.maps)[:30]}. Give Affine.fit those layers."
            )
        weight, bias = self.maps[source_layer, target_layer]

        def apply_affine_map(state: Tensor) -> Tensor:
            if state.shape[-1] != len(weight):
                raise InputError(f"This mapping takes width {len(weight)}, not {state.shape[-1]}.")
            return state.float() @ weight.to(state.device) + bias.to(state.device)

        return apply_affine_map

    def __call__(self, state: Tensor) -> Tensor:
        if len(self.maps) > 1:
            raise InputError("This mapping has several pairs of layers; use .between(a, b).")
        return self.between(*next(iter(self.maps)))(state)

    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, which `hp.load` reads."""
        tensors = {
            f"{a}.{b}": torch.cat([weight, bias[None]])
            for (a, b), (weight, bias) in self.maps.items()
        }
        metadata = files.build_metadata("affine", {"pairs": list(self.maps), "models": self.models})
        with files.write_file_atomically(path) as [partial]:
            partial.write_bytes(safetensors.torch.save(tensors, metadata))

    @classmethod
    def load(cls, path: files.PathLike) -> Affine:
        with files.wrap_read_errors(path):
            header = files.read_metadata(path, "affine")
            tensors = safetensors.torch.load_file(path)
            augmented_weights = {(a, b): tensors[f"{a}.{b}"] for a, b in header["pairs"]}
            maps = {pair: (matrix[:-1], matrix[-1]) for pair, matrix in augmented_weights.items()}
            return cls(maps, header["models"])


def resolve_residual_sites(model: Model) -> dict[int, ResolvedSite]:
    """Return the resolved `resid_post` site of each layer, keyed by layer index."""
    return {
        resolved_site.site.layer or 0: resolved_site
        for resolved_site in model.get_structure().resolve_site(Site("resid_post"))
    }


def parse_layers(name: str, value: Any, resolved_sites: Mapping[int, ResolvedSite]) -> list[int]:
    """Validate the argument `name`, and return it as a list of distinct nonnegative layers."""
    validate_count(name, value)
    last_layer = max(resolved_sites)
    requested = (
        range(last_layer + 1)[value] if isinstance(value, slice) else np.atleast_1d(value).tolist()
    )
    layers = [
        layer + last_layer + 1 if isinstance(layer, int) and layer < 0 else layer
        for layer in requested
    ]
    if not layers or not all(
        isinstance(layer, int) and layer in resolved_sites for layer in layers
    ):
        raise InputError(f"{name}={value!r} must name layers from 0 to {last_layer}.")
    return list(dict.fromkeys(layers))


def apply_mapping(f: Any, state: Tensor, pair: LayerPair, width: int) -> Tensor:
    """Apply the mapping `f` to `state`, `[n, d]`, and validate that the result is `[n, width]`."""
    if isinstance(f, Affine):
        result = f.between(*pair)(state)
    else:
        upcast_state = state.to(torch.promote_types(state.dtype, torch.float32), copy=True)
        if f is not None:
            validate_row_independence(f, f, upcast_state[:1], "The mapping f")
        result = (f or identity)(upcast_state)
    if not isinstance(result, Tensor) or result.shape != (len(state), width):
        actual = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(
            f"f turned states of shape {tuple(state.shape)} into {actual}, "
            f"not {(len(state), width)}."
        )
    return result


def _select_layer_pairs(
    resolved_sites: dict[int, ResolvedSite],
    target_resolved_sites: dict[int, ResolvedSite],
    source_layer: Any,
    target_layer: Any,
    is_same_model: bool,
) -> list[LayerPair]:
    sources = (
        list(resolved_sites)
        if source_layer is None
        else parse_layers("source_layer", source_layer, resolved_sites)
    )
    if target_layer is not None or is_same_model:
        targets = parse_layers(
            "target_layer", -1 if target_layer is None else target_layer, target_resolved_sites
        )
        return [(a, b) for a in sources for b in targets]
    depth_ratio = (max(target_resolved_sites) + 1) / (max(resolved_sites) + 1)
    return [(a, max(0, round((a + 1) * depth_ratio) - 1)) for a in sources]


def _collect_statistics(
    pairs: list[LayerPair], source: _Stream, target: _Stream, options: Options
) -> _LeastSquaresStatistics:
    """Run both models on their inputs, and accumulate the least-squares statistics."""
    (edit_builder, resolved_sites) = source
    (target_edit_builder, target_resolved_sites) = target
    recorded_sites = (
        {a: resolved_sites[a] for a, _ in pairs},
        {b: target_resolved_sites[b] for _, b in pairs},
    )
    is_same_model = edit_builder.model is target_edit_builder.model
    recording = edit_builder.build_recording_plan(
        [*recorded_sites[0].values(), *(recorded_sites[1].values() if is_same_model else ())]
    )
    target_recording = target_edit_builder.build_recording_plan(list(recorded_sites[1].values()))

    def gather_token_states(
        shards: Iterable[ResultShard], resolved_sites: dict[int, ResolvedSite]
    ) -> dict[int, Tensor]:
        """Return each layer's states, `[token, d]`, in example order and without first tokens."""
        rows = {run: (shard, i) for shard in shards for i, run in enumerate(shard.sequences)}
        row_slices = [(*rows[run], edit_builder.lengths[run]) for run in sorted(rows)]
        return {
            layer: torch.cat(
                [shard.by_sequence[resolved_site][i, 1:length] for shard, i, length in row_slices]
            )
            for layer, resolved_site in resolved_sites.items()
        }

    def accumulate_shards(shards: Iterator[ResultShard]) -> _LeastSquaresStatistics:
        statistics = _LeastSquaresStatistics(pairs)
        for shard in shards:
            matching_recording = replace(
                target_recording, selected_sequences=shard.sequences.tolist()
            )
            target_shards = (
                [shard]
                if is_same_model
                else record_activations(
                    matching_recording, options.derive_preliminary_options(), list
                )
            )
            statistics.add_states(
                gather_token_states([shard], recorded_sites[0]),
                gather_token_states(target_shards, recorded_sites[1]),
            )
        return statistics

    return record_activations(recording, options, accumulate_shards)


class _LeastSquaresStatistics:
    """Accumulates `X.T @ X` and `X.T @ Y` in float64, so that hidden states need not be stored."""

    def __init__(self, pairs: list[LayerPair]) -> None:
        self.gram_matrices: dict[int, Any] = {source: 0 for source, _ in pairs}
        self.cross_products: dict[LayerPair, Any] = dict.fromkeys(pairs, 0)

    def add_states(self, sources: dict[Any, Tensor], targets: dict[Any, Tensor]) -> None:
        for source_layer, states in sources.items():
            x = torch.nn.functional.pad(states.cpu().double(), (0, 1), value=1)
            self.gram_matrices[source_layer] += x.T @ x
            for target_layer in (
                target_layer
                for target_layer in targets
                if (source_layer, target_layer) in self.cross_products
            ):
                self.cross_products[source_layer, target_layer] += (
                    x.T @ targets[target_layer].cpu().double()
                )

    def solve_ridge(self, pair: LayerPair, ridge: float) -> tuple[Tensor, Tensor]:
        gram = self.gram_matrices[pair[0]]
        centered_sum_of_squares = (gram.diag() - gram[-1] ** 2 / gram[-1, -1])[:-1]
        penalty = torch.nn.functional.pad(
            ridge * centered_sum_of_squares + 1e-10 * centered_sum_of_squares.mean(), (0, 1)
        )
        solution = torch.linalg.solve(gram + penalty.diag(), self.cross_products[pair]).float()
        return solution[:-1].contiguous(), solution[-1].contiguous()
