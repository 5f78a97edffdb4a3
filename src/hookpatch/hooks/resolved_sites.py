"""`ResolvedSite`: a hook point together with the layout of the tensor that it intercepts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from hookpatch.errors import SiteError
from hookpatch.hooks.basis import BasisComponent, BasisTransform, DecomposedActivation
from hookpatch.hooks.hook_points import HookPoint, Hooks, ModuleInput, ModuleOutput
from hookpatch.hooks.sites import HEAD_KINDS, Site
from hookpatch.hooks.tensors import HookFunction

type TensorLayout = Literal[
    "tokens", "flat", "time_first", "heads_first", "examples", "second", "joined", "opaque"
]
"""The order and meaning of the axes of a tensor inside a model.

With a position axis:
    tokens       [example, pos, ...]
    flat         [example * pos, ...]
    time_first   [pos, example, ...]
    heads_first  [example, head, pos, ...]
Without a position axis:
    examples     [example, ...]
    second       [any, example, ...], such as a recurrent layer's last state
    joined       [example * any, ...], such as the image patches of all examples
    opaque       no axis is known to index examples
"""


@dataclass(frozen=True)
class ResolvedSite:
    """A `Site` bound to a hook point. It converts the model's layout to `[example, pos, ...]`."""

    site: Site = field(compare=False)
    point: HookPoint
    tensor_layout: TensorLayout = "tokens"
    unit_count: int | None = None
    """The number of heads, neurons or features along the axis after `pos`."""
    has_concatenated_heads: bool = False
    """Whether the model's tensor has all heads concatenated along its last axis."""
    call: int | None = None
    trace_order: int = field(default=0, compare=False)
    """The step of the model's trace at which the hook point is reached."""
    width: int = field(default=0, compare=False)
    """The element count at each position, used for memory planning."""
    feature_axes: int = field(default=1, compare=False)
    """For a path site, the number of axes that the tensor has at each position."""
    block: int | None = field(default=None, compare=False)
    """The index, in execution order, of the main stack's block that contains the hook point."""
    in_decoder: bool = field(default=False, compare=False)
    """Whether positions index the decoder's tokens, in an encoder-decoder model."""
    has_key_axis: bool = field(default=False, compare=False)
    """Whether the last axis indexes attention keys, as in an attention pattern."""
    key_bias: ResolvedSite | None = field(default=None, compare=False)
    """For attention scores, a one-head site that masks keys without materializing the scores."""
    basis_transform: BasisTransform | None = None
    """The transform that is applied to the activation at `base`. Hooks attach only to `base`."""
    basis_component: BasisComponent | None = None
    base: ResolvedSite | None = None

    @property
    def base_site(self) -> ResolvedSite:
        """This resolved site without its basis."""
        return self.base or self

    @property
    def has_positions(self) -> bool:
        return self.tensor_layout in ("tokens", "flat", "time_first", "heads_first")

    @property
    def key_site(self) -> ResolvedSite:
        """The resolved site whose positions the keys index: the encoder's, in cross-attention."""
        return replace(self, in_decoder=False) if self.site.stack == "cross" else self

    def read_activation(self, raw: Tensor, row_count: int) -> Tensor:
        """Convert `raw` to `[row, pos, ...]`. A tensor without positions gets one position."""
        if self.tensor_layout == "opaque":
            return raw[None, None]
        if self.tensor_layout == "heads_first":
            return raw.reshape(-1, self.unit_count or 1, *raw.shape[-2:]).transpose(1, 2)
        if self.tensor_layout in ("flat", "joined"):
            raw = raw.unflatten(0, (row_count, -1))
        elif self.tensor_layout in ("time_first", "second"):
            raw = raw.transpose(0, 1)
        if not self.has_positions:
            raw = raw[:, None]
        return raw.unflatten(-1, (self.unit_count or 1, -1)) if self.has_concatenated_heads else raw

    def to_model_layout(self, activation: Tensor) -> Tensor:
        """Convert a path site's `activation` to the model's layout. Inverts `read_activation`."""
        activation = activation if self.has_positions else activation[:, 0]
        if self.tensor_layout in ("time_first", "second"):
            return activation.transpose(0, 1).contiguous()  # Recurrent kernels require it.
        if self.tensor_layout == "opaque":
            return activation[0]
        return activation.flatten(0, 1) if self.tensor_layout in ("flat", "joined") else activation

    def to_raw_tensor(self, raw: Tensor, activation: Tensor) -> Tensor:
        """Return `activation` in the layout and shape of the model's tensor `raw`."""
        activation = (
            activation.transpose(1, 2)
            if self.tensor_layout == "heads_first"
            else self.to_model_layout(activation)
        )
        return activation.reshape(raw.shape)

    def add_hook(
        self, hooks: Hooks, hook_fn: HookFunction, row_count: int | Callable[[], int]
    ) -> None:
        """Register `hook_fn` in `hooks`, to be called with the `[row, pos, ...]` activation."""

        def apply_to_raw_tensor(raw: Tensor) -> Tensor:
            activation = self.read_activation(
                raw, row_count() if callable(row_count) else row_count
            )
            new = hook_fn(activation)
            return raw if new is activation else self.to_raw_tensor(raw, new)

        hooks.add_hook(self.point, apply_to_raw_tensor, self.call)

    def resolve_unit_indices(
        self, site: Site, unit_count: int | None = None
    ) -> tuple[int, ...] | None:
        """Return the head, neuron or feature indices of `site`, validated and non-negative."""
        if site.units is None:
            return None
        unit_count = unit_count or self.unit_count
        units = np.atleast_1d(site.units).tolist()
        axis = site.unit_name
        if unit_count is None:
            raise SiteError(f"{site!r} has no single axis of {axis}s; patch it with a function.")
        if not -unit_count <= min(units) <= max(units) < unit_count:
            raise SiteError(
                f"{site!r}: there are {unit_count} {axis}s here, 0 to {unit_count - 1}."
            )
        return tuple(unit % unit_count for unit in units)


