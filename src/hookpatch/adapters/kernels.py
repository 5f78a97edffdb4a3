"""Faster float32 kernels that replace equivalent module code during an analysis."""

import functools
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hookpatch.adapters.derived import get_plain_weight
from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.adapters.wrapper import ModelWrapper
from hookpatch.hooks.modes import FunctionMode
from hookpatch.hooks.state import patch_attribute
from hookpatch.utils import compat

type Kernel = Callable[[Tensor], Tensor]
# Even on a CPU where oneDNN is not faster in general, it is faster up to these row counts. The
# second limit applies to a matrix as wide as an unembedding.
_MAX_SMALL_BATCH_ROWS = 24
_MAX_WIDE_MATRIX_ROWS = 512
_MIN_SPEEDUP = 1.1
_MIN_SAVED_FRACTION = 0.1
_TIMING_ROUNDS = 8
_UPCAST_CHUNK_ELEMENTS = 2**22
_is_kernel_verified: dict[Callable, bool] = {}
"""Maps a class's `forward` to whether its fast kernel was verified to give the same output."""


@contextmanager
def use_fast_kernels(wrapper: ModelWrapper) -> Iterator[None]:
    uses_onednn = _can_use_onednn(wrapper)
    with ExitStack() as stack:
        for module in wrapper.module.modules():
            if _has_class_forward(module) and (kernel := _select_kernel(module, uses_onednn)):
                forward = functools.partial(_run_verified_kernel, kernel, module)
                stack.enter_context(patch_attribute(module, "forward", forward))
        yield


def _can_use_onednn(wrapper: ModelWrapper) -> bool:
    """Exclude sharded models, because the choice depends on a timing that varies across ranks."""
    return wrapper.device.type == "cpu" and not wrapper.rank_group


def _has_class_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is None or getattr(forward, "__func__", None) is type(module).forward


def _run_verified_kernel(kernel: Kernel, module: nn.Module, x: Tensor) -> Tensor:
    """Run `kernel` if it matched the class's `forward` on a real token, and `forward` otherwise."""
    forward = type(module).forward
    if x.dtype != torch.float32 or not x.numel():
        return forward(module, x)
    if forward not in _is_kernel_verified:
        token = x.detach().reshape(-1, x.shape[-1])[-1:]
        with torch.no_grad():
            _is_kernel_verified[forward] = is_within_tolerance(
                kernel(token), forward(module, token), torch.float32
            )
    return kernel(x) if _is_kernel_verified[forward] else forward(module, x)


def _select_kernel(module: nn.Module, uses_onednn: bool) -> Kernel | None:
    if type(module).__name__ in compat.TANH_GELU_CLASS_NAMES:
        return _compute_tanh_gelu
    if compat.is_llama_style_norm(module) and not module.weight.is_cpu:
        return functools.partial(_run_fused_rms_norm, module)
    weight = get_plain_weight(module) if uses_onednn else None
    if weight is None or not (speedup := _get_weight_speedup(weight)):
        return None
    max_rows = (
        _MAX_WIDE_MATRIX_ROWS if weight.shape[1] > 16 * weight.shape[0] else _MAX_SMALL_BATCH_ROWS
    )
    return functools.partial(
        _run_onednn_linear, module, weight.T, torch.inf if speedup > _MIN_SPEEDUP else max_rows
    )


def _get_weight_speedup(weight: Tensor) -> float:
    """Return oneDNN's speedup for products with `weight`, or 0 if oneDNN must not be used."""
    is_eligible = weight.is_cpu and weight.dtype != torch.float64 and weight.numel() >= 2**16
    return measure_onednn_speedup(transposed=weight.is_contiguous()) if is_eligible else 0


def estimate_kernel_savings(wrapper: ModelWrapper) -> float:
    """Estimate the fraction of a pass that the fast kernels save, from the first linear layer."""
    modules = wrapper.module.modules() if _can_use_onednn(wrapper) else ()
    weights = (weight for module in modules if (weight := get_plain_weight(module)) is not None)
    return max(_MIN_SAVED_FRACTION, 1 - 1 / max(1, next(map(_get_weight_speedup, weights), 0)))


