"""`LayerTrace`: the depth at which a classifier makes its decision."""

from dataclasses import dataclass, replace

import numpy as np
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from hookpatch.results.sweep import SweepResult
from hookpatch.results.viewable import Viewable
from hookpatch.utils.text import escape_text
lazy from hookpatch.visualization.pages.page import Page

_FULL_RECOVERY_THRESHOLD = 0.8
_PARTIAL_RECOVERY_THRESHOLD = 0.2
_BAR_WIDTH = 20


@dataclass(frozen=True, repr=False)
class LayerTrace(Viewable):
    """How much of a classifier's output each layer recovers, as measured by `layer_trace`.

    Example:
        >>> net, (x, _) = hp.toy.train(freeze_main=True), hp.toy.xor_task(256, seed=1)
        >>> trace = hp.layer_trace(net, x, hp.toy.corrupt(x))
        >>> trace.verdict, trace.checks_passed
        ('late', True)
    """

    sweep: SweepResult
    """The sweep of the target's raw logit, over the input, each layer and the output."""
    argmax: xr.DataArray
    """The predicted class under each patch, with axes (example, site)."""
    target: np.ndarray
    corrupted_argmax: np.ndarray

    @property
    def layers(self) -> list[str]:
        return self.sweep.patched["site"].values.tolist()[1:-1]

    @property
    def _layer_recovery(self) -> np.ndarray:
        return self.sweep.recovery.values[1:-1]

    @property
    def restored(self) -> xr.DataArray:
        """The fraction of examples misclassified after corruption that each patch corrects."""
        is_misclassified = self.corrupted_argmax != self.target
        is_restored = (self.argmax == xr.DataArray(self.target, dims="example")).isel(
            example=is_misclassified
        )
        return is_restored.sum("example") / (is_misclassified.sum() or np.nan)

    @property
    def flip_layer(self) -> str | None:
        """The shallowest layer whose patch corrects more than half of those examples."""
        return self._find_first_layer(self.restored.values[1:-1] > 0.5)

    @property
    def peak_layer(self) -> str | None:
        """The shallowest layer with the highest recovery."""
        recovery = self._layer_recovery
        return self._find_first_layer(recovery >= np.nan_to_num(recovery, nan=-np.inf).max() - 1e-4)

    def _find_first_layer(self, layer_mask: np.ndarray) -> str | None:
        return self.layers[int(layer_mask.argmax())] if layer_mask.any() else None

    @property
    def verdict(self) -> str | None:
        """Where the full effect first appears, or None if there is no gap to recover.

        Take the first layer that recovers 0.8 or more. If there is none, or a layer before it
        recovers 0.2 or more, the effect is "distributed". Otherwise it is "early" if that layer
        is in the first half of the list, and "late" if not.
        """
        recovery = self._layer_recovery
        if np.isnan(recovery).all():
            return None
        onset = int((recovery >= _FULL_RECOVERY_THRESHOLD).argmax())
        if (
            not recovery[onset] >= _FULL_RECOVERY_THRESHOLD
            or (recovery[:onset] >= _PARTIAL_RECOVERY_THRESHOLD).any()
        ):
            return "distributed"
        return "early" if onset < len(recovery) / 2 else "late"

    @property
    def checks(self) -> dict[str, bool]:
        """Whether patching the "input", and patching the "output", reproduces the clean run."""
        patched = self.sweep.patched
        clean = self.sweep.clean
        tolerance = 1e-4 * float(abs(clean).max() + abs(self.sweep.gap).max())
        return {
            name: bool((abs(patched.isel(site=i) - clean) <= tolerance).all())
            for name, i in (("input", 0), ("output", -1))
        }

    @property
    def checks_passed(self) -> bool:
        """Whether both `checks` passed."""
        return all(self.checks.values())

    def plot(
        self, *, ax: Axes | None = None, vmax: float | None = None, title: str | None = None
    ) -> Figure:
        """Return a figure with a bar for each layer."""
        return self.sweep.plot(ax=ax, vmax=vmax, title=title)

    def _build_base_page(self) -> Page:
        finding = (
            f"The verdict is {self.verdict or 'none'}. The shallowest layer that flips the "
            f"prediction back is {self.flip_layer or 'none'}."
        )
        failed = [name for name, passed in self.checks.items() if not passed]
        notes = [f"Patching the {name} does not give the clean run." for name in failed]
        return replace(
            self.sweep._build_base_page(), finding=finding, notes=[*self.sweep.notes, *notes]
        )

    def _format_row(self, layer_index: int, width: int, effect: float) -> str:
        recovery = float(self.sweep.recovery[layer_index + 1])
        filled_width = round(_BAR_WIDTH * np.clip(np.nan_to_num(recovery), 0, 1))
        classes, counts = np.unique(self.argmax.values[:, layer_index + 1], return_counts=True)
        fraction_suffix = f" ({counts.max() / counts.sum():.0%})" if len(self.target) > 1 else ""
        argmax = f"{classes[counts.argmax()]}{fraction_suffix}"
        bar = "#" * filled_width + "." * (_BAR_WIDTH - filled_width)
        name = escape_text(self.layers[layer_index])
        return f"{name:{width}}  {bar} {recovery:+6.2f}  {argmax:10}  {effect:+12.3f}"

    def __str__(self) -> str:
        sweep = self.sweep
        width = max(map(len, ["layer", *self.layers]))
        effects = sweep.mean(sweep.effect).values[1:-1]
        recovered = dict(zip(self.checks, sweep.recovery.values[[0, -1]], strict=True))
        output = "\n".join(
            [
                *sweep.get_summary_lines()[2:],
                f"{'layer':{width}}  {'recovery':{_BAR_WIDTH + 7}}  {'argmax':10}  logit change",
                *(self._format_row(i, width, effect) for i, effect in enumerate(effects)),
                f"Shallowest layer that flips the prediction back: {self.flip_layer or 'none'}",
                f"Peak layer: {self.peak_layer or 'none'}",
                f"Verdict: {self.verdict or 'none'}",
                *(
                    f"Check: patching the {name} recovers {recovered[name]:.3f}: "
                    + ("it gives the clean run" if passed else "FAILED, it is not the clean run")
                    for name, passed in self.checks.items()
                ),
            ]
        )
        return self._append_provenance(output)

    __repr__ = __str__
