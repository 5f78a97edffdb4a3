"""`Viewable`: the base class that gives a result its HTML page."""

from dataclasses import replace
from pathlib import Path

from hookpatch.utils import files
from hookpatch.utils.provenance import HasProvenance
lazy from hookpatch.visualization.pages.page import Page


class Viewable(HasProvenance):
    """A result with an HTML page. Pages and plots are imported lazily, to defer matplotlib."""

    def _build_base_page(self) -> Page:
        raise NotImplementedError

    def _append_provenance(self, text: str) -> str:
        """Return `text` followed by the notes on native precision and on each fallback."""
        return "\n".join([text, *self.provenance.notes])

    def _build_page(self) -> Page:
        return self._add_provenance_notes(self._build_base_page())

    def _add_provenance_notes(self, page: Page) -> Page:
        return replace(page, notes=[*page.notes, *self.provenance.notes])

    def to_html(self, path: files.PathLike) -> None:
        """Write a self-contained HTML page to `path`. A notebook displays the same view."""
        files.write_files({Path(path): encode_page(self._build_page())})

    def _repr_html_(self) -> str:
        return self._build_page().render_html(is_file=False)


def encode_page(page: Page) -> bytes:
    return page.render_html(is_file=True).encode(errors="backslashreplace")
