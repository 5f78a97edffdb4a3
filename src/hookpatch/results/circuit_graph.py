"""`CircuitGraph`: the writers, readers and edges of a residual stream, independent of a model.

Per-edge data is stored as a `[reader, writer]` matrix. Both axes are in execution order, so the
writers upstream of a reader are always a prefix of the writer axis.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hookpatch.errors import InputError


class Reader(NamedTuple):
    node: str
    input: str
    """"q", "k" or "v"; "" for an MLP or the logits."""
    upstream_count: int
    """The number of writers that are upstream of this reader."""
    downstream_writers: range
    """The indices of the writers that it feeds: several for a key-value head under GQA."""


@dataclass(frozen=True)
class CircuitGraph:
    layers: int
    heads: int
    kv_heads: int
    parallel: bool
    """Whether an MLP reads the stream from before its own layer's attention."""
    width: int

    def get_first_head_index(self, layer: int) -> int:
        """Return the writer index of the first head of `layer`. Its MLP follows its heads."""
        return 1 + layer * (self.heads + 1)

    def get_first_reader_index(self, layer: int) -> int:
        """Return the index of the first reader of `layer`. The order is q, k, v, then the MLP."""
        return layer * (self.heads + 2 * self.kv_heads + 1)

    @cached_property
    def writers(self) -> list[str]:
        names = ["input"]
        for layer in range(self.layers):
            names += [*(f"attn_L{layer}_H{head}" for head in range(self.heads)), f"mlp_L{layer}"]
        return names

    @cached_property
    def readers(self) -> list[Reader]:
        readers = []
        for layer in range(self.layers):
            first_head_index = self.get_first_head_index(layer)
            for input_name, head_count in zip(
                "qkv", (self.heads, self.kv_heads, self.kv_heads), strict=True
            ):
                group_size = self.heads // head_count
                head_prefix = "H" if head_count == self.heads else "KV"
                for head, start in enumerate(
                    range(first_head_index, first_head_index + self.heads, group_size)
                ):
                    node = f"attn_L{layer}_{head_prefix}{head}"
                    readers.append(
                        Reader(node, input_name, first_head_index, range(start, start + group_size))
                    )
            mlp_index = first_head_index + self.heads
            readers.append(
                Reader(
                    f"mlp_L{layer}",
                    "",
                    first_head_index if self.parallel else mlp_index,
                    range(mlp_index, mlp_index + 1),
                )
            )
        return [*readers, Reader("logits", "", len(self.writers), range(0))]

    @cached_property
    def valid_edge_mask(self) -> np.ndarray:
        return np.arange(len(self.writers)) < np.array(
            [[reader.upstream_count] for reader in self.readers]
        )

    @cached_property
    def ungrouped(self) -> CircuitGraph:
        """This graph with a k and a v reader for each query head, which is MIB's convention."""
        return replace(self, kv_heads=self.heads)

    @cached_property
    def ungrouped_indices(self) -> np.ndarray:
        """`[group member, reader]`: the index of each reader in `ungrouped.readers`.

        A key-value head has a distinct index for each of its query heads. Any other reader has
        the same index in every row.
        """
        indices = {
            (r.input, r.downstream_writers.start): i for i, r in enumerate(self.ungrouped.readers)
        }
        return np.array([
            [
                indices[
                    r.input, r.downstream_writers.start + member * (len(r.downstream_writers) > 1)
                ]
                for r in self.readers
            ]
            for member in range(self.heads // self.kv_heads)
        ])  # fmt: skip

    @property
    def group_sizes(self) -> np.ndarray:
        """`[reader, 1]`: the number of readers of `ungrouped` that each reader represents."""
        return np.array([[max(1, len(reader.downstream_writers))] for reader in self.readers])

    def ungroup_matrix(self, matrix: np.ndarray, divide: bool = False) -> np.ndarray:
        """Return `matrix` expanded to the shape of `ungrouped`.

        Each member of a group gets a copy of the group's value, or an equal part if `divide`.
        """
        if divide:
            matrix = matrix / self.group_sizes
        expanded = np.empty(self.ungrouped.valid_edge_mask.shape, matrix.dtype)
        expanded[self.ungrouped_indices] = matrix
        return expanded

    def build_edge_table(self, edge_mask: np.ndarray, **columns: np.ndarray) -> pd.DataFrame:
        """Return a row for each edge in the mask, with its entry in each matrix of `columns`."""
        reader, writer = np.nonzero(edge_mask)
        targets = np.array([entry[:2] for entry in self.readers], dtype=object)[reader]
        names = {
            "source": np.array(self.writers, dtype=object)[writer],
            "target": targets[:, 0],
            "input": targets[:, 1],
        }
        return pd.DataFrame(names | {name: values[edge_mask] for name, values in columns.items()})

    def build_edge_mask(self, edges: Any) -> np.ndarray:
        """Return the mask of `edges`: a DataFrame, or (source, target[, input]) tuples."""
        if isinstance(edges, pd.DataFrame):
            edges = edges[["source", "target", "input"]].fillna("").itertuples(index=False)
        readers = {reader[:2]: i for i, reader in enumerate(self.readers)}
        writers = {name: i for i, name in enumerate(self.writers)}
        edge_mask = np.zeros_like(self.valid_edge_mask)
        for edge in edges:
            source, target, input_name = (*edge, "", "")[:3]
            index = readers.get((target, input_name), -1), writers.get(source, -1)
            if -1 in index or not self.valid_edge_mask[index]:
                raise InputError(
                    f"{tuple(edge)} is not an edge of this model. An edge runs downstream, as "
                    "('mlp_L0', 'attn_L1_H0', 'q') and ('mlp_L0', 'logits') do."
                )
            edge_mask[index] = True
        return edge_mask

    def prune_dangling_edges(self, edge_mask: np.ndarray) -> np.ndarray:
        """Return the mask restricted to edges on a path from the input to the logits."""
        is_reachable, reaches_logits = np.zeros((2, len(self.writers)), dtype=bool)
        is_reachable[0] = True
        edge_mask = edge_mask.copy()
        for row, reader in zip(edge_mask, self.readers, strict=True):
            row &= is_reachable
            is_reachable[reader.downstream_writers] |= row.any()
        for row, reader in zip(edge_mask[::-1], self.readers[::-1], strict=True):
            row &= reader.node == "logits" or reaches_logits[reader.downstream_writers].any()
            reaches_logits |= row
        return edge_mask
