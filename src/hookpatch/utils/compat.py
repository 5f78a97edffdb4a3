"""Wraps every private or unstable API of torch, transformers and accelerate that hookpatch uses.

When one of those APIs changes, update this file. `nox -s tests oldest` tests it.
"""

import functools
import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
lazy from accelerate.utils import align_module_device
lazy from jinja2.meta import find_undeclared_variables
lazy from transformers.convert_slow_tokenizer import bytes_to_unicode
lazy from transformers.utils.chat_template_utils import _compile_jinja_template

# torch

BUFFERS_ATTRIBUTE = "_buffers"
PARAMETERS_ATTRIBUTE = "_parameters"
CALL_WITH_HOOKS = "_call_impl"
COMPILED_CALL = "_compiled_call_impl"
BASE_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
DISPATCH_MODULES = ("torch.overrides", "torch.nn.functional", "torch._tensor")
"""The modules whose stack frames lie between a torch function's caller and a function mode."""

get_function_mode_count = torch._C._len_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack
disable_torch_functions = torch._C.DisableTorchFunction
disable_subclass_functions = torch._C.DisableTorchFunctionSubclass


def remove_function_mode(mode: TorchFunctionMode) -> None:
    """Remove `mode` from any depth of torch's mode stack, preserving the order of the others."""
    popped_modes = []
    while get_function_mode_count() and (top := pop_function_mode()) is not mode:
        popped_modes.append(top)
    for popped_mode in reversed(popped_modes):
        torch._C._push_on_torch_function_stack(popped_mode)


def get_hook_tables(module: nn.Module, after: bool) -> list[dict[int, Any]]:
    """Return the dict of forward hooks (pre-hooks unless `after`), then their option dicts."""
    if not after:
        return [module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs]
    options = module._forward_hooks_with_kwargs, module._forward_hooks_always_called
    return [module._forward_hooks, *options]


def get_global_hooks(after: bool) -> dict[int, Any]:
    torch_module = torch.nn.modules.module
    return torch_module._global_forward_hooks if after else torch_module._global_forward_pre_hooks


def get_tensor_version(tensor: Tensor) -> int:
    """Return the number of in-place modifications of the storage of `tensor`."""
    return tensor._version


def get_buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict in which `module` stores its direct buffers."""
    return module._buffers if isinstance(module._buffers, dict) else {}


def get_parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return a copy of the dict in which `module` stores its direct parameters."""
    return dict(module._parameters.items())  # In TorchScript, `_parameters` is not a dict.


def get_view_base(tensor: Any) -> Tensor | None:
    """Return the base tensor if `tensor` is a view, else None."""
    return getattr(tensor, "_base", None)


def unwrap_compiled_module(module: nn.Module) -> nn.Module:
    """Return the original module inside a `torch.compile` wrapper, or else `module` itself."""
    return getattr(module, "_orig_mod", module)


def get_eager_stance_setting() -> tuple[object, str, Any] | None:
    """Return the object, attribute and value that `torch.compiler.set_stance("force_eager")` sets.

    Return None if dynamo, whose import takes a second, is not loaded: nothing is compiled then.
    """
    eval_frame: Any = sys.modules.get("torch._dynamo.eval_frame")
    return eval_frame and (eval_frame, "_stance", eval_frame.DynamoStance("force_eager"))


def run_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def exit_saved_tensors_hooks(hooks: torch.autograd.graph.saved_tensors_hooks) -> None:
    """Exit the saved-tensor `hooks` context, if it is currently the innermost active one."""
    top = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if top and top[0] == hooks.pack_hook:
        hooks.__exit__()


class _MatmulPrecision:
    """Exposes torch's legacy matmul precision as an attribute.

    The torch getter raises once the newer `fp32_precision` flags have been used.
    """

    def __init__(self) -> None:
        self._value = torch.get_float32_matmul_precision()

    @property
    def value(self) -> str:
        return self._value

    @value.setter
    def value(self, value: str) -> None:
        torch.set_float32_matmul_precision(value)


def iter_tf32_disabling_settings() -> Iterator[tuple[object, str, Any]]:
    """Yield the `(object, attribute, value)` settings that disable TF32, for full float32 products.

    A flag that inherits from its parent reports the inherited value, and writing that value back
    would end the inheritance. So parents are yielded first, the caller must apply each setting
    before requesting the next, and a flag that then has the required value is skipped.
    """
    backends: Any = torch.backends
    matmul_backends = backends.cuda.matmul, backends.mkldnn.matmul
    with suppress(RuntimeError):
        # The legacy setting overwrites both matmul flags, so they are yielded before it.
        if (legacy_setting := _MatmulPrecision()).value != "highest":
            yield from ((backend, "fp32_precision", "ieee") for backend in matmul_backends)
            yield legacy_setting, "value", "highest"
    conv_backends = backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.conv
    for backend in (backends, backends.cudnn, *matmul_backends, *conv_backends):
        if backend.fp32_precision != "ieee":
            yield backend, "fp32_precision", "ieee"


