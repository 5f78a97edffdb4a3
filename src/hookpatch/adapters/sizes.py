"""The dimensions of a transformer, derived from its trace."""

from contextlib import suppress
from typing import NamedTuple

from hookpatch.adapters.structure import ModelStructure
from hookpatch.errors import SiteError
from hookpatch.hooks.sites import Site


class Sizes(NamedTuple):
    """Model dimensions. A field is None if the model lacks the site or it varies across layers."""

    layers: int
    heads: int | None
    kv_heads: int | None
    d_model: int
    d_head: int | None
    d_mlp: int | None
    vocabulary: int | None


def get_sizes(structure: ModelStructure) -> Sizes:
    stack = structure.main_stack
    blocks = structure.get_blocks(stack)
    structure.validate_site_kinds([Site(kind, stack=stack) for kind in ("head", "k", "neuron")])

    def get_size(kind: str, of_one_unit: bool = False) -> int | None:
        distinct_sizes = set()
        with suppress(SiteError):
            for resolved_site in structure.resolve_site(Site(kind, stack=stack)):
                distinct_sizes.add(
                    resolved_site.width // (resolved_site.unit_count or 1)
                    if of_one_unit
                    else resolved_site.unit_count
                )
        return distinct_sizes.pop() if len(distinct_sizes) == 1 else None

    return Sizes(
        layers=len(blocks),
        heads=get_size("head"),
        kv_heads=get_size("k"),
        d_model=blocks[0].shape[-1],
        d_head=get_size("head", of_one_unit=True),
        d_mlp=get_size("neuron"),
        vocabulary=structure.wrapper.vocab_size,
    )
