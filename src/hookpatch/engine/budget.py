"""The memory budget, which determines the size of microbatches and forward passes."""

import math
from dataclasses import dataclass, replace

import torch

from hookpatch.adapters.structure import ModelStructure
from hookpatch.engine.plan import Plan, PlanInputs
from hookpatch.hooks.resolved_sites import get_base_sites
from hookpatch.inputs.examples import Examples
from hookpatch.utils import compat

PASS_OVERHEAD_TOKENS = 48
"""The fixed cost of a forward pass (reading the weights), as an equivalent number of tokens."""

# On a CPU, each larger tensor is newly allocated from the operating system and causes page faults.
# The other CPU limits are multiples of this one.
_CPU_TENSOR_BYTES = 12 * 2**20
_CPU_LOGITS_FACTOR = 6
_CPU_STORE_FACTOR = 36
_CPU_GRAPH_FACTOR = 3
_CPU_BUFFER_FACTOR = 12

# The fractions of an accelerator's free memory for a pass, its logits and the stored activations.
# The rest is left for fragmentation, and for temporaries that the traced pass does not show.
_PASS_FRACTION = 0.45
_LOGITS_FRACTION = 0.12
_STORE_FRACTION = 0.28
_LOGITS_COPIES = 4  # The logits, the rows selected from them, and a metric's temporaries.
_MAX_ACTIVATION_ELEMENTS = 2**28  # Larger products are no faster.


@dataclass(frozen=True)
class MemoryDemand:
    """The memory that a task needs in addition to a plain forward pass."""

    keeps_graph: bool = False
    buffer_width: int = 0
    """The number of float32 elements that the task itself holds for each token."""
    gradient_width: int = 0
    """The number of further elements for each token that the task holds for its gradients."""