def get_free_bytes(device: torch.device) -> int:
    """Return the free memory of accelerator `device` in bytes, including torch's unused cache."""
    backend: Any = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):  # MPS shares the machine's memory.
        return backend.recommended_max_memory() - backend.current_allocated_memory()
    cached = backend.memory_reserved(device) - backend.memory_allocated(device)
    return backend.mem_get_info(device)[0] + cached


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is an out-of-memory error. MPS and the CPU raise a plain `RuntimeError`."""
    has_oom_message = "out of memory" in str(error) or "can't allocate memory" in str(error)
    return isinstance(error, torch.OutOfMemoryError) or (
        type(error) is RuntimeError and has_oom_message
    )


def is_dtensor(value: object) -> bool:
    """Whether `value` is a `DTensor`. The class name is compared, as the import takes a second."""
    return type(value).__name__ == "DTensor"


def get_shard_offset(tensor: Any) -> tuple[int, ...]:
    """Return the index in the whole `DTensor` at which this rank's shard starts."""
    utilities = importlib.import_module("torch.distributed.tensor._utils")
    layout = tensor.shape, tensor.device_mesh, tensor.placements
    return utilities.compute_local_shape_and_global_offset(*layout)[1]


def is_fsdp_hook(hook: Callable) -> bool:
    return "torch.distributed.fsdp" in (getattr(hook, "__module__", None) or "")


def iter_fsdp_hook_removal_settings(root: nn.Module) -> Iterator[tuple[object, str, Any]]:
    """Yield the `(module, attribute, value)` settings that remove FSDP2's hooks."""
    for module in root.modules():
        for name in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = getattr(module, name).items()
            remaining_hooks = OrderedDict(item for item in hooks if not is_fsdp_hook(item[1]))
            if len(remaining_hooks) < len(hooks):
                yield module, name, remaining_hooks


# transformers

ATTENTION_IMPLEMENTATION = "_attn_implementation"
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
ORIGINAL_FREQUENCIES = "original_inv_freq"
TANH_GELU_CLASS_NAMES = ("NewGELUActivation", "FastGELUActivation", "GELUTanh")
"""The classes that implement the tanh approximation of GELU as about eight separate operations."""


_LLAMA_NORM_NAMES = (
    *("dtype", "to", "torch", "float32", "pow", "mean", "rsqrt", "variance_epsilon", "weight"),
)


def get_attention_interface() -> Any:
    """Return transformers' `AttentionInterface` class, or None if it has not been imported."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", None)


def get_dense_attention_settings(model: nn.Module) -> list[tuple[object, str, Any]]:
    """Return the `(config, attribute, value)` settings for attention that supports float32."""
    settings: list[tuple[object, str, Any]] = []
    for submodule in model.modules():
        config = getattr(submodule, "config", None)
        if getattr(config, ATTENTION_IMPLEMENTATION, None) not in (None, "eager", "sdpa"):
            has_softcap = getattr(config, "attn_logit_softcapping", None)
            name = "sdpa" if getattr(model, "_supports_sdpa", 0) and not has_softcap else "eager"
            settings.append((config, "_attn_implementation_internal", name))
    return settings


def get_reference_experts_settings(model: nn.Module) -> list[tuple[object, str, Any]]:
    """Return the `(config, attribute, value)` settings for MoE experts that support float32.

    FP8 experts use the eager loop over experts, so that each can be dequantized separately.
    """
    settings: list[tuple[object, str, Any]] = []
    experts = [submodule for submodule in model.modules() if hasattr(submodule, "has_gate")]
    has_fp8 = any(map(is_fp8_experts, experts))
    for config in {id(submodule.config): submodule.config for submodule in experts}.values():
        if getattr(config, "_experts_implementation", None) not in (None, "eager"):
            name = "eager" if has_fp8 else "grouped_mm"
            settings.append((config, "_experts_implementation_internal", name))
    return settings


def find_kernelized_modules(model: nn.Module) -> list[nn.Module]:
    """Return the modules, and the wrappers of functions, whose `forward` is a Hub kernel."""
    return [
        submodule
        for module in model.modules()
        for submodule in (module, *vars(module).get("_kernel_funcs", {}).values())
        if "_kernel_repo" in vars(submodule) and not has_parallel_forward(submodule)
    ]


def has_parallel_forward(module: nn.Module) -> bool:
    """Whether transformers has wrapped a module's `forward` for tensor or expert parallelism."""
    name = getattr(vars(module).get("forward"), "__name__", None)  # PEFT sets no `_is_hooked`.
    return bool(vars(module).get("_is_hooked")) or name == "tp_forward"


