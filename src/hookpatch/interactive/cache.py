"""`Cache`: the activations that a `HookManager` records, keyed by the requested sites."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hookpatch.errors import InputError, SiteError, format_suggestions
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.sites import KINDS, Site, is_single_token
from hookpatch.hooks.token_selection import has_heads_first, to_user_shape
from hookpatch.interactive.decode_state import DecodeState
from hookpatch.interactive.stacked import stack_layers
from hookpatch.utils.memory import validate_result_size

type CacheKey = Site | str | tuple[str, int]
"""A requested site, or a `(kind, layer)` pair for one of its layers, as in `"resid_post", 3`."""


class NotCachedError(SiteError, KeyError):
    __str__ = SiteError.__str__


class ActivationChunk(NamedTuple):
    """The activations that one forward pass produced, at the indices `slots` along `pos`."""

    values: Tensor
    slots: np.ndarray | None = None
    valid: np.ndarray | None = None
    user_tensor: Tensor | None = None
    """With `detach=False`, the tensor that the model continued with, in the user-facing shape."""
    is_real: np.ndarray | None = None
    """`[row, slot]`: a mask of the non-padding tokens. None if the pass had no token inputs."""

    def mask_padding(self, decode_state: DecodeState, columns: np.ndarray) -> ActivationChunk:
        """Return this chunk with `is_real` set for `columns`, and zeros after each row's end."""
        values = self.values
        get_past_end_mask = decode_state.get_past_end_mask(columns)
        if get_past_end_mask.any():
            values = values.clone()
            values[np.nonzero(get_past_end_mask)] = 0
        return self._replace(values=values, is_real=decode_state.is_real(columns))


@dataclass
class Recording:
    """The chunks recorded at one resolved site since the last prompt began, by call index."""

    site: Site
    resolved_site: ResolvedSite
    chunks_by_call: dict[int, list[ActivationChunk]] = field(default_factory=dict)

    def get_value(self, call: int | None = None) -> Tensor:
        chunks = self._get_chunks(call)
        if len(chunks) == 1 and chunks[0].user_tensor is not None:
            return chunks[0].user_tensor
        return to_user_shape(_merge_chunks(chunks, self.site.hidden_key_value), self.site)

    def get_mask(self, call: int | None = None) -> Tensor | None:
        """Return the `[row, pos]` mask of real tokens, or None if there is no position axis."""
        chunks = self._get_chunks(call)
        if is_single_token(self.site.pos) or any(chunk.is_real is None for chunk in chunks):
            return None
        return _merge_chunks(
            [p._replace(values=torch.tensor(p.is_real, device="cpu")) for p in chunks]
        )

    def _get_chunks(self, call: int | None) -> list[ActivationChunk]:
        site = self.site
        if call is None and len(self.chunks_by_call) > 1:
            raise SiteError(
                f"{site!r} ran {len(self.chunks_by_call)} times in the pass. "
                f"Ask for one, as in cache[{replace(site, call=0)!r}]."
            )
        chunks = (
            next(iter(self.chunks_by_call.values()), None)
            if call is None
            else self.chunks_by_call.get(call)
        )
        if not chunks:
            raise NotCachedError(f"{site!r} has not run yet, so nothing is cached for it.")
        return chunks


def _merge_chunks(chunks: list[ActivationChunk], hidden_key_value: float = 0) -> Tensor:
    """Merge `chunks` into one tensor, with zeros at the positions that a row lacks."""
    last_values = chunks[-1].values
    if len(chunks) == 1 and (chunks[0].valid is None or chunks[0].valid.all()):
        return last_values
    slots = np.unique(np.concatenate([chunk.slots for chunk in chunks]))
    merged = last_values.new_zeros(len(last_values), len(slots), *last_values.shape[2:])
    for values, chunk_slots, valid, *_ in chunks:
        assert chunk_slots is not None
        row, slot = np.nonzero(np.ones(values.shape[:2]) if valid is None else valid)
        if merged.ndim > 2 and values.shape[-1] < merged.shape[-1]:  # Earlier steps had fewer keys.
            values = pad(values, (0, merged.shape[-1] - values.shape[-1]), value=hidden_key_value)
        merged[row, np.searchsorted(slots, chunk_slots)[slot]] = values[row, slot]
    return merged


