"""Traces the model to get the information that a `HookManager` needs about path sites.

A tensor's shape does not determine which axis indexes positions, or whether the model uses the
tensor afterwards. The model is traced only when one of these two facts is required.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from hookpatch.adapters.modules import (
    resolve_path_site,
    validate_first_output_used,
)
from hookpatch.adapters.structure import ModelStructure
from hookpatch.adapters.wrapper import INPUT_IDS, RAW_INPUT
from hookpatch.errors import SiteError
from hookpatch.hooks.resolved_sites import ResolvedSite, TensorLayout
from hookpatch.hooks.sites import Site
from hookpatch.model import Model, UntraceableError


class PathTracer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._arguments: dict[str, Any] | None = None
        self._tensor_layouts: dict[Site, TensorLayout | None] = {}
        self._pending_sites: list[Site] = []

    def request_layout(self, site: Site) -> None:
        """Request that the tensor layout at `site` is traced before its hook fires."""
        self._pending_sites.append(site)
        if self.model.wrapper.is_transformers_model:
            self._trace_pending_sites()

    def record_input(self, arguments: dict[str, Any]) -> None:
        """Record the `arguments` of the next forward pass, for use as the input of a trace."""
        if not self.model.wrapper.is_transformers_model:
            self._arguments = arguments
        self._trace_pending_sites()

    @property
    def example_count(self) -> int | None:
        """The batch size of the latest input: the length of its first axis."""
        tensors = (v for v in (self._arguments or {}).values() if isinstance(v, Tensor) and v.ndim)
        return next(map(len, tensors), None)

    def resolve_layout(self, resolved_site: ResolvedSite, raw: Tensor) -> ResolvedSite:
        """Return `resolved_site` with the tensor layout that puts positions on axis 1."""
        tensor_layout = self._tensor_layouts.get(resolved_site.site)
        if tensor_layout in ("tokens", "flat", "time_first"):
            return replace(resolved_site, tensor_layout=tensor_layout)
        takes_tokens = self.model.wrapper.embedding is not None
        if tensor_layout == "examples" and not takes_tokens:
            # The model takes no tokens, so a position is an index along axis 1.
            return resolved_site
        if tensor_layout is None and self._has_examples_first(raw):
            return resolved_site
        raise SiteError(
            f"{resolved_site.site!r}: no axis of its shape {tuple(raw.shape)} is known to "
            "count positions."
        )

    def _has_examples_first(self, raw: Tensor) -> bool:
        """Whether the shape of `raw` shows that axis 0 is the batch, for an untraceable model."""
        if raw.ndim < 2 or self.example_count not in (None, len(raw)):
            return False
        return len(raw) != raw.shape[1] or len(raw) == 1

    def validate_first_output_used(self, site: Site) -> None:
        """Raise if `site` patches a module's first output, but the model uses only the others."""
        if structure := self._get_structure():
            validate_first_output_used(structure, site)

    def _trace_pending_sites(self) -> None:
        if self._pending_sites and (structure := self._get_structure()):
            for site in self._pending_sites:
                if structure.modules[site.path or ""] in structure.trace.calls:
                    self._tensor_layouts[site] = resolve_path_site(
                        structure, replace(site, call=site.call or 0)
                    )[0].tensor_layout
        self._pending_sites = []

    def _get_structure(self) -> ModelStructure | None:
        with suppress(UntraceableError):
            return self.model.get_structure(self._encode_latest_input(), verify=False)
        return None

    def _encode_latest_input(self) -> Any:
        """Return the latest input as encoded examples, or None to trace a synthetic input."""
        names = list(self._arguments or ())
        if (
            self._arguments is None
            or not names
            or not isinstance(self._arguments[names[0]], Tensor)
        ):
            return None
        first_argument, *other_arguments = self._arguments.items()
        is_token_ids = (
            self.model.wrapper.embedding is not None and not first_argument[1].is_floating_point()
        )
        return self.model.encoder.encode(
            {
                INPUT_IDS
                if is_token_ids and first_argument[1].ndim == 2
                else RAW_INPUT: first_argument[1],
                **dict(other_arguments),
            }
        )
