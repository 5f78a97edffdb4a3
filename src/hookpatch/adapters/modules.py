"""Resolves module-path sites, using the trace for their tensor layout and execution order."""

import math
from dataclasses import replace

from torch import nn

from hookpatch.adapters.probe import PROBE_ROW_COUNT
from hookpatch.adapters.structure import ModelStructure
from hookpatch.adapters.trace import Call, Output
from hookpatch.errors import SiteError
from hookpatch.hooks.hook_points import HookPoint, ModuleInput, ModuleOutput
from hookpatch.hooks.paths import get_shared_module_error
from hookpatch.hooks.resolved_sites import ResolvedSite, TensorLayout, get_module_hook_point
from hookpatch.hooks.sites import Site


def resolve_path_site(
    structure: ModelStructure, site: Site, whole: bool = False
) -> list[ResolvedSite]:
    """Return a resolved site for each call of the module that `site` names.

    If `whole` is true, a module that returns several tensors gets a resolved site for each tensor
    that the model uses afterwards. Otherwise only its first tensor is resolved.
    """
    module = structure.modules[site.path or ""]
    calls = structure.trace.calls.get(module)
    if not calls:  # An untraced module, such as an expert, may still run on real inputs.
        return [
            ResolvedSite(site, get_module_hook_point(site, module), "opaque", call=site.call or 0)
        ]
    if site.call is not None and not 0 <= site.call < len(calls):
        raise SiteError(
            f"{site!r}: the module runs {len(calls)} time(s) in a pass, counted from 0."
        )
    if site.call is not None or len(calls) == 1:
        return _resolve_call(structure, site, calls[site.call or 0], whole)
    if error := get_shared_module_error(site.path or "", structure.modules):
        raise error
    sites_by_call = (
        _resolve_call(structure, replace(site, call=i), call, whole) for i, call in enumerate(calls)
    )
    return [resolved_site for resolved_sites in sites_by_call for resolved_site in resolved_sites]


def find_used_outputs(structure: ModelStructure, call: Call) -> list[Output]:
    """Return the outputs of `call` that the model later reads or returns."""
    model_output = structure.trace.root.output
    return [
        output
        for output in call.outputs
        if output.node
        and (output.node.last_read_timestamp > call.end or output.node is model_output)
    ]


def validate_first_output_used(structure: ModelStructure, site: Site) -> None:
    """Raise `SiteError` if the model uses only outputs other than the module's first tensor."""
    for call in structure.trace.calls.get(structure.modules[site.path or ""], ()):
        consumed_outputs = find_used_outputs(structure, call) if call.parent else []
        if consumed_outputs and all(output.node is not call.output for output in consumed_outputs):
            raise SiteError(
                f"{site!r} means the first tensor that the module returns, and the model "
                "discards that tensor, so a patch there has no effect. "
                f"{format_output_hint(consumed_outputs)}"
            )


def list_executed_sites(
    structure: ModelStructure, modules: set[nn.Module] | None = None
) -> list[Site]:
    """Return a site for each submodule call with an input-dependent output, in execution order."""
    calls = [
        (call, i if len(calls) > 1 else None)
        for module, calls in structure.trace.calls.items()
        for i, call in enumerate(calls)
        if call.parent and call.output and (modules is None or module in modules)
    ]
    return [
        Site(path=call.path, call=i) for call, i in sorted(calls, key=lambda entry: entry[0].end)
    ]


def _resolve_call(
    structure: ModelStructure, site: Site, call: Call, whole: bool
) -> list[ResolvedSite]:
    if site.input:
        if call.input_shape is None:
            raise SiteError(f"{site!r}: the module takes no tensor.")
        return [
            _build_resolved_site(structure, site, call, ModuleInput(call.module), call.input_shape)
        ]
    outputs = _select_outputs(structure, site, call, whole)
    if len(outputs) > 1 and site.neuron is not None:
        raise SiteError(f"{site!r}: {format_output_hint(outputs)}")
    softmax = structure.final_softmax
    model_output = structure.trace.root.output
    resolved_sites = []
    for output in outputs:
        # The first tensor always has empty keys, so that equivalent sites resolve identically.
        keys = () if output is _get_first_output(call.outputs) else output.keys
        resolved_site = _build_resolved_site(
            structure, site, call, ModuleOutput(call.module, keys), output.shape
        )
        if softmax and model_output and output.node is model_output:
            # Metrics read the logits, so a patch to the probabilities is applied to the logits.
            resolved_site = replace(
                resolved_site, point=softmax, call=None, trace_order=model_output.origin.timestamp
            )
        resolved_sites.append(resolved_site)
    return resolved_sites


