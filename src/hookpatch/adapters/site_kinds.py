"""Builds the resolved site of each site kind in a block, or raises `SiteError` with the reason."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import nn

from hookpatch.adapters.attention import AttentionPart
from hookpatch.adapters.blocks import Block, Branch, is_norm
from hookpatch.adapters.derived import HeadTerms, SharedNormInput, SoftmaxPart
from hookpatch.adapters.trace import Call, TraceNode
from hookpatch.errors import SiteError
from hookpatch.hooks.hook_points import HookPoint, ModuleInput, ModuleOutput
from hookpatch.hooks.resolved_sites import ResolvedSite, TensorLayout
from hookpatch.hooks.sites import Site


class MissingComponentError(SiteError):
    """The layer lacks this component, such as heads in a state-space layer. Sweeps skip it."""


@dataclass
class SiteResolver:
    """Resolves `site` in `block`. Each site kind has a `resolve_<kind>` method."""

    block: Block
    site: Site

    def resolve_site(self) -> ResolvedSite:
        resolvers_by_kind: dict[str, Callable[[], ResolvedSite]] = {
            "resid_pre": self.resolve_resid_pre,
            "resid_mid": self.resolve_resid_mid,
            "resid_post": self.resolve_resid_post,
            "attn_out": self.resolve_attn_out,
            "mixer_out": self.resolve_mixer_out,
            "mlp_in": self.resolve_mlp_in,
            "mlp_out": self.resolve_mlp_out,
            "neuron": self.resolve_neuron,
            "head": self.resolve_head,
            "head_out": self.resolve_head_out,
            "q": self.resolve_q,
            "k": self.resolve_k,
            "v": self.resolve_v,
            "attn_scores": self.resolve_attn_scores,
            "pattern": self.resolve_pattern,
        }
        return resolvers_by_kind[str(self.site.kind)]()

    def resolve_resid_pre(self) -> ResolvedSite:
        return self._resolve_input(self.block.call)

    def resolve_resid_post(self) -> ResolvedSite:
        return self._resolve_output(self.block.call)

    def resolve_resid_mid(self) -> ResolvedSite:
        block = self.block
        mlp_input = block.find_branch_input(self._get_mlp_branch())
        if mlp_input is None:
            raise SiteError("its MLP does not read one state of the stream")
        first_branch = block.branches[0]
        if mlp_input.timestamp < first_branch.sum_node.timestamp:
            raise MissingComponentError("no branch is added to the stream before the MLP reads it")
        norms = [call for call in mlp_input.origin.returned_by if is_norm(call)]
        if norms:
            return self._resolve_output(norms[0])
        return self._build_resolved_site(
            mlp_input.origin.get_operand(None), mlp_input.origin.shape, mlp_input.origin.timestamp
        )

    def resolve_attn_out(self) -> ResolvedSite:
        node = self._get_attention_node()
        branch = self.block.find_attention_branch(node)
        projection = self.block.find_output_projection(node)
        if branch is None or (projection and branch.find_last_projection() is not projection):
            raise SiteError("attention's output is not simply added to the stream")
        return self.resolve_branch_term(branch)

    def resolve_mixer_out(self) -> ResolvedSite:
        branches = self.block.mixer_branches
        if not branches:
            raise MissingComponentError(
                "it mixes tokens by no recurrence, convolution or linear attention"
            )
        if len(branches) > 1:
            raise SiteError(f"{len(branches)} branches of a block could be its token mixer")
        return self.resolve_branch_term(branches[0])

    def resolve_mlp_out(self) -> ResolvedSite:
        return self.resolve_branch_term(self._get_mlp_branch())

    def resolve_mlp_in(self) -> ResolvedSite:
        block = self.block
        branch = self._get_mlp_branch()
        stream = block.find_branch_input(branch)
        reader = stream and block.find_reader(stream, branch.nodes)
        if not reader:
            raise SiteError("its MLP does not read the stream through one module")
        other_branch_nodes = {
            node for other in block.branches if other is not branch for node in other.nodes
        }
        if reader.output is None or reader.output not in other_branch_nodes:
            return self._resolve_input(reader)
        mlp = block.find_reader(
            reader.output, [n for n in branch.nodes if n not in other_branch_nodes]
        )
        if mlp is None or not is_norm(reader):
            raise SiteError("its MLP shares more than a norm with attention")
        point = SharedNormInput(reader.module, mlp.module)
        return self._build_resolved_site(point, reader.input_shape, reader.start)

    def resolve_neuron(self) -> ResolvedSite:
        projection = self._get_mlp_branch().find_last_projection()
        if projection is None or projection.input_shape is None:
            raise MissingComponentError(
                "its MLP has no single last projection, as in a mixture of experts"
            )
        return replace(self._resolve_input(projection), unit_count=projection.input_shape[-1])

    def resolve_head(self) -> ResolvedSite:
        projection = self.get_output_projection()
        head_count = self._get_head_count()
        if projection.input_shape is None or projection.input_shape[-1] % head_count:
            raise SiteError(
                f"the input of {projection.path} does not divide into {head_count} heads"
            )
        return replace(
            self._resolve_input(projection), unit_count=head_count, has_concatenated_heads=True
        )

    def resolve_head_out(self) -> ResolvedSite:
        head = self.resolve_head()
        point = HeadTerms(self.get_output_projection().module, self._get_head_count())
        return replace(
            head,
            point=point,
            has_concatenated_heads=False,
            width=point.head_count * self.block.shape[-1],
        )

    def resolve_q(self) -> ResolvedSite:
        return self._resolve_attention_input(0)

    def resolve_k(self) -> ResolvedSite:
        return self._resolve_attention_input(1)

    def resolve_v(self) -> ResolvedSite:
        return self._resolve_attention_input(2)

    def resolve_attn_scores(self) -> ResolvedSite:
        resolved_site = self._resolve_attention_matrix("scores")
        if not isinstance(resolved_site.point, AttentionPart):
            return resolved_site
        return replace(
            resolved_site,
            key_bias=replace(
                resolved_site, point=self._get_attention_hook_point("key_bias"), unit_count=1
            ),
        )

    def resolve_pattern(self) -> ResolvedSite:
        return self._resolve_attention_matrix("pattern")

    def _resolve_attention_matrix(self, part: str) -> ResolvedSite:
        node = self._get_attention_node()
        if node.function not in ("attention", "softmax"):
            raise SiteError("its attention never computes a pattern that can be reached")
        is_dispatched = node.function == "attention"
        point = (
            self._get_attention_hook_point(part)
            if is_dispatched
            else SoftmaxPart(node.get_operand(None), part)
        )
        return ResolvedSite(
            self.site,
            point,
            "heads_first",
            self._get_head_count(),
            trace_order=node.timestamp,
            has_key_axis=True,
        )

    def resolve_attention_output(self) -> ResolvedSite | None:
        """Return the earliest site with separate per-head outputs, used to validate "head"."""
        node = self._get_attention_node()
        if node.function == "attention":
            return ResolvedSite(
                self.site,
                self._get_attention_hook_point("output"),
                unit_count=self._get_head_count(),
            )
        if node.function in ("softmax", "scaled_dot_product_attention"):
            return ResolvedSite(
                self.site, node.get_operand(None), "heads_first", self._get_head_count()
            )
        return None

    def get_writer_projection(self) -> tuple[nn.Module, bool]:
        """Return the projection that reads the heads or neurons, and whether a scale follows it."""
        is_mlp = self.site.kind == "neuron"
        branch = (
            self._get_mlp_branch()
            if is_mlp
            else self.block.find_attention_branch(self._get_attention_node())
        )
        projection = branch and branch.find_last_projection()
        assert branch and projection and projection.output
        if any(
            node.function == "layer_norm" and node.timestamp > projection.end
            for node in branch.nodes
        ):
            raise SiteError(
                "a norm centres the branch's output, so it cannot be decomposed into additive terms"
            )
        return projection.module, branch.term.origin is not projection.output.origin

    def get_output_projection(self) -> Call:
        node = self._get_attention_node()
        projection = self.block.find_output_projection(node)
        if projection is None or node.function == "multi_head_attention_forward":
            raise SiteError("its attention calls no output projection as a module")
        return projection

    def _get_attention_node(self) -> TraceNode:
        nodes = self.block.attention_nodes
        expected_count = 2 if self.site.stack in ("decoder", "cross") else 1
        if not nodes:
            raise MissingComponentError("it has no softmax attention")
        if len(nodes) != expected_count:
            raise SiteError(f"it attends {len(nodes)} times in a block")
        return nodes[1 if self.site.stack == "cross" else 0]

    def _get_head_count(self) -> int:
        node = self._get_attention_node()
        (row_count, sequence_length, _) = self.block.shape
        if self.block.layout.heads:
            return self.block.layout.heads
        if node.function not in ("attention", "softmax", "scaled_dot_product_attention"):
            raise SiteError("its heads cannot be counted; give hp.Layout(heads=...)")
        return math.prod(node.shape[:-1]) // (row_count * sequence_length)

    def _get_attention_hook_point(self, part: str) -> HookPoint:
        owner = self._get_attention_node().owner
        assert owner is not None
        return AttentionPart(owner.module, part)

    def _resolve_attention_input(self, argument_index: int) -> ResolvedSite:
        node = self._get_attention_node()
        if node.function not in ("attention", "scaled_dot_product_attention"):
            raise SiteError("it does not pass q, k and v to an attention function")
        operand = node.arguments[argument_index] if len(node.arguments) > argument_index else None
        queries = node.arguments[0] if node.arguments else None
        if (
            not operand
            or not queries
            or len(operand.shape) != 4
            or operand.shape[0] != self._row_count
        ):
            raise SiteError("its q, k and v are not [example, head, pos, d_head]")
        from_encoder = self.site.stack == "cross" and argument_index > 0
        if operand.shape[2] != self.block.shape[1] and not from_encoder:
            raise SiteError("its attention sees other positions than the stream's")
        point = (
            self._get_attention_hook_point("qkv"[argument_index])
            if node.function == "attention"
            else node.get_operand(argument_index)
        )
        _, head_count, _, head_width = operand.shape
        return ResolvedSite(
            self.site,
            point,
            "heads_first",
            head_count,
            trace_order=node.timestamp,
            width=head_count * head_width,
        )

    def _get_mlp_branch(self) -> Branch:
        if self.site.stack == "cross":
            raise SiteError("cross-attention has none; use stack='decoder'")
        if not self.block.stream:
            raise SiteError("its blocks are not a stream plus added branches")
        branches = self.block.mlp_branches
        if not branches:
            raise MissingComponentError("it adds no MLP to the stream")
        if len(branches) > 1:
            raise SiteError(f"{len(branches)} branches of a block could be its MLP")
        if branches[0].is_gated:
            raise SiteError("its MLP's output is gated before it is added to the stream")
        return branches[0]

    @property
    def _row_count(self) -> int:
        return self.block.shape[0]

    def resolve_branch_term(self, branch: Branch) -> ResolvedSite:
        return self._build_resolved_site(
            branch.sum_node.get_operand(branch.argument_index),
            branch.term.shape,
            branch.sum_node.timestamp,
        )

    def _resolve_input(self, call: Call) -> ResolvedSite:
        return self._build_resolved_site(ModuleInput(call.module), call.input_shape, call.start)

    def _resolve_output(self, call: Call) -> ResolvedSite:
        return self._build_resolved_site(ModuleOutput(call.module), call.output_shape, call.end)

    def _build_resolved_site(
        self, point: HookPoint, shape: tuple[int, ...] | None, order: int
    ) -> ResolvedSite:
        row_count, sequence_length, _ = self.block.shape
        if shape is None or shape[:-1] not in (
            (row_count, sequence_length),
            (row_count * sequence_length,),
        ):
            raise SiteError(f"its tensor of shape {shape} is not one vector for each token")
        form: TensorLayout = "tokens" if len(shape) == 3 else "flat"
        return ResolvedSite(self.site, point, form, trace_order=order, width=shape[-1])
