"""`Upcasting`: float32 arithmetic on 16-bit weights, with no float32 copy of the model.

Most patching effects are smaller than bfloat16's rounding error. Inside this mode, torch functions
therefore receive their 16-bit operands in float32, and no result is rounded to 16 bits. The model's
own code runs unchanged. A product with a weight uses a split product if the device supports it.
Otherwise the weight is upcast for the duration of the operation.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hookpatch.backends import split_products
from hookpatch.hooks.modes import FunctionMode
from hookpatch.hooks.tensors import map_tensors
from hookpatch.utils import compat

HALF_DTYPES = (torch.float16, torch.bfloat16)
TERM_COUNT: ContextVar[int | None] = ContextVar("hookpatch_term_count", default=None)
"""The number of terms in a split product. 0 upcasts the weight instead, and None keeps the model's
native arithmetic."""

# These functions do no arithmetic. Skipping them lets a large weight be sliced before it is upcast.
_NON_COMPUTING_FUNCTIONS = frozenset(
    {"__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "stride", "data_ptr"}
    | {"t", "transpose", "permute", "view", "reshape", "unflatten", "split", "chunk", "unbind"}
    | {"select", "narrow", "detach", "is_contiguous", "is_floating_point", "element_size"}
    | {"untyped_storage", "requires_grad_", "cpu", "view_as"}
    | {"register_hook", "register_post_accumulate_grad_hook"}
)
# A CPU multiplies fastest by a chunk that fits its cache. On an accelerator the chunks only bound
# the memory, as an upcast unembedding may take gigabytes.
_CPU_CHUNK_ELEMENTS = 2**22
_ACCELERATOR_CHUNK_ELEMENTS = 2**27


class Upcasting(FunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._half_originals = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in _NON_COMPUTING_FUNCTIONS or TERM_COUNT.get() is None:
            return func(*args, **kwargs)
        return _HANDLERS.get(name, Upcasting._call_upcast)(self, func, args, kwargs)

    def upcast_value(self, value: Any) -> Any:
        """Convert a 16-bit tensor or dtype to float32, recursing into lists and tuples."""
        if isinstance(value, Tensor):
            if value.dtype not in HALF_DTYPES:
                return value
            upcast = value.float()
            if torch.is_grad_enabled():
                self._half_originals[upcast] = value
            return upcast
        if type(value) in (list, tuple):
            return type(value)(map(self.upcast_value, value))
        return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value

    def _call_upcast(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call `func` with every argument upcast, except a tensor that it writes to."""
        name = getattr(func, "__name__", "")
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written_count = int(is_in_place)
        kwargs = {
            key: arg if key == "out" else self.upcast_value(arg) for key, arg in kwargs.items()
        }
        return func(*args[:written_count], *map(self.upcast_value, args[written_count:]), **kwargs)

    def _call_lookup(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Upcast only the selected rows, not the whole embedding table."""
        return self.upcast_value(func(*args, **kwargs))

    def _call_getitem(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = func(*args)
        return (
            self.upcast_value(result)
            if result.dtype in HALF_DTYPES and _is_advanced_index(args[1])
            else result
        )

    def _call_cast(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Skip a cast to 16 bits, unless the tensor is a 16-bit weight that accelerate may move."""
        tensor = args[0]
        if tensor.dtype in HALF_DTYPES:
            return func(*args, **kwargs)
        if len(args) == 2 and not kwargs and isinstance(args[1], torch.dtype):
            return func(tensor, self.upcast_value(args[1]))
        target = func(tensor.new_empty(0), *args[1:], **kwargs)
        if isinstance(target, Tensor) and target.dtype in HALF_DTYPES:
            return tensor.to(target.device, torch.float32, copy=kwargs.get("copy", False))
        return func(*args, **kwargs)

    def _call_linear(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        if len(args) < 2 or args[1].ndim != 2 or args[1].dtype not in HALF_DTYPES:
            return self._call_upcast(func, args, kwargs)
        x = self.upcast_value(args[0])
        weight = args[1]
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        if term_count := get_term_count(x, weight):
            output = split_products.multiply_split(x, weight.T, term_count)
            return output if bias is None else output.add_(bias)
        max_elements = _CPU_CHUNK_ELEMENTS if weight.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS
        row_count = max(1, max_elements // weight.shape[1])
        chunks = weight.split(row_count)
        biases = [None] * len(chunks) if bias is None else self.upcast_value(bias).split(row_count)
        pairs = zip(chunks, biases, strict=True)
        outputs = [func(x, self.upcast_value(chunk), chunk_bias) for chunk, chunk_bias in pairs]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)

    def _call_matmul(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        if len(args) == 2 and not kwargs and (term_count := get_term_count(*args)):
            x, weight = args
            if weight.ndim == 2 or (x.ndim == weight.ndim == 3 and len(x) == len(weight)):
                return split_products.multiply_split(x, weight, term_count)
        return self._call_upcast(func, args, kwargs)

    def _call_addmm(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        if len(args) == 3 and not kwargs and (term_count := get_term_count(*args[1:])):
            return split_products.multiply_split(args[1], args[2], term_count).add_(args[0])
        return self._call_upcast(func, args, kwargs)

    def _call_grouped_mm(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        x, weights, *others = args
        others += [value for value in kwargs.values() if value is not None]
        has_only_offsets = len(others) == 1 and (x.ndim, weights.ndim) == (2, 3)
        if has_only_offsets and (term_count := get_term_count(x, weights)):
            return split_products.multiply_grouped_split(x, weights, others[0], term_count)
        return self._call_upcast(func, args, kwargs)

    def _call_attention(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Expand grouped keys and values. CUDA's float32 GQA kernel materializes the pattern."""
        if kwargs.get("enable_gqa") and len(args) >= 3 and args[0].is_cuda:
            group_size = args[0].shape[-3] // args[1].shape[-3]
            keys_and_values = (tensor.repeat_interleave(group_size, -3) for tensor in args[1:3])
            args = args[0], *keys_and_values, *args[3:]
            kwargs = kwargs | {"enable_gqa": False}
        return self._call_upcast(func, args, kwargs)

    def pack_saved_tensor(self, saved: Tensor) -> Callable[[], Tensor]:
        """Save the 16-bit weight for backward, so the graph does not hold the model in float32."""
        base = compat.get_view_base(saved)
        version = compat.get_tensor_version(saved)
        original = self._half_originals.get(saved if base is None else base)
        if original is None or version:
            return functools.partial(_validate_unmodified, saved.detach(), version)
        layout = saved.shape, saved.stride(), saved.storage_offset()
        return lambda: original.float().as_strided(*layout)

    @staticmethod
    def unpack_saved_tensor(packed: Callable[[], Tensor]) -> Tensor:
        return packed()


_HANDLERS: dict[str, Callable] = {
    name: handler
    for handler, names in {
        Upcasting._call_lookup: "embedding index_select new_zeros new_ones new_empty",
        Upcasting._call_getitem: "__getitem__",
        Upcasting._call_cast: "to type type_as half bfloat16",
        Upcasting._call_linear: "linear",
        Upcasting._call_matmul: "matmul __matmul__ mm bmm",
        Upcasting._call_addmm: "addmm",
        Upcasting._call_grouped_mm: "_grouped_mm grouped_mm_fallback",
        Upcasting._call_attention: "scaled_dot_product_attention",
    }.items()
    for name in names.split()
}


def get_term_count(x: Tensor, weight: Tensor) -> int:
    """Return the number of terms if `x @ weight` is to be a split product, and otherwise 0."""
    has_split_dtypes = weight.dtype in HALF_DTYPES and x.dtype == torch.float32
    if has_split_dtypes and weight.device.type in split_products.DEVICE_TYPES and x.numel():
        return TERM_COUNT.get() or 0
    return 0


def _validate_unmodified(saved: Tensor, version: int) -> Tensor:
    """Check that `saved` is still at `version`. Autograd skips this check for packed tensors."""
    if compat.get_tensor_version(saved) != version:
        raise RuntimeError("A tensor that a gradient needs was modified by an inplace operation.")
    return saved


def _is_advanced_index(index: Any) -> bool:
    """Whether indexing with `index` returns a copy, not a view. A scalar tensor gives a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(
        isinstance(part, list) or (isinstance(part, Tensor | np.ndarray) and part.ndim > 0)
        for part in parts
    )


def downcast_tensors(value: Any, dtype: torch.dtype) -> Any:
    """Return `value` with each float32 tensor in it converted to `dtype`."""
    return map_tensors(lambda t: t.to(dtype) if t.dtype == torch.float32 else t, value)
