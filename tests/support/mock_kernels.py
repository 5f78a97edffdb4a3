"""CPU mocks of GPU kernels, whose writes are invisible to torch function modes."""

import copy
import tempfile

import pytest
import torch
from torch import nn


def launch_kernel(output, compute):
    """Write `compute()` into `output` as a Triton kernel would: untraced and without a gradient."""
    with torch._C.DisableTorchFunction(), torch.no_grad():
        output.copy_(compute())
    return output


class _DifferentiableKernel(torch.autograd.Function):
    @staticmethod
    def forward(context, compute, x):
        context.compute, context.x = compute, x.detach()
        return launch_kernel(torch.empty_like(x), lambda: compute(x))

    @staticmethod
    def backward(context, gradient):
        return None, torch.autograd.functional.vjp(context.compute, context.x, gradient)[1]


def run_differentiable_kernel(compute, x):
    return _DifferentiableKernel.apply(compute, x)


def run_inference_kernel(compute, x):
    return launch_kernel(torch.empty_like(x), lambda: compute(x))


class _Repository:
    def __init__(self, layer):
        self.layer = layer

    def load(self):
        return self.layer


def map_hub_kernels(run_kernel=run_differentiable_kernel, calls=None):
    """Return a context in which `from_pretrained` installs mock norm and rotary kernels.

    The name of each kernel that runs is appended to `calls`.
    """
    kernels = pytest.importorskip("kernels")
    pytest.importorskip("transformers", minversion="5.27")  # Earlier ones use none by default.
    calls = [] if calls is None else calls

    class Norm(nn.Module):
        def forward(self, hidden_states):
            def apply_norm(x):
                return nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)

            calls.append("norm")
            return run_kernel(apply_norm, hidden_states)

    class Rotary(nn.Module):
        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            def apply_rotary(x):
                first, second = x.chunk(2, -1)
                return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

            calls.append("rotary")
            return run_kernel(apply_rotary, q), run_kernel(apply_rotary, k)

    layers = {"RMSNorm": Norm, "rotary_pos_emb": Rotary}
    return kernels.use_kernel_mapping({n: {"cpu": _Repository(c)} for n, c in layers.items()})


def reload_model(module, **options):
    with tempfile.TemporaryDirectory() as directory:
        module.save_pretrained(directory)
        return type(module).from_pretrained(directory, **options)


def quantize_blocks(weight, block_size):
    """Return the FP8 values, block scales and dequantized values of a `[..., out, in]` weight."""
    blocks = weight.detach().float().unflatten(-1, (-1, block_size)).unflatten(-3, (-1, block_size))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    values = (blocks / scales).to(torch.float8_e4m3fn)
    dequantized = (values.float() * scales).reshape(weight.shape)
    return values.reshape(weight.shape), scales.squeeze(-1).squeeze(-2), dequantized


def run_fp8_kernel(x, weight, scales, block_size, bias=None, *args, **kwargs):
    """A mock of transformers' `fp8_linear`, which also rounds its input to 8 bits."""
    assert x.dtype == torch.bfloat16

    def compute_product():
        dequantized = weight.float() * torch.kron(scales, torch.ones(tuple(block_size)))
        return x.to(torch.float8_e4m3fn).float() @ dequantized.T

    return launch_kernel(x.new_empty(*x.shape[:-1], len(weight)), compute_product)


def quantize_to_fp8(module, block_size=8):
    """Quantize a bfloat16 Qwen3 MoE's experts and queries to FP8. Return a float32 equivalent."""
    from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

    reference, blocks = copy.deepcopy(module).float(), (block_size, block_size)

    def copy_quantized(target, name, original):
        values, scales, original.data = quantize_blocks(original, block_size)
        setattr(target, name, nn.Parameter(values, requires_grad=False))
        setattr(target, f"{name}_scale_inv", nn.Parameter(scales, requires_grad=False))

    for layer, original in zip(module.model.layers, reference.model.layers, strict=True):
        query = original.self_attn.q_proj
        layer.self_attn.q_proj = FP8Linear(query.in_features, query.out_features, blocks)
        copy_quantized(layer.self_attn.q_proj, "weight", query.weight)
        layer.mlp.experts = FP8Experts(module.config, blocks)
        for name in ("gate_up_proj", "down_proj"):
            copy_quantized(layer.mlp.experts, name, getattr(original.mlp.experts, name))
    return reference
