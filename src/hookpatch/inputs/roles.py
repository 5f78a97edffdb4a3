"""Position columns grouped by token role, for examples whose tokens are not aligned.

A column by token index would average unrelated tokens, such as the changed name in one example and
the following verb in another.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from hookpatch.inputs.columns import PositionColumn, build_columns, disambiguate_names
from hookpatch.inputs.positions import Prompt, pad_indices

_ROLES = ("first", "before", "changed", "next", "after", "middle", "last")


def find_changed_tokens(
    ids: list[int], other_ids: list[int], alignment: np.ndarray | None
) -> list[int]:
    """Return the indices where `ids` and `other_ids` differ.

    If `other_ids` only has inserted tokens, return the index of the token after the insertion.
    """
    aligned_indices = np.arange(len(ids)) if alignment is None else alignment
    differs = (aligned_indices < 0) | (np.array(other_ids)[aligned_indices] != ids)
    if not differs.any():
        differs = aligned_indices != np.arange(len(ids))
        return np.flatnonzero(differs)[:1].tolist()
    return np.flatnonzero(differs).tolist()


def are_prompts_aligned(prompts: list[Prompt], changes: Sequence[list[int]]) -> bool:
    """Whether all prompts have the same length and the same changed token indices."""
    lengths = {len(prompt.resolve_position(slice(None))) for prompt in prompts}
    return len(lengths) == 1 and len(set(map(tuple, changes))) <= 1


def build_named_columns(
    names: Mapping, prompts: list[Prompt], changes: Sequence[list[int]]
) -> list[PositionColumn]:
    """Return a column for each named position, plus one for any changed tokens they omit."""
    position_columns = build_columns(names, prompts)
    covered = np.hstack([column.positions for column in position_columns]).tolist()
    uncovered = [
        [i for i in changed if i not in covered[example_index]]
        for example_index, changed in enumerate(changes)
    ]
    *_, name = disambiguate_names([*names, "changed"])
    return (
        [*position_columns, PositionColumn(name, pad_indices(uncovered), False)]
        if any(uncovered)
        else position_columns
    )


def build_role_columns(
    prompts: list[Prompt], changes: Sequence[list[int]] = ()
) -> list[PositionColumn]:
    """Return a column for each role that occurs. Each token has exactly one role."""
    roles = [
        _assign_roles(prompt.resolve_position(slice(None)), changes[i] if any(changes) else None)
        for i, prompt in enumerate(prompts)
    ]
    by_role = {
        role: [[i for i in token_roles if token_roles[i] == role] for token_roles in roles]
        for role in _ROLES
    }
    return [
        PositionColumn(role, pad_indices(rows), False)
        for role, rows in by_role.items()
        if any(rows)
    ]


def _assign_roles(tokens: list[int], changes: list[int] | None) -> dict[int, str]:
    """Return the role of each token. Later assignments override earlier ones."""
    roles = dict.fromkeys(tokens, "middle" if changes is None else "before")
    if changes:
        roles |= {i: "after" for i in tokens if i > changes[0]}
        roles |= {i + 1: "next" for i in changes if i + 1 in roles}
    roles |= {tokens[0]: "first"} | {tokens[-1]: "last"}
    return roles | dict.fromkeys(roles.keys() & set(changes or ()), "changed")