def _select_outputs(structure: ModelStructure, site: Site, call: Call, whole: bool) -> list[Output]:
    keys = site.output_keys
    matching_outputs = [output for output in call.outputs if output.keys[: len(keys)] == keys]
    if not call.outputs:
        raise SiteError(f"{site!r}: the module returns no tensor.")
    if not matching_outputs:
        raise SiteError(
            f"{site!r}: output= selects no tensor of the module's output. "
            f"{format_output_hint(call.outputs)}"
        )
    consumed_outputs = [
        output for output in find_used_outputs(structure, call) if output in matching_outputs
    ]
    return consumed_outputs if whole and consumed_outputs else [_get_first_output(matching_outputs)]


def _get_first_output(outputs: list[Output]) -> Output:
    """Return the output that `find_first_tensor` would select."""
    return next((output for output in outputs if output.shape), outputs[0])


def format_output_hint(outputs: list[Output]) -> str:
    """Return an error message hint that gives the `output=` value for each of `outputs`."""
    if not outputs[0].keys:
        return "It returns one tensor, so leave output= out."
    names = (repr(output.keys if len(output.keys) > 1 else output.keys[0]) for output in outputs)
    return f"Choose a tensor with {' or '.join(f'output={name}' for name in names)}."


def _build_resolved_site(
    structure: ModelStructure, site: Site, call: Call, point: HookPoint, shape: tuple[int, ...]
) -> ResolvedSite:
    order = call.start if site.input else call.end
    in_decoder = (
        structure.wrapper.is_encoder_decoder and order > structure.get_stack_call("encoder").end
    )
    tensor_layout = _infer_tensor_layout(
        shape, structure.get_sequence_length(in_decoder), structure, order
    )
    if isinstance(call.module, nn.RNNBase) and isinstance(point, ModuleOutput) and point.keys:
        # This is the final hidden state, whose first axis is always the layer axis.
        tensor_layout = "second"
    feature_shape = shape[{"tokens": 2, "time_first": 2, "opaque": 0}.get(tensor_layout, 1) :]
    return ResolvedSite(
        site,
        point,
        tensor_layout,
        unit_count=feature_shape[0]
        if len(feature_shape) == 1 and tensor_layout != "opaque"
        else None,
        call=site.call,
        trace_order=order,
        width=math.prod(feature_shape),
        feature_axes=len(feature_shape),
        block=_find_block_index(structure, order) if tensor_layout in ("tokens", "flat") else None,
        in_decoder=in_decoder,
    )


def _infer_tensor_layout(
    shape: tuple[int, ...], sequence_length: int | None, structure: ModelStructure, order: int
) -> TensorLayout:
    if sequence_length is not None:
        # A 2D tensor is [example, feature] after pooling, or [example, pos] if it holds token ids.
        is_ids = len(shape) == 2 and not any(
            node.timestamp < order for node in structure.trace.nodes[:1]
        )
        if shape[:2] == (PROBE_ROW_COUNT, sequence_length) and (len(shape) > 2 or is_ids):
            return "tokens"
        if shape[:2] == (sequence_length, PROBE_ROW_COUNT) and len(shape) > 2:
            return "time_first"
        if (
            sequence_length > 1
            and len(shape) == 2
            and shape[0] == PROBE_ROW_COUNT * sequence_length
        ):
            return "flat"
    return "examples" if shape[:1] == (PROBE_ROW_COUNT,) else "opaque"


def _find_block_index(structure: ModelStructure, order: int) -> int | None:
    if structure.wrapper.is_encoder_decoder or not structure.is_transformer:
        return None
    blocks = enumerate(structure.get_blocks())
    return next((i for i, block in blocks if block.call.start <= order <= block.call.end), None)
