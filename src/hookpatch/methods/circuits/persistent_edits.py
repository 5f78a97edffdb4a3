"""Makes persistent edits and user hooks compatible with edge patching, or rejects them.

An edge carries the output of a head or an MLP directly to a layer that reads the residual stream.
An edit inside a head or an MLP is included in that output. Edges would bypass a residual edit.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from hookpatch.adapters.structure import ModelStructure
from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.engine import PlanInputs
from hookpatch.errors import SiteError
from hookpatch.hooks.edits import Edit, EditValue, TokenIndices
from hookpatch.hooks.state import get_user_hooks
from hookpatch.methods.circuits.layer import Layer


def adapt_persistent_edits(
    inputs: PlanInputs, layers: list[Layer], structure: ModelStructure
) -> PlanInputs:
    """Return `inputs` with each persistent edit placed inside a writer, or raise `SiteError`."""
    for call in structure.trace.root.iter_calls():
        for after, order in ((False, call.start), (True, call.end)):
            is_hooked = get_user_hooks(call.module, after)
            if is_hooked and (
                _is_in_residual_stream(order, layers) or _find_projected_layer(order, layers)
            ):
                raise SiteError(f"they would bypass your hook on {call.path}")
    return replace(
        inputs,
        persistent_edits=tuple(
            _move_edit_into_writer(edit, layers) for edit in inputs.persistent_edits
        ),
    )


def _is_in_residual_stream(order: int, layers: list[Layer]) -> bool:
    """Whether the trace index `order` lies between the writers and the readers of their edges."""
    for layer in layers:
        block = layer.block
        resolved_sites = layer.resolved_sites
        projections = [projection.call for projection in layer.projections]
        is_read = block.call.start <= order <= projections[0].start
        is_read |= any(call.start <= order < call.end for call in projections)
        is_read |= (
            resolved_sites["attn_out"].trace_order <= order <= resolved_sites["mlp_in"].trace_order
        )
        if is_read or order == block.call.end or order == resolved_sites["mlp_in"].trace_order:
            return order != layers[0].block.call.start  # The first block's input is a writer.
    return False


def _find_projected_layer(order: int, layers: list[Layer]) -> Layer | None:
    """Return the layer whose heads are projected but not yet added to the stream at `order`."""
    for layer in layers:
        attention = layer.block.attention_call
        projection = layer.block.output_projection
        assert projection is not None
        end = min(
            layer.resolved_sites["attn_out"].trace_order, layer.resolved_sites["mlp_in"].trace_order
        )
        if projection.start < order <= max(attention.end, projection.end, end - 1):
            return layer
    return None


def _move_edit_into_writer(edit: Edit, layers: list[Layer]) -> Edit:
    resolved_site = edit.resolved_site
    kind = edit.resolved_site.site.kind
    if kind in ("head_out", "mlp_out"):
        return edit
    layer = (
        layers[resolved_site.block or 0]
        if kind == "attn_out"
        else _find_projected_layer(resolved_site.trace_order, layers)
    )
    if kind == "resid_mid" or (
        layer is None and _is_in_residual_stream(resolved_site.trace_order, layers)
    ):
        raise SiteError(
            f"they would bypass the patch of {resolved_site.site!r}, which edits the stream"
        )
    if layer is None:
        return edit
    projection = layer.block.output_projection
    assert projection is not None
    if (
        layer.is_rescaled
        or edit.units
        or resolved_site.basis_transform
        or resolved_site.trace_order < projection.end
    ):
        raise SiteError(
            f"the patch of {resolved_site.site!r} cannot be divided among heads; use 'head_out'"
        )
    value = _PerHeadValue(
        edit.value, projection.module, layer.resolved_sites["head"].width, repr(resolved_site.site)
    )
    return edit._replace(resolved_site=layer.resolved_sites["head_out"], value=value)


@dataclass(frozen=True, eq=False)
class _PerHeadValue:
    """Converts an edit of the whole attention output to an edit of each head's term.

    An affine f satisfies f(bias + sum of terms) = f(bias) + sum of (f(term) - f(0)). So each head
    takes its own summand, plus an equal fraction of the change that f makes to the bias.
    """

    attention_value: EditValue
    projection: nn.Module
    width: int
    site: str

    def __call__(self, terms: Tensor, tokens: TokenIndices) -> Tensor:
        def apply_edit(values: Tensor) -> Tensor:
            return self.attention_value(values.clone(), tokens).to(terms).expand_as(values)

        zero = torch.zeros_like(terms[:, :, 0])
        bias = zero + self.projection.forward(terms.new_zeros(1, 1, self.width))
        shift = (apply_edit(bias) - bias) / terms.shape[2] - apply_edit(zero)
        edited_terms = torch.stack([apply_edit(term) + shift for term in terms.unbind(2)], dim=2)
        total = bias + edited_terms.sum(2)
        expected = apply_edit(bias + terms.sum(2))
        if not is_within_tolerance(
            (total + terms.sum(2))[None], (expected + terms.sum(2))[None], terms.dtype
        ):
            raise SiteError(
                f"Edges are refused: the patch of {self.site} is not affine, so it cannot be "
                "decomposed by head. Patch 'head' or 'head_out' instead."
            )
        return edited_terms
