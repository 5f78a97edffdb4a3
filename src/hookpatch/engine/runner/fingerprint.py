"""Digests of everything that a result depends on, so that results of different tasks never mix."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from hookpatch import __version__
from hookpatch.adapters.wrapper import ModelWrapper
from hookpatch.engine.plan import Plan
from hookpatch.hooks.edits import Edit
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.state import get_user_hooks, is_attribute_patched
from hookpatch.hooks.undo_log import cache_per_call
from hookpatch.inputs.examples import Examples
from hookpatch.metrics.scorer import LogitReadout, Scorer
from hookpatch.utils import compat
from hookpatch.utils.contents import get_custom_attributes, iter_contents

_BYTES_PER_TRANSFER = 2**26


def compute_digest(*parts: Any) -> str:
    """Return a hash of nested sequences and iterators of tensors, arrays and printable values."""
    hasher = xxhash.xxh3_128(__version__.encode())

    def update_hash(part: Any) -> None:
        if compat.is_dtensor(part):
            # A DTensor is one of the model's weights, which have a separate digest.
            update_hash(tuple(part.shape))
        elif isinstance(part, Tensor):
            hasher.update(f"{part.dtype}{part.shape}".encode())
            for chunk in _get_byte_chunks(part):
                hasher.update(chunk)
        elif isinstance(part, np.ndarray):
            update_hash(
                torch.tensor(part.copy(), device="cpu")
                if part.dtype.kind in "biuf"
                else part.tolist()
            )
        elif isinstance(part, list | tuple | Iterator):
            for item in part:
                update_hash(item)
            hasher.update(b";")
        else:
            hasher.update(f"{part!r},".encode())

    update_hash(parts)
    return hasher.hexdigest()


def _get_byte_chunks(tensor: Tensor) -> Iterator[memoryview]:
    """Yield the bytes of `tensor` on the host, in chunks that bound the memory of a transfer."""
    if not tensor.is_meta:
        as_bytes = tensor.detach().contiguous().flatten().view(torch.uint8)
        yield from (chunk.cpu().numpy().data for chunk in as_bytes.split(_BYTES_PER_TRANSFER))


def convert_to_integer(hex_digest: str) -> int:
    """Return a prefix of `hex_digest` as an integer that fits in int64."""
    return int(hex_digest[:15], 16)


@cache_per_call
def digest_weights(wrapper: ModelWrapper) -> str:
    """Return a digest of all weights, those on the other ranks of a sharded model included."""
    local_digest = compute_digest(_describe_weights(wrapper))
    if rank_group := wrapper.rank_group:
        return compute_digest(rank_group.gather_integers(convert_to_integer(local_digest)))
    return local_digest


@cache_per_call
def digest_code(wrapper: ModelWrapper) -> str:
    return compute_digest(_describe_code(wrapper))


def _describe_weights(wrapper: ModelWrapper) -> Iterator[Any]:
    """Yield each parameter and buffer with its name. A tied weight is yielded once."""
    yield type(wrapper.base_model).__name__
    # Such a model overwrites its rotary frequencies as it runs, from a copy that stays fixed.
    rewrites_frequencies = wrapper.is_rope_rescaled_at(math.inf)
    seen: set[nn.Parameter] = set()
    for path, module in wrapper.module.named_modules():
        parameters = dict(module.named_parameters(recurse=False))
        with compat.load_offloaded_weights(module):
            named_tensors = [
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ]
            for name, weight in named_tensors:
                is_rewritten = rewrites_frequencies and compat.is_dynamic_frequency_buffer(name)
                is_tied = name in parameters and parameters[name] in seen
                if not (is_rewritten or is_tied):
                    yield path, name, [stored.data for stored in compat.get_storage_tensors(weight)]
        seen.update(parameters.values())


def _describe_code(wrapper: ModelWrapper) -> Iterator[Any]:
    """Yield everything other than the weights that determines what a model computes.

    This covers its config, attributes, code and hooks.
    """
    modules = list(wrapper.module.modules())
    config = wrapper.config
    seen = {id(part): part for part in (*modules, *wrapper.module.parameters())}
    yield wrapper.get_config_value(compat.ATTENTION_IMPLEMENTATION)
    yield iter_contents(getattr(config, "to_dict", lambda: config)(), seen)
    for module in modules:
        settings = {
            name: value
            for name, value in get_custom_attributes(module).items()
            if _is_setting(module, name, value) and not is_attribute_patched(module, name)
        }
        yield iter_contents([type(module).forward, settings, get_user_hooks(module)], seen)


def _is_setting(module: nn.Module, name: str, value: Any) -> bool:
    """Whether an attribute may affect the output. A library's private attributes are caches."""
    is_library_module = type(module).__module__.partition(".")[0] in ("torch", "transformers")
    is_data = isinstance(value, int | float | str | Tensor)
    return not name.startswith("_") or (is_data and not is_library_module)


def describe_examples(examples: Examples) -> Iterator[Any]:
    yield from (sorted(item.items()) for item in [*examples.items, examples.shared])


def describe_plan(plan: Plan) -> Iterator[Any]:
    digests_by_id: dict[int, str] = {}

    def get_cached_digest(part: Any) -> str:
        """Return a cached digest of the content, so that functions with the same name differ."""
        if id(part) not in digests_by_id:
            hashed_content = (
                [repr(part.site), part.site.basis] if isinstance(part, ResolvedSite) else part
            )
            digests_by_id[id(part)] = compute_digest(iter_contents(hashed_content, {}))
        return digests_by_id[id(part)]

    def describe_edits(edits: Sequence[Edit] | None) -> Iterator[str]:
        for resolved_site, value, units, positions, in_answer, keys in edits or ():
            yield (
                f"{get_cached_digest(resolved_site)} {get_cached_digest(value)} {units} "
                f"{get_cached_digest(positions)} {in_answer} {get_cached_digest(keys)}"
            )

    for inputs in plan.all_inputs:
        yield describe_examples(inputs.examples), inputs.readout_positions, inputs.prompt_lengths
        yield describe_edits(inputs.persistent_edits), map(get_cached_digest, inputs.recorded_sites)
    yield plan.is_source_clean, sorted(plan.alignments.items()), plan.selected_sequences
    yield from (map(describe_edits, cell) for cell in plan.cells)
    if plan.scorer:
        yield _describe_scorer(plan.scorer, plan)


def _describe_scorer(scorer: Scorer, plan: Plan) -> Iterator[Any]:
    """Yield a scorer's contents and its scores on fixed logits, since it may be any function."""
    yield (
        scorer.name,
        scorer.answers,
        scorer.foils,
        scorer.uses_unedited,
        iter_contents(scorer.score, {}),
    )
    shape = plan.structure.logits_shape[1 + plan.structure.has_per_token_logits :] or (1,)
    fixed_logits = torch.randn(
        2, 1, *shape, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    for sequences in torch.arange(len(plan), device="cpu").split(64):
        logits, clean_logits = fixed_logits.to(plan.structure.wrapper.device).expand(
            -1, len(sequences), *shape
        )
        yield scorer.score(
            LogitReadout(logits.clone(), sequences, 0 * sequences, clean_logits.clone)
        ).half()
