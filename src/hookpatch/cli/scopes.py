"""The commands `hookpatch scope` and `hookpatch lens`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import hookpatch as hp
from hookpatch.cli.options import (
    JobOptions,
    ModelOptions,
    make_option,
    parse_int_list,
    with_option_groups,
)
from hookpatch.errors import InputError

MappingOption = Annotated[
    Path | None, make_option("mapping", "A saved hp.Affine to map the states with.")
]
_DESCRIPTION_PROMPT = "Peru: Country in the Andes, Mozart: Austrian composer, Oak: Kind of tree, x"
"""A few-shot target prompt that elicits a description of the patched state.

The state is patched in at an early layer, so that many layers process it.
"""


@with_option_groups
def scope(
    source: Annotated[str, typer.Argument(help="The prompt to read a state from.")],
    model: ModelOptions,
    job: JobOptions,
    target: Annotated[
        str | None,
        typer.Argument(help="The prompt to write it into. [default: one that asks to describe it]"),
    ] = None,
    source_layer: Annotated[
        str | None, make_option("source_layer", "Such as 0,3,8-11. [default: all]")
    ] = None,
    target_layer: Annotated[
        str | None, make_option("target_layer", "[default: the source's]")
    ] = None,
    source_pos: Annotated[
        str, make_option("source_pos", "A token index, or text in the source.")
    ] = "-1",
    target_pos: Annotated[
        str | None, make_option("target_pos", "A token index, or text in the target.")
    ] = None,
    target_model: Annotated[
        str | None, make_option("target_model", "[default: the same model]")
    ] = None,
    mapping: MappingOption = None,
    max_new_tokens: Annotated[
        int, make_option("max_new_tokens", "How many tokens to generate.", min=1)
    ] = 10,
    contains: Annotated[
        str | None,
        make_option("contains", "Count and plot the continuations that contain this text."),
    ] = None,
) -> None:
    """Patch a hidden state into another prompt, and generate text to decode it."""
    source_layers = parse_int_list("--source-layer", source_layer)
    target_layers: Any = parse_int_list("--target-layer", target_layer)
    if not (job.is_reporting_rank or model.tensor_parallel):
        return
    job.check_writable()
    # Patching a state back into its own prompt, layer and position would have no effect.
    if target is None and not (target_layer or target_pos or target_model or mapping):
        target = _DESCRIPTION_PROMPT
        target_layers = 0
    result = hp.patchscope(
        model.load_model(),
        source,
        target,
        source_layer=source_layers or slice(None),
        target_layer=target_layers,
        source_pos=_parse_position(source_pos),
        target_pos=target_pos and _parse_position(target_pos),
        f=_load_mapping(mapping),
        target_model=target_model and model.load_model(target_model),
        max_new_tokens=max_new_tokens,
        batch_size=job.batch_size,
    )
    lines = [f"The target is {target!r}, after layer 0."] * (target is _DESCRIPTION_PROMPT) + [
        str(result)
    ]
    if contains:
        matches = result.contains(contains)
        lines.append(f"{int(matches.sum())} of {matches.size} hold {contains!r}.")
    job.write_result(
        "scope", result, result.plot(contains or None), "\n".join(lines), contains=contains or None
    )


@with_option_groups
def lens(
    prompt: Annotated[str, typer.Argument(help="The prompt to analyse.")],
    model: ModelOptions,
    job: JobOptions,
    token: Annotated[
        str | None, make_option("token", "Follow this token at the last position.")
    ] = None,
    mapping: MappingOption = None,
) -> None:
    """Show what the model would predict after each layer, at each position."""
    if not (job.is_reporting_rank or model.tensor_parallel):
        return
    job.check_writable()
    affine_map = _load_mapping(mapping)
    result = hp.logit_lens(
        model.load_model(), prompt, f=affine_map, tokens=[token] if token else []
    )
    lines = [str(result)]
    if token:
        ranks, probs = (values[0, :, -1] for values in (result.rank(token), result.prob(token)))
        by_layer = zip(ranks["layer"].values, ranks.values, probs.values, strict=True)
        lines.append(f"\n{result.spelling(token).item()!r} after the last token:")
        lines += [
            f"  layer {layer:2}: rank {rank:6.0f}, probability {prob:.4f}"
            for layer, rank, prob in by_layer
        ]
    job.write_result("lens", result, result.plot(), "\n".join(lines))


def _load_mapping(path: Path | None) -> hp.Affine | None:
    return None if path is None else hp.Affine.load(path)


def _parse_position(text: str) -> Any:
    """Parse `text` as an integer position, or else return it as text to find in the prompt."""
    if not text:
        raise InputError("A position is a number, or text in the prompt.")
    return int(text) if text.removeprefix("-").isdecimal() else text