class ActivationStore(dict[ResolvedSite, Tensor]):
    """Maps resolved sites without a basis to their `[sequence, pos, ...]` activations.

    Latents are computed on each lookup and not stored, as they may be much wider than activations.
    """

    def __missing__(self, resolved_site: ResolvedSite) -> Tensor:
        if resolved_site.basis_transform is None or resolved_site.basis_component is None:
            raise KeyError(resolved_site)
        with torch.no_grad():
            return resolved_site.basis_transform.compute_component(
                self[resolved_site.base_site], resolved_site.basis_component
            )


def get_base_sites(resolved_sites: Iterable[ResolvedSite]) -> list[ResolvedSite]:
    return list(dict.fromkeys(resolved_site.base_site for resolved_site in resolved_sites))


def remove_basis(site: Site) -> Site:
    return site if site.basis is None else replace(site, basis=None, feature=None)


def build_basis_transform(
    site: Site, resolved_site: ResolvedSite, activation: Tensor
) -> BasisTransform:
    """Return the transform that applies `site.basis` to an `activation` of `resolved_site`."""
    assert site.basis is not None
    has_heads = site.kind in HEAD_KINDS
    if not activation.is_floating_point():
        raise SiteError(f"{site!r} holds integers, which have no basis.")
    units = resolved_site.resolve_unit_indices(remove_basis(site), activation.shape[-1 - has_heads])
    return BasisTransform.from_basis(site.basis, has_heads, units and tuple(dict.fromkeys(units)))


def get_basis_component(site: Site) -> BasisComponent:
    return "error" if site.feature == "error" else "codes"


def apply_basis(resolved_site: ResolvedSite, site: Site) -> ResolvedSite:
    """Return `resolved_site` transformed by `site.basis`, or unchanged if there is no basis."""
    if site.basis is None:
        return resolved_site
    if resolved_site.feature_axes != 1 or not resolved_site.width:
        raise SiteError(f"{site!r}: a basis needs one vector at each position.")
    head_shape = [resolved_site.unit_count or 1] if site.kind in HEAD_KINDS else []
    probe_token = torch.linspace(0, 1, resolved_site.width, device="cpu").reshape(
        1, 1, *head_shape, -1
    )
    basis_transform = build_basis_transform(site, resolved_site, probe_token)
    part = get_basis_component(site)
    basis_transform.validate_token_independence(basis_transform.get_vectors(probe_token).shape[-1])
    with torch.no_grad():
        width = DecomposedActivation(basis_transform, probe_token).components[part].shape[-1]
    basis_site = replace(resolved_site.site, head=site.head, neuron=site.neuron, basis=site.basis)
    return replace(
        resolved_site,
        site=replace(basis_site, feature="error") if part == "error" else basis_site,
        tensor_layout="tokens"
        if resolved_site.tensor_layout == "heads_first"
        else resolved_site.tensor_layout,
        has_concatenated_heads=False,
        unit_count=width if part == "codes" else None,
        width=width,
        basis_transform=basis_transform,
        basis_component=part,
        base=resolved_site,
    )


def get_module_hook_point(site: Site, module: nn.Module) -> HookPoint:
    """Return the hook point on `module` that the path site `site` refers to."""
    return ModuleInput(module) if site.input else ModuleOutput(module, site.output_keys)