@dataclass(frozen=True)
class Budget:
    """Memory limits for one forward pass and one microbatch, as element counts."""

    structure: ModelStructure
    max_activation_elements: int
    """The maximum number of elements in the widest activation of a pass."""
    max_logit_elements: int
    """The maximum number of elements in the logits of a pass."""
    max_stored_elements: int
    """The maximum number of elements that a microbatch stores from its baseline passes."""
    max_rows: int | None
    """The maximum number of rows in a pass: the user's `batch_size`."""

    @classmethod
    def create_for_model(
        cls, structure: ModelStructure, batch_size: int | None, demand: MemoryDemand | None = None
    ) -> Budget:
        free_bytes = _measure_free_bytes(structure)
        demand = demand or MemoryDemand()
        if free_bytes is None:
            return cls._create_for_cpu(structure, batch_size, demand)
        return cls._create_for_accelerator(structure, batch_size, demand, free_bytes)

    @classmethod
    def _create_for_cpu(
        cls, structure: ModelStructure, batch_size: int | None, demand: MemoryDemand
    ) -> Budget:
        # Once glibc has freed a block this large, it reuses smaller ones and stops unmapping.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
        # With too few tokens, matrix multiplications are memory-bound, however wide the model.
        minimum = 256 * structure.max_activation_width if structure.is_transformer else 0
        elements = max(_CPU_TENSOR_BYTES // structure.wrapper.dtype.itemsize, minimum)
        limits = elements, _CPU_LOGITS_FACTOR * elements, _CPU_STORE_FACTOR * elements
        graph_factor = _CPU_GRAPH_FACTOR if demand.keeps_graph else 1
        buffer_factor = demand.buffer_width / (_CPU_BUFFER_FACTOR * structure.max_activation_width)
        return cls(structure, *limits, batch_size).divide_limits(max(graph_factor, buffer_factor))

    @classmethod
    def _create_for_accelerator(
        cls,
        structure: ModelStructure,
        batch_size: int | None,
        demand: MemoryDemand,
        free_bytes: int,
    ) -> Budget:
        """Divide `free_bytes` by the memory that each token allocated in the traced pass."""
        wrapper = structure.wrapper
        footprint = structure.footprint
        itemsize = wrapper.activation_dtype.itemsize
        # The terms of a split product take up to 1.5 times the bytes of its input.
        token_elements = footprint.peak_elements + 1.5 * structure.max_activation_width * bool(
            wrapper.term_count
        )
        token_elements += footprint.total_elements * demand.keeps_graph
        task_elements = demand.buffer_width + demand.gradient_width
        token_bytes = token_elements * itemsize + task_elements * wrapper.dtype.itemsize
        token_count = _PASS_FRACTION * free_bytes / token_bytes
        logit_bytes = _LOGITS_COPIES * wrapper.dtype.itemsize
        return cls(
            structure,
            max_activation_elements=int(
                min(_MAX_ACTIVATION_ELEMENTS, token_count * structure.max_activation_width)
            ),
            max_logit_elements=int(_LOGITS_FRACTION * free_bytes / logit_bytes),
            max_stored_elements=int(_STORE_FRACTION * free_bytes / itemsize),
            max_rows=batch_size,
        )

    def divide_limits(self, divisor: float) -> Budget:
        return replace(
            self,
            max_activation_elements=max(1, int(self.max_activation_elements / divisor)),
            max_logit_elements=max(1, int(self.max_logit_elements / divisor)),
            max_stored_elements=max(1, int(self.max_stored_elements / divisor)),
        )

    def reserve_latent_memory(self, plan: Plan) -> Budget:
        """Return a budget that leaves memory for latents, which activation stores do not hold.

        The latents of one basis must fit in `max_logit_elements`. The flags that mark changed
        latents take two bytes each, are kept for all bases, and must fit in `max_stored_elements`.
        """
        widths = [
            site.width
            for site in (*plan.resolved_sites, *plan.persistent_resolved_sites)
            if site.basis_transform
        ]
        token_count = self.max_activation_elements / self.structure.max_activation_width
        latents_fraction = token_count * max(widths, default=0) / self.max_logit_elements
        flags_fraction = token_count * sum(widths) / 2 / self.max_stored_elements
        return self.divide_limits(max(1, latents_fraction, flags_fraction))

    def halve_limits(self) -> Budget:
        return replace(self.divide_limits(2), max_rows=self.max_rows and max(1, self.max_rows // 2))

    @property
    def is_minimal(self) -> bool:
        """Whether a pass has room for less than one token, so that halving gains nothing."""
        return self.max_activation_elements < self.structure.max_activation_width

    def count_positions(self, examples: Examples, index: int = 0) -> int:
        """Return the number of positions that one example occupies in a pass."""
        lengths = (examples.get_token_count(index, decoder) or 0 for decoder in (False, True))
        return sum(lengths) or self.structure.get_sequence_length() or 1

    def get_memory_fraction(
        self, row_count: int, token_count: int, length: int, logit_row_count: int = 0
    ) -> float:
        """Return the fraction of a pass's budget that these rows, tokens and logit vectors use.

        `length` is the prompt length. For long prompts, the attention scores are the widest tensor.
        """
        width = max(self.structure.max_activation_width, self.structure.scores_per_key * length)
        return max(
            token_count * width / self.max_activation_elements,
            logit_row_count * self.structure.logits_shape[-1] / self.max_logit_elements,
            # Slightly below 1 at the limit, so that rounding does not exclude the last row.
            row_count / (self.max_rows + 1e-6) if self.max_rows else 0,
        )

    def get_dense_memory_fraction(self, row_count: int, inputs: PlanInputs, sequence: int) -> float:
        """Return `get_memory_fraction` for rows shaped like `sequence` in the model's `forward`."""
        structure = self.structure
        position_count = self.count_positions(inputs.examples, sequence)
        logit_row_count = 0 if inputs.readout_positions is None else 1
        if (
            logit_row_count
            and inputs.readout_positions is not None
            and structure.has_per_token_logits
        ):
            drops_logits = "logits_to_keep" in structure.wrapper.forward_parameters
            logit_row_count = (
                inputs.lengths[sequence] - inputs.readout_positions[sequence, 0] * drops_logits
            )
        return self.get_memory_fraction(
            row_count, row_count * position_count, position_count, row_count * logit_row_count
        )

    @property
    def max_logit_rows(self) -> int:
        """The number of full-vocabulary logit vectors that fit in a pass."""
        return max(1, self.max_logit_elements // self.structure.logits_shape[-1])

    def get_logit_slices(self, token_count: int) -> list[slice]:
        """Split `token_count` tokens into equal slices whose logits each fit in the budget."""
        size = get_chunk_size(token_count, self.max_logit_rows)
        return [slice(start, start + size) for start in range(0, token_count, size)]

    def get_decoding_batch_size(self, prompt_length: int, new_token_count: int) -> int:
        """Return how many rows, with their KV caches, can generate in one batch."""
        blocks = self.structure.get_blocks()
        cache_elements = sum(block.kv_cache_width for block in blocks) * (
            prompt_length + new_token_count
        )
        prefill_elements = 8 * prompt_length * self.structure.max_activation_width
        row_count = min(
            self.max_stored_elements // max(cache_elements, prefill_elements), self.max_logit_rows
        )
        return max(1, min(row_count, self.max_rows or row_count))

    def get_microbatch_size(self, plan: Plan, sequence: int) -> int:
        """Return how many sequences shaped like `sequence` fit in a pass and in the store."""
        if any(
            resolved_site.tensor_layout == "opaque"
            for resolved_site in (*plan.resolved_sites, *plan.persistent_resolved_sites)
        ):
            return 1  # Without a batch axis, values can be attributed only in a batch of one.
        position_count = self.count_positions(plan.target.examples, sequence)
        stored_sites = get_base_sites(plan.resolved_sites)
        stored_width = sum(
            2 * ((site.unit_count or 1) * position_count if site.has_key_axis else site.width)
            for site in stored_sites
        )
        if (
            plan.resolved_sites
            and plan.target.readout_positions is not None
            and self.structure.is_transformer
        ):
            # For both inputs, each block stores its residual stream, head outputs, keys and values.
            blocks = self.structure.get_blocks(self.structure.main_stack)
            stored_width += sum(
                2 * (2 * block.shape[-1] + block.kv_cache_width) for block in blocks
            )
        store_fraction = stored_width * position_count / self.max_stored_elements
        size = int(
            1
            / max(
                store_fraction,
                replace(self, max_rows=None).get_dense_memory_fraction(1, plan.target, sequence),
            )
        )
        return max(1, min(size, self.max_rows or size))


def _measure_free_bytes(structure: ModelStructure) -> int | None:
    """Return the least free memory of the model's accelerators on any rank, or None on a CPU."""
    wrapper = structure.wrapper
    devices = {parameter.device for parameter in wrapper.module.parameters()}
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
    if not accelerators:
        return None
    free_bytes = min(map(compat.get_free_bytes, accelerators))
    return min(wrapper.rank_group.gather_integers(free_bytes)) if wrapper.rank_group else free_bytes


def get_chunk_size(count: int, max_size: int) -> int:
    """Return the chunk size that splits `count` evenly into the fewest chunks up to `max_size`."""
    chunk_count = math.ceil(count / max_size)
    return math.ceil(count / chunk_count)
