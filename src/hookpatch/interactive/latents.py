"""Reads and writes the latents of a basis from the hook functions of a `HookManager`."""

from collections.abc import Callable

from torch import Tensor

from hookpatch.hooks.basis import DecomposedActivation
from hookpatch.hooks.hook_points import Hooks
from hookpatch.hooks.resolved_sites import ResolvedSite, build_basis_transform, get_basis_component
from hookpatch.hooks.sites import Site


class SharedLatents:
    """Shares latents between consecutive hook functions with the same hook point and basis."""

    def __init__(self, hooks: Hooks) -> None:
        self._call_counts = hooks.call_counts
        self.clear_cache()

    def clear_cache(self) -> None:
        self._cache_key: tuple | None = None
        self._decomposition: DecomposedActivation | None = None
        self.last_output: Tensor | None = None
        """The tensor that the last such hook function returned. Any other write ends sharing."""

    def apply_in_basis(
        self,
        site: Site,
        resolved_site: ResolvedSite,
        raw: Tensor,
        activation: Tensor,
        action: Callable,
    ) -> Tensor | None:
        """Apply `action` in `site.basis`. Return the new activation, or None if `action` does."""
        basis_transform = build_basis_transform(site, resolved_site, activation)
        component = get_basis_component(site)
        cache_key = (
            resolved_site.point,
            self._call_counts[resolved_site.point],
            resolved_site.tensor_layout,
            basis_transform,
        )
        if (
            self._decomposition is None
            or cache_key != self._cache_key
            or raw is not self.last_output
        ):
            self._cache_key = cache_key
            self._decomposition = DecomposedActivation(basis_transform, activation)
        components = self._decomposition.components
        new = action(components[component])
        if new is None or new is components[component]:
            return None if new is None else activation
        components[component] = new
        return self._decomposition.get_activation()
