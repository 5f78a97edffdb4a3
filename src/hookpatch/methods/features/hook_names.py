"""Maps TransformerLens hook names, as recorded in SAELens metadata, to sites.

Some hook names refer to a module's input or output. That tensor differs from the site kind with a
similar name if a norm, a scale or a rotary embedding lies between them, so these names are resolved
from the trace.
"""

import re

from hookpatch.adapters.blocks import Block, Branch, is_norm, is_projection
from hookpatch.adapters.structure import ModelStructure
from hookpatch.adapters.trace import ALIAS_FUNCTIONS, Call
from hookpatch.errors import SiteError
from hookpatch.hooks.sites import Site

# Each key is the part of a hook name after "blocks.<layer>.".
_KIND_BY_HOOK_NAME = {
    **{f"hook_{kind}": kind for kind in ("resid_pre", "resid_mid", "resid_post")},
    **{f"hook_{kind}": kind for kind in ("attn_out", "mlp_in", "mlp_out")},
    "hook_in": "resid_pre",
    "hook_out": "resid_post",
    "attn.hook_rot_q": "q",
    "attn.hook_rot_k": "k",
    "attn.hook_z": "head",
    "attn.hook_result": "head_out",
    "mlp.hook_post": "neuron",
}
_MODULE_HOOK = re.compile(r"(attn|mlp)\.hook_(in|out)")
_PROJECTION_HOOK = re.compile(r"attn\.hook_([qkv])")
_RESHAPE_FUNCTIONS = ALIAS_FUNCTIONS | {
    "split",
    "chunk",
    "unbind",
    "transpose",
    "permute",
    "__getitem__",
}


def find_hook_site(structure: ModelStructure, name: str, head: int | None = None) -> Site | None:
    """Return the site for the TransformerLens hook `name`, or None if the name is unknown."""
    if name == "hook_embed":
        return Site("embed")
    if not (match := re.fullmatch(r"blocks\.(\d+)\.(.+)", name)):
        return None
    layer = int(match[1])
    hook = match[2]
    if hook in _KIND_BY_HOOK_NAME:
        return Site(_KIND_BY_HOOK_NAME[hook], layer, head=head)
    if hook_match := _PROJECTION_HOOK.fullmatch(hook):
        return _find_projection_site(structure, Site(hook_match[1], layer, head=head))
    if hook_match := _MODULE_HOOK.fullmatch(hook):
        return _find_module_site(
            structure, Site(f"{hook_match[1]}_out", layer), is_input=hook_match[2] == "in"
        )
    return None


def _get_block(structure: ModelStructure, site: Site) -> Block:
    """Return the block of the single-layer `site`. Raise `SiteError` if the block lacks it."""
    [resolved_site] = structure.resolve_site(site)
    return structure.get_blocks()[resolved_site.block or 0]


def _find_module_site(structure: ModelStructure, branch_site: Site, is_input: bool) -> Site:
    """Return the input or the output of the module that computes a branch."""
    block = _get_block(structure, branch_site)
    is_mlp = branch_site.kind == "mlp_out"
    branch = (
        block.mlp_branches[0] if is_mlp else block.find_attention_branch(block.attention_nodes[0])
    )
    calls = [call for call in block.call.children if branch and _is_branch_module(call, branch)]
    if not branch or not calls:
        raise SiteError(f"No module of its block computes {branch_site!r}.")
    return Site(path=calls[0 if is_input else -1].path, input=is_input)


def _is_branch_module(call: Call, branch: Branch) -> bool:
    has_weights = next(call.module.parameters(), None) is not None
    return (
        has_weights
        and not is_norm(call)
        and any(call.is_active_at(n.timestamp) for n in branch.nodes)
    )


def _find_projection_site(structure: ModelStructure, site: Site) -> Site:
    """Return the site of q, k or v as its projection outputs it, before any norm or rotation."""
    block = _get_block(structure, site)
    [resolved_site] = structure.resolve_site(site)
    argument = block.attention_nodes[0].arguments["qkv".index(str(site.kind))]
    assert argument is not None
    nodes = argument.find_ancestors(lambda node: block.call.is_active_at(node.timestamp))
    projections = [
        call for call in block.call.find_outermost_calls(is_projection) if call.output in nodes
    ]
    if not projections:
        raise SiteError(f"No linear layer of its block computes {site!r}.")
    projection = projections[-1]
    if all(
        node.function in _RESHAPE_FUNCTIONS for node in nodes if node.timestamp > projection.end
    ):
        return site
    if (projection.output_shape or (0,))[-1] != resolved_site.width:
        raise SiteError(
            f"TransformerLens's hook_{site.kind} comes before the rotary embedding, where this "
            f"model holds it only within {projection.path!r}. Give site= with that path, and "
            "with neuron= for its columns."
        )
    head_dim = resolved_site.width // (resolved_site.unit_count or 1)
    heads = resolved_site.resolve_unit_indices(site)
    columns = heads and [head * head_dim + i for head in heads for i in range(head_dim)]
    return Site(path=projection.path, neuron=columns)