def find_all_reduced_parameters(model: nn.Module) -> list[Tensor]:
    """Return the unsharded parameters whose gradients transformers sums over the ranks."""
    return [
        parameter
        for module in model.modules()
        for hook in module._forward_pre_hooks.values()
        if getattr(hook, "__name__", None) == "tp_forward_pre_hook"
        for parameter in module.parameters(recurse=False)
        if not is_dtensor(parameter)
    ]


def get_tensor_parallel_size(mesh: Any) -> int:
    """Return the size of the "tp" axis of `mesh`, or its total size if it has no such axis."""
    sizes = dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False))
    return sizes.get("tp", mesh.size())


def find_unsupported_parallelism(model: nn.Module) -> str | None:
    """Return the name of a parallelism scheme whose activations cannot be gathered, if any."""
    if any(vars(module).get("tp_layer") is not None for module in model.modules()):
        return "tensor parallelism with a LoRA adapter on its embedding"
    config = getattr(getattr(model, "config", None), "distributed_config", None)
    if (getattr(config, "pp_size", None) or 1) > 1:
        return "pipeline parallelism (pp_size)"
    return "sequence parallelism" if getattr(config, "enable_sequence_parallel", False) else None


def is_sdpa(function: Callable) -> bool:
    return getattr(function, "__name__", "") == "sdpa_attention_forward"


