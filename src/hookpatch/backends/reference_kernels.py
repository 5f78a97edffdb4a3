"""Replaces a model's optimized kernels with their reference PyTorch implementations.

Most optimized kernels accept only 16-bit inputs, and their writes cannot be traced.
"""

from collections.abc import Iterator
from types import MethodType

from torch import nn

from hookpatch.hooks.state import patch_attribute
from hookpatch.hooks.undo_log import UndoEntry
from hookpatch.utils import compat


def use_class_forward(module: nn.Module) -> UndoEntry:
    """Patch `module` to run its class's `forward`, inside accelerate's wrapper if it has one."""
    forward = MethodType(type(module).forward, module)
    return patch_attribute(module, compat.get_inner_forward_name(module), forward)


def disable_hub_kernels(root: nn.Module) -> Iterator[UndoEntry]:
    """Yield the patches that disable the Hub kernels that transformers installed in `root`."""
    return map(use_class_forward, compat.find_kernelized_modules(root))


def use_dense_attention(root: nn.Module) -> Iterator[UndoEntry]:
    """Yield the patches that replace flash attention, which rejects float32 and dense masks."""
    return (patch_attribute(*override) for override in compat.get_dense_attention_settings(root))


def use_reference_experts(root: nn.Module) -> Iterator[UndoEntry]:
    """Yield the patches that make experts multiply with torch functions, in any dtype."""
    return (patch_attribute(*override) for override in compat.get_reference_experts_settings(root))
