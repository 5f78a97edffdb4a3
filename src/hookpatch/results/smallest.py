"""`SmallestCircuit`: the result of `smallest_circuit`."""

from dataclasses import dataclass, replace

from hookpatch.results.edges import EdgeSet
from hookpatch.results.faithfulness import Faithfulness
from hookpatch.results.viewable import Viewable
lazy from hookpatch.visualization.pages.page import Page


@dataclass(frozen=True, repr=False, eq=False)
class SmallestCircuit(Viewable):
    """The edges that `smallest_circuit` selected, and their faithfulness.

    Example:
        >>> pairs = hp.read_pairs()[:4]
        >>> found = hp.smallest_circuit("gpt2", pairs, recovery=0.3)
        >>> bool(found.searched.recovery >= 0.3), len(found.held_out.clean)
        (True, 2)
    """

    edges: EdgeSet
    searched: Faithfulness
    """The faithfulness on the examples that the search used."""
    held_out: Faithfulness
    """The faithfulness on the held-out examples. This is the value to report."""
    unpruned: int
    """The number of top-ranked edges needed to reach the same recovery without pruning."""

    def __str__(self) -> str:
        output = (
            f"{len(self.edges)} edges (the ranking alone needs {self.unpruned}) recover "
            f"{float(self.held_out.recovery):.3f} on {len(self.held_out.clean)} held-out "
            f"examples, and {float(self.searched.recovery):.3f} on those searched."
        )
        return self._append_provenance(output)

    __repr__ = __str__

    def _build_base_page(self) -> Page:
        return replace(self.edges._build_base_page(), finding=str(self), notes=self.held_out.notes)
