"""Shared plotting utilities: the figure class, the user's plot options and label escaping."""

import functools
import io
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib import figure, font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg

from hookpatch.errors import InputError
from hookpatch.utils.text import escape_text

LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties that make matplotlib render `$` and `\\` literally."""
_MAX_TICKS = 48
_CHARS_PER_INCH = 12


class Figure(figure.Figure):
    """A figure that displays in a notebook without pyplot and saves with publication defaults."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("dpi", 200)
        # Many publishers reject the Type 3 fonts that matplotlib embeds by default.
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        return render_figure(self, "png", dpi=self.dpi)


def render_figure(source_figure: figure.Figure, format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    source_figure.savefig(buffer, format=format, **options)
    return buffer.getvalue()


@dataclass(frozen=True)
class PlotOptions:
    """The options that every `plot` method accepts."""

    ax: Axes | None = None
    vmax: float | None = None
    title: str | None = None

    def __post_init__(self) -> None:
        if self.ax is not None and not isinstance(self.ax, Axes):
            raise InputError(f"ax= takes one of matplotlib's Axes, not {type(self.ax).__name__}.")
        if self.vmax is None:
            return
        vmax = np.asarray(self.vmax)
        if vmax.ndim or vmax.dtype.kind not in "iuf" or not 0 < vmax < np.inf:
            raise InputError(f"vmax={self.vmax!r} must be a positive number.")
        object.__setattr__(self, "vmax", float(vmax))

    def prepare_axes(self, width: float, height: float, title: str) -> Axes:
        """Return the user's `ax` or the axes of a new figure, titled. The size is in inches."""
        if self.ax is None:
            return self.create_figure(width, height, title).subplots()
        self.ax.set_title(self._choose_title(title), fontsize=11, **LITERAL_TEXT)
        return self.ax

    def create_figure(self, width: float, height: float, title: str) -> Figure:
        new_figure = Figure((width, height), 120, layout="constrained")
        FigureCanvasAgg(new_figure)
        text = self._choose_title(title)
        if self.title is None:
            text = textwrap.fill(text, int(width * _CHARS_PER_INCH))
        if text:
            new_figure.suptitle(text, fontsize=11, **LITERAL_TEXT)
        return new_figure

    def _choose_title(self, default: str) -> str:
        return format_label(default, 110) if self.title is None else self.title


def get_root_figure(axes: Axes) -> figure.Figure:
    root_figure = axes.get_figure(root=True)
    assert root_figure is not None
    return root_figure


@functools.cache
def _get_font_codepoints() -> set[int]:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return set(font.get_charmap())


def format_label(text: object, limit: int = 40) -> str:
    """Return `text` in at most `limit` characters, escaping those that the font lacks."""
    characters = (
        c if ord(c) in _get_font_codepoints() else c.encode("unicode_escape").decode()
        for c in str(text)
    )
    return escape_text("".join(characters), limit)


def set_ticks(axes: Axes, axis: str, labels: Sequence[object], name: str) -> None:
    """Set the tick labels of the "x" or "y" `axis`, subsampled if there are too many to read."""
    step = -(-len(labels) // (_MAX_TICKS if axis == "x" else 3 * _MAX_TICKS))
    texts = [format_label(text) for text in labels[::step]]
    is_slanted = axis == "x" and max(map(len, texts)) > 3
    is_on_top = axes.xaxis.get_ticks_position() == "top"
    style: dict[str, Any] = {
        "rotation": 50,
        "ha": "left" if is_on_top else "right",
        "rotation_mode": "anchor",
    }
    target = axes.xaxis if axis == "x" else axes.yaxis
    target.set_ticks(
        range(0, len(labels), step),
        texts,
        fontsize=8,
        **LITERAL_TEXT | (style if is_slanted else {}),
    )
    target.set_label_text(name)
