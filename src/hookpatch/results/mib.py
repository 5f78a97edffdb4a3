"""Reads and writes the circuit files of MIB (Mueller et al. 2025).

MIB, the Mechanistic Interpretability Benchmark, gives each query head its own k and v edges. With
grouped-query attention, a key-value head's edge is written once for each of its query heads, with
the score divided equally. On reading, edges are regrouped by key-value head only if that is
lossless; otherwise each query head keeps its own edges.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hookpatch.errors import InputError
from hookpatch.results.circuit_graph import CircuitGraph


def _get_node_names(circuit_graph: CircuitGraph) -> list[str]:
    short_names = (
        name.replace("attn_L", "a").replace("_H", ".h") for name in circuit_graph.writers
    )
    return [name.replace("mlp_L", "m") for name in short_names]


def _iter_edge_names(circuit_graph: CircuitGraph) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield the MIB name and the (reader, writer) index of each edge of an ungrouped graph."""
    nodes = _get_node_names(circuit_graph)
    for reader_index, reader in enumerate(circuit_graph.readers):
        target = nodes[reader.downstream_writers.start] if reader.downstream_writers else "logits"
        target += f"<{reader.input}>" if reader.input else ""
        for writer_index in range(reader.upstream_count):
            yield f"{nodes[writer_index]}->{target}", (reader_index, writer_index)


def serialize_circuit(
    circuit_graph: CircuitGraph, values: np.ndarray, edge_mask: np.ndarray
) -> bytes:
    cfg = {
        "n_layers": circuit_graph.layers,
        "n_heads": circuit_graph.heads,
        "parallel_attn_mlp": circuit_graph.parallel,
    }
    cfg |= {"d_model": circuit_graph.width} | (
        {"n_key_value_heads": circuit_graph.kv_heads}
        if circuit_graph.kv_heads < circuit_graph.heads
        else {}
    )
    is_writer_used = np.array(edge_mask.any(0))
    for reader, row in zip(circuit_graph.readers, edge_mask, strict=True):
        is_writer_used[reader.downstream_writers] |= row.any()
    nodes = dict(zip(_get_node_names(circuit_graph), is_writer_used.tolist(), strict=True)) | {
        "logits": True
    }
    values = circuit_graph.ungroup_matrix(values, divide=True)
    edge_mask = circuit_graph.ungroup_matrix(edge_mask)
    is_scored = np.isfinite(values)
    edges = {
        name: {
            "score": float(values[index]) if is_scored[index] else 0.0,
            "in_graph": bool(edge_mask[index]),
        }
        for name, index in _iter_edge_names(circuit_graph.ungrouped)
        if is_scored[index] or edge_mask[index]
    }
    node_entries = {name: {"in_graph": in_graph} for name, in_graph in nodes.items()}
    return json.dumps({"cfg": cfg, "nodes": node_entries, "edges": edges}, allow_nan=False).encode()


def read_circuit(path: Path) -> tuple[CircuitGraph, np.ndarray, np.ndarray]:
    """Return the circuit graph, the scores as stored, and the mask of `in_graph` edges."""
    try:
        return _parse_circuit(json.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"{path} could not be read: {error.strerror}.") from None
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not a MIB file of edges: {cause}.") from error


def _parse_circuit(data: dict[str, Any]) -> tuple[CircuitGraph, np.ndarray, np.ndarray]:
    cfg = data["cfg"]
    edges = dict(data["edges"])
    layers = int(cfg["n_layers"])
    heads = int(cfg["n_heads"])
    if not (0 < layers <= 256 and 0 < heads <= 256):
        raise ValueError("its layers and heads must each number 1 to 256")
    kv_heads = int(cfg.get("n_key_value_heads") or heads)
    if heads % kv_heads:
        raise ValueError(f"its {kv_heads} key-value heads do not divide its {heads} heads")
    nodes = data.get("nodes", {})
    if not edges or any(not all(node.get("neurons", ())) for node in nodes.values()):
        raise ValueError("it is a circuit of nodes or neurons, not of edges")
    excluded_nodes = {
        name for name, node in nodes.items() if not _parse_bool(node.get("in_graph", True))
    }
    circuit_graph = CircuitGraph(
        layers, heads, kv_heads, _parse_bool(cfg["parallel_attn_mlp"]), int(cfg["d_model"])
    )
    shape = circuit_graph.ungrouped.valid_edge_mask.shape
    values = np.full(shape, np.nan)
    edge_mask = np.zeros(shape, dtype=bool)
    for name, index in _iter_edge_names(circuit_graph.ungrouped):
        edge = edges.pop(name, {})
        values[index] = np.nan if edge.get("score") is None else float(edge["score"])
        edge_mask[index] = _parse_bool(edge.get("in_graph", False))
        if edge_mask[index] and (
            excluded_endpoints := excluded_nodes.intersection(re.split("->|<", name))
        ):
            raise ValueError(
                f"{name!r} is in the graph, and its node {excluded_endpoints.pop()!r} is not"
            )
    if edges:
        raise ValueError(
            f"{next(iter(edges))!r} is not an edge of the model that its cfg describes"
        )
    return _regroup_edges(circuit_graph, values, edge_mask)


def _regroup_edges(
    circuit_graph: CircuitGraph, values: np.ndarray, edge_mask: np.ndarray
) -> tuple[CircuitGraph, np.ndarray, np.ndarray]:
    """Regroup the matrices by key-value head, if the members of every group have equal entries."""
    first_members = circuit_graph.ungrouped_indices[0]
    if not all(
        np.array_equal(circuit_graph.ungroup_matrix(matrix[first_members]), matrix, equal_nan=True)
        for matrix in (values, edge_mask)
    ):
        return circuit_graph.ungrouped, values, edge_mask
    return (
        circuit_graph,
        values[first_members] * circuit_graph.group_sizes,
        edge_mask[first_members],
    )


def _parse_bool(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{value!r} is neither true nor false")
    return bool(value)