def is_transposed_linear(module: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, whose weight is `[in, out]`."""
    return type(module).__qualname__ == "Conv1D" and hasattr(module, "nf")


def is_llama_style_norm(module: nn.Module) -> bool:
    """Whether a module is an RMS norm whose `forward` uses the same names as Llama's."""
    if not hasattr(module, "variance_epsilon"):
        return False
    code = getattr(type(module).forward, "__code__", None)
    return getattr(code, "co_names", None) == _LLAMA_NORM_NAMES


def is_classifier(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Classification")


def is_cache(value: object) -> bool:
    return type(value).__name__.endswith("Cache")


def get_dynamic_cache_layers(cache: Any) -> list[Any]:
    """Return the layers of `cache` that grow `keys` and `values` by concatenation."""
    layers = (
        layer for layer in getattr(cache, "layers", ()) if type(layer).__name__ == "DynamicLayer"
    )
    return [layer for layer in layers if getattr(layer.keys, "ndim", 0) == 4]


def is_first_step(kwargs: Mapping[str, Any]) -> bool:
    """Whether `prepare_inputs_for_generation` was called for a generation's first pass."""
    return bool(kwargs.get("is_first_iteration"))


# accelerate


def is_offloaded(module: nn.Module) -> bool:
    return bool(getattr(getattr(module, "_hf_hook", None), "offload", False))


def get_inner_forward_name(module: nn.Module) -> str:
    """Return the attribute that holds the `forward` inside accelerate's wrapper, if any."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def load_offloaded_weights(module: nn.Module) -> AbstractContextManager:
    """Return a context that loads the weights of `module`, if accelerate has offloaded them."""
    if not is_offloaded(module):
        return nullcontext()
    return align_module_device(module)


# bitsandbytes, torchao and other quantizers


@contextmanager
def suspend_function_modes() -> Iterator[None]:
    """Suspend function modes but not subclasses: a quantized weight needs `__torch_function__`."""
    modes = [pop_function_mode() for _ in range(get_function_mode_count())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def is_quantized(module: nn.Module) -> bool:
    """Whether `module` stores its weight as integers, as 8-bit floats, or in a tensor subclass."""
    if type(module).__name__ == "FP8Experts" or _has_mxfp4_experts(module):
        return True
    weight = get_parameter_table(module).get("weight")
    if weight is None:  # GPTQ and similar formats, or torch's dynamic quantization.
        return hasattr(module, "qweight") or {"scale", "_packed_params"} <= {
            *vars(module),
            *module._modules,
        }
    is_packed = type(weight).__module__.startswith(("torchao", "optimum"))
    return is_packed or not weight.is_floating_point() or weight.element_size() == 1


def _has_mxfp4_experts(module: nn.Module) -> bool:
    """Whether `module` is an MLP with MXFP4 experts.

    It passes its input to their kernel, so the MLP itself counts as the quantized layer.
    """
    return any(type(child).__name__.startswith("Mxfp4GptOssExperts") for child in module.children())


def is_fp8_experts(module: Any) -> bool:
    """Whether these experts hold 8-bit floats. The same class also holds packed 4-bit floats."""
    is_experts = type(module).__name__ == "FP8Experts" and not is_offloaded(module)
    return is_experts and module.down_proj.is_floating_point()


def dequantize_fp8(weight: Tensor, scales: Tensor, block_size: Sequence[int] | None) -> Tensor:
    """Return an FP8 matrix in float32. It has one scale, or one for each block of `block_size`."""
    scales = scales.float()
    for axis, size in enumerate(block_size or ()):
        scales = scales.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
    return weight.float() * scales


def get_first_fp8_expert(experts: Any, gather: Callable) -> tuple[Callable, Tensor]:
    """Return the kernel of one expert's last projection, and its dequantized weight."""
    weight = gather(experts.down_proj)[0]
    scales = gather(experts.down_proj_scale_inv)[0]
    kernel = functools.partial(experts.linear, weight=weight, weight_scale_inv=scales)
    return kernel, dequantize_fp8(weight, scales, experts.block_size)


def get_dequantizer(layer: Any, gather: Callable) -> Callable[[], Tensor] | None:
    """Return a function that dequantizes the `[out, in]` weight of a plain linear `layer`.

    Return None if the layer does more than multiply by its weight, or has an unsupported format.
    `gather` returns the full tensor for one that may be sharded.
    """
    if not isinstance(layer, nn.Linear) or is_offloaded(layer):
        return None
    weight: Any = layer.weight
    if type(layer).__name__ == "FP8Linear":
        scales: Any = layer.weight_scale_inv
        block_size: Any = layer.block_size
        return lambda: dequantize_fp8(gather(weight), gather(scales), block_size)
    library = type(layer).forward.__module__.partition(".")[0]
    if library == "bitsandbytes" and getattr(weight, "quant_state", None) is not None:
        dequantize = importlib.import_module("bitsandbytes.functional").dequantize_4bit
        return lambda: dequantize(weight.data, weight.quant_state)
    is_torchao = type(weight).__module__.startswith("torchao") and hasattr(
        type(weight), "dequantize"
    )
    return weight.dequantize if library == "torch" and is_torchao else None


REPACK_FLAG_ATTRIBUTE = "support_avx512bf16_for_cpu"
"""The flag that makes a bitsandbytes layer repack its weight, which prevents dequantization."""


def get_storage_tensors(weight: Tensor) -> list[Tensor]:
    """Return the plain tensors that hold a weight, with its scales if it is quantized."""
    if hasattr(weight, "__tensor_flatten__"):
        inner_tensors = (getattr(weight, name) for name in weight.__tensor_flatten__()[0])
        return [
            t
            for inner_tensor in inner_tensors
            if isinstance(inner_tensor, Tensor)
            for t in get_storage_tensors(inner_tensor)
        ]
    scales = getattr(getattr(weight, "quant_state", None), "absmax", getattr(weight, "SCB", None))
    return [weight] if scales is None else [weight, scales]


def is_dynamic_frequency_buffer(buffer_name: str) -> bool:
    """Whether a buffer holds the rotary frequencies that dynamic scaling overwrites."""
    return buffer_name.endswith("inv_freq") and not buffer_name.endswith(ORIGINAL_FREQUENCIES)


def is_activated_lora(module: nn.Module) -> bool:
    """Whether a PEFT layer applies its adapter only after some invocation tokens."""
    variants = vars(module).get("lora_variant") or {}
    return any(type(variant).__name__.startswith("ALora") for variant in variants.values())


@functools.cache
def get_byte_level_alphabet() -> dict[str, int]:
    """Return the byte that each character stands for in a vocabulary such as GPT-2's."""
    return {character: byte for byte, character in bytes_to_unicode().items()}


def find_template_variables(source: str) -> set[str]:
    """Return the names of the variables that a chat template reads from its caller."""
    environment = _compile_jinja_template(source).environment
    return find_undeclared_variables(environment.parse(source))


def get_tensor_versions(module: nn.Module) -> list[tuple[int, int]]:
    """Return `(id, in-place write count)` for each direct parameter and buffer of `module`."""
    tensors = [*module._parameters.values(), *module._buffers.values()]
    return [(id(t), 0 if t.is_inference() else t._version) for t in tensors if t is not None]
