"""The reasons for which the engine abandons an optimized executor."""

from hookpatch.adapters.structure import ModelStructure
from hookpatch.utils import compat


class UnsupportedError(Exception):
    """An executor declares that it cannot run this model or plan. The fallback is silent."""


class VerificationError(Exception):
    """An executor's result differs from the result of plain hooks."""


def can_fall_back(structure: ModelStructure, error: Exception) -> bool:
    """Whether to try a slower path after `error`.

    The ranks of a sharded model run in lockstep, so they may fall back only on errors that are
    raised on every rank.
    """
    return (
        isinstance(error, UnsupportedError | VerificationError) or not structure.wrapper.rank_group
    )


def describe_failure(subject: str, error: Exception) -> str:
    """Return the message for an unexpected failure of the optimization named by `subject`."""
    detail = str(error).strip().partition("\n")[0].removesuffix(".")
    if isinstance(error, VerificationError):
        cause = f"failed verification against plain hooks ({detail})"
    elif compat.is_out_of_memory(error):
        cause = "ran out of memory on one example"
    else:
        cause = f"raised {type(error).__name__} ({detail})"
    return f"{subject} {cause}, so a slower path computed this result."
