"""`Layer` describes the readers and writers of one transformer block for edge patching."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hookpatch.adapters.blocks import Block
from hookpatch.adapters.derived import get_effective_weight
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.methods.circuits.readers import Projection

type ActivationReader = Callable[[ResolvedSite], Tensor]


@dataclass(frozen=True, eq=False)
class Layer:
    block: Block
    resolved_sites: dict[str, ResolvedSite]
    norm: nn.Module | None
    projections: list[Projection]
    is_rescaled: bool
    """Whether a norm or a scale lies between the output projection and the residual stream."""
    has_edited_terms: bool = False
    """Whether a persistent edit changes the heads' terms after the output projection."""

    @property
    def writer_resolved_sites(self) -> list[ResolvedSite]:
        head_kind = "head_out" if self.has_edited_terms else "head"
        kinds = (
            (head_kind, "projected", "attn_out", "mlp_out")
            if self.is_rescaled
            else (head_kind, "mlp_out")
        )
        return [self.resolved_sites[kind] for kind in kinds]

    def apply_norm(self, states: Tensor, like: Tensor) -> Tensor:
        """Apply the pre-attention norm to `states`, with the dtype and device of `like`."""
        return (self.norm.forward(states.to(like)) if self.norm else states).to(like)

    def compute_head_terms(self, read_activation: ActivationReader) -> Tensor:
        """Return each head's residual stream term, `[head, token, d]`, up to a constant."""
        terms = self._project_heads(
            read_activation(self.writer_resolved_sites[0]).flatten(0, 1).transpose(0, 1)
        ).float()
        if not self.is_rescaled:
            return terms
        # Split the projection's bias equally among the heads, then scale them as their sum was.
        total, scaled = (
            read_activation(resolved_site).flatten(0, 1).float()
            for resolved_site in self.writer_resolved_sites[1:3]
        )
        terms = terms + (total - terms.sum(0)) / len(terms)
        return terms * (scaled / total.where(total != 0, 1))

    def _project_heads(self, heads: Tensor) -> Tensor:
        if self.has_edited_terms:
            return heads
        assert self.block.output_projection is not None
        weight = get_effective_weight(
            self.block.output_projection.module, heads.transpose(0, 1).flatten(1)
        )
        weight = weight.detach()
        return torch.bmm(heads.to(weight), weight.unflatten(0, heads.shape[::2]))