class SiteMapping(Mapping):
    """A mapping from sites to tensors.

    A kind that was requested without a layer is stacked along a leading layer axis. Index with
    `[Site(kind, layer)]` or `[kind, layer]` to get one layer.
    """

    def __init__(self) -> None:
        self._entries: dict[Site | str, tuple[Site, dict[int | None, Callable[..., Tensor]]]] = {}

    def _add_entry(self, key: Site | str, site: Site, layers: Mapping[Any, Callable]) -> None:
        self._entries[key] = site, dict(layers)

    def _find_entry(self, key: Any) -> tuple[Site, dict[int | None, Callable[..., Tensor]]]:
        if isinstance(key, tuple):
            key = Site(*key)
        if key in self._entries:
            return self._entries[key]
        if isinstance(key, str):
            key = Site(key) if key in KINDS else Site(path=key)
        for site, layers in self._entries.values():
            if key == site:
                return site, layers
            if isinstance(key, Site) and replace(key, layer=None, call=None) == site:
                layer_indices = list(layers)
                layer = (
                    layer_indices[n]
                    if -len(layer_indices) <= (n := key.layer or 0) < 0
                    else key.layer
                )
                if layer in layers:
                    return key, {
                        layer: lambda get_value=layers[layer], call=key.call: get_value(call)
                    }
        hint = format_suggestions(repr(key), map(repr, self._entries)).replace('"', "")
        raise NotCachedError(f"{key!r} was not cached.{hint}")

    def __getitem__(self, key: Any) -> Tensor:
        site, layers = self._find_entry(key)
        values = [get_value() for get_value in layers.values()]
        if site.layer is not None or None in layers:
            return values[0]
        if len({value.shape for value in values}) > 1:
            raise SiteError(f"The layers of {site!r} differ in shape; ask for one at a time.")
        byte_count = sum(value.nbytes for value in values if value.is_cpu and not value.is_sparse)
        validate_result_size(byte_count, "Ask for one layer at a time.")
        return stack_layers(values)

    def mask_of(self, site: CacheKey) -> Tensor:
        """Return an `[example, pos]` mask of the positions of `site` that are not padding."""
        if (mask := self._get_mask(self._find_entry(site)[0])) is None:
            raise SiteError(f"{site!r} has no axis of positions.")
        return mask

    def mean(self, site: CacheKey) -> Tensor:
        """Return the mean over examples and non-padding positions, per layer if `site` has none.

        If `site` has no `pos`, the first token is excluded, as its large norm would dominate.
        """
        matched_site, layers = self._find_entry(site)
        mask = self._get_mask(matched_site)
        if mask is not None and matched_site.kind == "attn_scores":
            raise SiteError(
                f"{matched_site!r} is -inf at the keys that a query cannot see, so it has no "
                "mean over positions. Give it one pos, or take the mean of 'pattern'."
            )
        if mask is not None and matched_site.pos is None and self._has_tokens(matched_site):
            mask = _drop_first_tokens(mask, matched_site)
        means = [_compute_mean(get_value(), mask, matched_site) for get_value in layers.values()]
        return means[0] if matched_site.layer is not None or None in layers else torch.stack(means)

    def _get_mask(self, site: Site) -> Tensor | None:
        """Return the mask for `mask_of`, or None if `site` has no position axis."""
        raise NotImplementedError

    def _has_tokens(self, site: Site) -> bool:
        return True

    def __iter__(self) -> Iterator[Site | str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {', '.join(map(repr, self))}>"


def _drop_first_tokens(mask: Tensor, site: Site) -> Tensor:
    token_counts = mask.sum(1)
    if token_counts.max() == 1:
        return mask
    if token_counts.min() == 1:
        raise InputError(
            f"The mean of {site!r} leaves each first token out, and example "
            f"{int(token_counts.argmin())} has no other. Give the site a pos, such as -1 or "
            "slice(None)."
        )
    return mask & (mask.cumsum(1) > 1)


def _compute_mean(values: Tensor, mask: Tensor | None, site: Site) -> Tensor:
    if mask is None:
        values, mask = (
            values.unsqueeze(1),
            torch.ones(len(values), 1, dtype=torch.bool, device="cpu"),
        )
    elif has_heads_first(site):
        values = values.transpose(1, 2)
    if values.is_sparse:
        entries = values.coalesce()
        is_included = mask[tuple(entries.indices()[:2])]
        included_entries = entries.indices()[:, is_included], entries.values()[is_included]
        values = torch.sparse_coo_tensor(*included_entries, values.shape, check_invariants=False)
        return (values.sum((0, 1), dtype=torch.float64).to_dense() / mask.sum()).float()
    # Sum in chunks, as `values` may be memory-mapped from a file that is larger than memory.
    chunks = zip(values.split(64), mask.split(64), strict=True)
    total = sum(chunk[chunk_mask].cpu().sum(0, dtype=torch.float64) for chunk, chunk_mask in chunks)
    return (total / mask.sum()).float().to(values.device)


class Cache(SiteMapping):
    """The activations of the latest prompt, and of any tokens that were generated after it.

    A row is zero after its generation ends. `mask_of` and `mean` work as in `Activations`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._recordings: dict[Site, list[Recording]] = {}

    def add_recordings(self, key: Site | str, site: Site, recordings: list[Recording]) -> None:
        self._add_entry(key, site, {r.resolved_site.site.layer: r.get_value for r in recordings})
        self._recordings[site] = recordings

    def _get_mask(self, site: Site) -> Tensor | None:
        is_layer_or_call = site not in self._recordings
        recordings = self._recordings[
            replace(site, layer=None, call=None) if is_layer_or_call else site
        ]
        return recordings[0].get_mask(site.call if is_layer_or_call else None)
