"""Splits sequences into microbatches that can run together and fit in memory."""

from collections.abc import Callable, Hashable, Iterable, Iterator

from hookpatch.engine.budget import Budget, get_chunk_size
from hookpatch.engine.plan import Plan
from hookpatch.inputs.examples import group_indices
from hookpatch.utils import compat


def sort_longest_first(plan: Plan, sequences: Iterable[int], budget: Budget) -> list[int]:
    return sorted(
        sequences, key=lambda sequence: -budget.count_positions(plan.target.examples, sequence)
    )


def group_compatible_sequences(
    plan: Plan, sequences: Iterable[int], budget: Budget, mix_lengths: bool
) -> list[list[int]]:
    """Return lists of sequences that may share a microbatch.

    The longest come first, because optimized executors are most likely to fail on them.
    """

    def get_shape_key(sequence: int) -> Hashable:
        if mix_lengths and sequence not in plan.alignments:
            return None
        # Aligned prompts must end at the same position, whatever forced answers follow them.
        aligned_length = len(plan.alignments.get(sequence, ()))
        return aligned_length, *(inputs.examples.get_shapes(sequence) for inputs in plan.all_inputs)

    order = sort_longest_first(plan, sequences, budget)
    return [[order[i] for i in indices] for indices in group_indices(map(get_shape_key, order))]


def run_in_batches[Result](
    index_lists: Iterable[list[int]],
    budget: Budget,
    get_max_size: Callable[[Budget, int], int],
    process_batch: Callable[[list[int], Budget], Result],
) -> Iterator[Result]:
    """Split each of `index_lists` into batches, and yield the result of `process_batch` for each.

    `get_max_size` returns the maximum size of a batch that begins with a given index. After an
    out-of-memory error, the budget is halved and the batch is retried.
    """
    for pending in index_lists:
        while pending:
            batch = pending[: get_chunk_size(len(pending), get_max_size(budget, pending[0]))]
            try:
                result = process_batch(batch, budget)
            except RuntimeError as error:
                # One rank cannot retry alone, as the others are inside a collective operation.
                can_retry = not budget.is_minimal and not budget.structure.wrapper.rank_group
                if not (compat.is_out_of_memory(error) and can_retry):
                    raise
                budget = budget.halve_limits()
            else:
                yield result
                pending = pending[len(batch) :]