def _run_onednn_linear(module: Any, weight: Tensor, max_rows: float, x: Tensor) -> Tensor:
    if x.numel() > max_rows * x.shape[-1] or (torch.is_grad_enabled() and weight.dtype != x.dtype):
        return type(module).forward(module, x)
    if torch.is_grad_enabled():
        return _OneDnnLinear.apply(x, (weight, module.bias))
    if weight.dtype == x.dtype or weight.numel() <= _UPCAST_CHUNK_ELEMENTS:
        return compat.run_onednn_linear(x, weight, module.bias)
    chunks = weight.split(_UPCAST_CHUNK_ELEMENTS // weight.shape[1])
    output = torch.cat([compat.run_onednn_linear(x, chunk, None) for chunk in chunks], dim=-1)
    return output if module.bias is None else output + module.bias


class FastMatmulMode(FunctionMode):
    """Routes large matrix products to oneDNN where it is faster, in code without linear modules."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function in _OPERAND_GETTERS and len(args) > 1 and not kwargs:
            x, weight, bias = _OPERAND_GETTERS[function](*args)
            if _should_use_onednn(x, weight, bias):
                return _OneDnnLinear.apply(x, (weight, bias))
        return function(*args, **kwargs or {})


def _get_matmul_operands(x: Tensor, other: Tensor) -> tuple[Tensor, Tensor, None]:
    return x, other.T if other.ndim == 2 else other, None


_OPERAND_GETTERS: dict[Callable, Callable] = {
    nn.functional.linear: lambda x, weight, bias=None: (x, weight, bias),
    torch.matmul: _get_matmul_operands,
    Tensor.matmul: _get_matmul_operands,
}


def _should_use_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    parameters = [weight] if bias is None else [weight, bias]
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in parameters):
        return False
    if not all(t.dtype == torch.float32 and t.layout == torch.strided for t in (x, *parameters)):
        return False
    return (
        x.ndim == weight.ndim == 2 and len(x) > 0 and _get_weight_speedup(weight.T) > _MIN_SPEEDUP
    )


class _OneDnnLinear(torch.autograd.Function):
    """Adds a backward pass to oneDNN's linear operation. Analyses need only the input gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, parameters: tuple[Tensor, Tensor | None]) -> Tensor:
        context.weight = parameters[0]
        return compat.run_onednn_linear(x, *parameters)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return compat.run_onednn_linear(gradient, context.weight.T, None), None


def _run_fused_rms_norm(module: Any, x: Tensor) -> Tensor:
    """Run RMS norm as one accelerator kernel. The code in transformers launches six."""
    return nn.functional.rms_norm(x, module.weight.shape, module.weight, module.variance_epsilon)


def _compute_tanh_gelu(x: Tensor) -> Tensor:
    if not x.is_cpu or x.requires_grad:
        return nn.functional.gelu(x, approximate="tanh")
    # (1 + tanh(u)) / 2 is sigmoid(2u), which a CPU computes several times faster.
    scale = 2 * (2 / torch.pi) ** 0.5
    inner = torch.addcmul(x.new_tensor(scale), x, x, value=scale * 0.044715)
    return inner.mul_(x).sigmoid_().mul_(x)


@functools.cache
def measure_onednn_speedup(transposed: bool) -> float:
    """Return the measured speedup of oneDNN over torch's default matrix product on this CPU."""
    # Use an MLP-sized matrix: one that fits in the cache hides oneDNN's slowdown on some CPUs.
    x, weight = (torch.ones(n, 768, dtype=torch.float32, device="cpu") for n in (256, 3072))
    weight = weight.T.contiguous().T if transposed else weight
    try:
        return _measure_speedup(
            lambda: nn.functional.linear(x, weight),
            lambda: compat.run_onednn_linear(x, weight, None),
        )
    except AttributeError, RuntimeError:  # This build of torch has no oneDNN.
        return 0.0


def _measure_speedup(baseline: Callable, candidate: Callable) -> float:
    """Return the speedup of `candidate` over `baseline`.

    The timings are interleaved, because a load spike that affected only one function would bias
    the choice for the rest of the process.
    """
    times = [
        [timeit.timeit(call, number=1) for call in (baseline, candidate)]
        for _ in range(_TIMING_ROUNDS)
    ]
    baseline_time, candidate_time = map(min, zip(*times, strict=True))
    return baseline_time / candidate_time
