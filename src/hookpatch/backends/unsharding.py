"""Supports models whose weights are sharded across ranks by tensor parallelism or FSDP2.

Such a model's weights are `DTensor`s. Under tensor parallelism each rank also holds only its own
heads and neurons, so an index would address a different unit on each rank. `unshard_activations`
replicates every activation on every rank. The weights stay sharded, and each rank still computes
only its shard of each linear layer.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn
lazy from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from hookpatch.backends.rank_group import RankGroup, find_rank_group
from hookpatch.backends.reference_kernels import use_class_forward
from hookpatch.errors import InputError
from hookpatch.hooks.modes import FunctionMode
from hookpatch.hooks.state import attach_forward_hook, patch_attribute
from hookpatch.hooks.tensors import iter_tensors, map_tensors
from hookpatch.utils import compat

_METADATA_FUNCTIONS = frozenset(
    {"__set__", "__len__", "__hash__", "__repr__", "size", "dim", "numel", "element_size"}
    | {"is_floating_point", "requires_grad_", "new_empty", "new_zeros"}
    | {"register_hook", "register_post_accumulate_grad_hook"}
)
_VALUE_ATTRIBUTES = frozenset({"T", "mT", "data"})
# Relative to the input's norm. Nondeterminism from kernels that use atomics is far smaller.
_CHECKSUM_TOLERANCE = 1e-4
_MAX_PENDING_CHECKSUMS = 1024


def gather_tensor(tensor: Any) -> Tensor:
    """Return the full tensor of a `DTensor`. Any other tensor is returned unchanged."""
    if not compat.is_dtensor(tensor):
        return tensor
    with compat.disable_torch_functions():
        return _wait_for_collective(tensor.full_tensor())


def validate_parallelism(root: nn.Module) -> None:
    """Raise `InputError` if `root` uses parallelism whose activations cannot be gathered."""
    if setting := compat.find_unsupported_parallelism(root):
        raise InputError(
            f"The model uses {setting}, under which hookpatch cannot gather its activations. Use "
            "plain tensor parallelism (tp_plan='auto'), FSDP2 or device_map='auto' instead."
        )


def is_tensor_parallel(root: nn.Module) -> bool:
    return any(map(compat.has_parallel_forward, root.modules()))


def unshard_activations(root: nn.Module) -> Iterator[AbstractContextManager]:
    """Yield the patches that make each module of `root` take and return unsharded tensors."""
    for module in root.modules():
        if _has_parallel_experts(module):
            continue
        if compat.has_parallel_forward(module):
            yield use_class_forward(module)
        if compat.is_quantized(module):
            forward = functools.partial(_call_with_gathered_parameters, module, module.forward)
            yield patch_attribute(module, "forward", forward)
    if rank_group := find_rank_group(root):
        mode = _UnshardingMode(rank_group, compat.find_all_reduced_parameters(root))
        yield attach_forward_hook(root, lambda *_: mode.validate_inputs())
        yield mode


def unshard_tensor_parallel(root: nn.Module) -> Iterator[AbstractContextManager]:
    """Yield the `unshard_activations` patches for user-run passes, if `root` is tensor parallel.

    FSDP2 alone does not shard activations, and allows each rank to run different inputs.
    """
    if is_tensor_parallel(root):
        yield from unshard_activations(root)


def disable_fsdp_hooks(root: nn.Module) -> Iterator[AbstractContextManager]:
    """Yield the patches that bypass FSDP2's hooks, so its sharded weights multiply in parallel.

    A forward pass that exits early would corrupt the state of those hooks, and the backward hooks
    would write to `.grad`.
    """
    return (patch_attribute(*switch) for switch in compat.iter_fsdp_hook_removal_settings(root))


def _has_parallel_experts(module: nn.Module) -> bool:
    """Whether `module` holds experts that transformers runs in parallel on unsharded tensors."""
    return hasattr(module, "num_experts") and compat.has_parallel_forward(module)


def _call_with_gathered_parameters(
    module: nn.Module, forward: Callable, /, *args: Any, **kwargs: Any
) -> Any:
    """Gather the weights of a quantized layer for one call, as its kernel rejects `DTensor`s."""
    with ExitStack() as stack:
        for submodule in module.modules():
            if not _has_parallel_experts(submodule):
                full_parameters = map_tensors(gather_tensor, compat.get_parameter_table(submodule))
                stack.enter_context(
                    patch_attribute(submodule, compat.PARAMETERS_ATTRIBUTE, full_parameters)
                )
        return forward(*args, **kwargs)


class _UnshardingMode(FunctionMode):
    """Runs torch functions that combine unsharded activations with sharded parameters.

    Linear layers and embeddings compute in parallel. Any other function receives the gathered
    parameter. A parallel layer would mix the ranks' inputs if they differed, for example after an
    edit with unseeded noise, so input checksums are compared after each forward pass.

    Args:
        all_reduced_parameters: Unsharded parameters whose gradients transformers sums over the
            ranks, because it expects each rank to hold a partial gradient.
    """

    def __init__(self, rank_group: RankGroup, all_reduced_parameters: list[Tensor]) -> None:
        super().__init__()
        self._rank_group = rank_group
        self._all_reduced_ids = set(map(id, all_reduced_parameters))
        self._checksums: list[Tensor] = []

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        super().__exit__(error_type, error, traceback)
        if error is None:
            self.validate_inputs()

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [tensor for _, tensor in iter_tensors((args, kwargs))]
        if not any(map(self._is_distributed_parameter, tensors)) or not _is_value_read(func):
            return func(*args, **kwargs)
        is_parallel = len(args) > 1 and _has_contiguous_shards(args[1])
        if is_parallel and func is nn.functional.linear:
            self._add_checksum(args[0])
            return _run_parallel_linear(*args, **kwargs)
        if is_parallel and func is nn.functional.embedding:
            self._add_checksum(args[0].float().sin())
            return _run_parallel_embedding(args[0], args[1])
        args, kwargs = map_tensors(self._unshard_tensor, (args, kwargs))
        return func(*args, **kwargs)

    def _is_distributed_parameter(self, tensor: Tensor) -> bool:
        return _is_sharded_parameter(tensor) or id(tensor) in self._all_reduced_ids

    def _unshard_tensor(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._all_reduced_ids:
            return gather_tensor(tensor)
        with compat.disable_torch_functions():
            alias = tensor.view_as(tensor)
            if alias.grad_fn:
                # Each rank now has the full gradient, so divide it to cancel the all-reduce sum.
                rank_count = compat.get_tensor_parallel_size(self._rank_group.mesh)
                alias.register_hook(lambda gradient: gradient / rank_count)
        return alias

    def _add_checksum(self, x: Tensor) -> None:
        with compat.disable_torch_functions():
            x = x.detach()
            norm = torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32))
            sums = x.reshape(-1, x.shape[-1]).sum(0, dtype=norm.dtype)
            # Use non-uniform factors, because a plain sum would miss every zero-mean edit.
            factors = torch.arange(len(sums), device=x.device, dtype=norm.dtype).square().cos()
            self._checksums.append(torch.stack([sums @ factors, norm]).float())
        if len(self._checksums) >= _MAX_PENDING_CHECKSUMS:
            self.validate_inputs()

    def validate_inputs(self) -> None:
        """Raise `InputError` if the ranks' activations have differed since the previous call."""
        checksums = self._checksums
        self._checksums = []
        if not checksums:
            return
        with compat.disable_torch_functions():
            sums, norms = torch.stack(checksums).unbind(1)
            errors = (sums - self._rank_group.broadcast_tensor(sums)).abs()
            differs = bool((errors > _CHECKSUM_TOLERANCE * norms).any())
        if self._rank_group.is_true_on_any_rank(differs):
            raise InputError(
                "The ranks of this sharded model computed different activations, which would mix. "
                "Give every rank the same inputs and edits, and the same torch.manual_seed if "
                "anything is random."
            )


def _is_sharded_parameter(tensor: Tensor) -> bool:
    return compat.is_dtensor(tensor) and isinstance(tensor, nn.Parameter)


def _is_value_read(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "") in _VALUE_ATTRIBUTES
    is_in_place = name.endswith("_") and not name.endswith("__")
    return name not in _METADATA_FUNCTIONS and not is_in_place


def _has_contiguous_shards(weight: Any) -> bool:
    """Whether each rank holds one block of rows or one block of columns of a matrix."""
    if not compat.is_dtensor(weight) or weight.ndim != 2:
        return False
    shards = [placement for placement in weight.placements if not placement.is_replicate()]
    return len(shards) == 1 and type(shards[0]) is Shard


def _get_sharded_axis(weight: Any) -> int:
    return next(placement.dim % 2 for placement in weight.placements if placement.is_shard())


def _get_placements(weight: Any, placement: Any) -> list[Any]:
    """Return `placement` for the mesh axis that shards `weight`, and `Replicate` for the others."""
    return [
        placement if weight_placement.is_shard() else Replicate()
        for weight_placement in weight.placements
    ]


def _run_parallel_linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    last_axis = Shard(x.ndim - 1)
    if _get_sharded_axis(weight) == 0:
        local_input = _shard_input(x, weight, Replicate(), Partial())
        output_placement: Any = last_axis
    else:
        local_input = _shard_input(x, weight, last_axis, last_axis)
        output_placement = Partial()
    local_output = nn.functional.linear(local_input, _get_local_shard(weight))
    output = _gather_output(local_output, weight, output_placement, weight.shape[0])
    return output if bias is None else output + gather_tensor(bias)


def _run_parallel_embedding(ids: Tensor, weight: Any) -> Tensor:
    table = _get_local_shard(weight)
    if _get_sharded_axis(weight) == 1:
        return _gather_output(table[ids], weight, Shard(ids.ndim), weight.shape[1])
    local_ids = ids - compat.get_shard_offset(weight)[0]
    is_local = (local_ids >= 0) & (local_ids < len(table))
    rows = table[local_ids * is_local] * is_local[..., None]
    return _gather_output(rows, weight, Partial(), weight.shape[1])


def _get_local_shard(weight: Any) -> Tensor:
    with compat.disable_torch_functions():
        return weight.to_local()


def _shard_input(x: Tensor, weight: Any, placement: Any, gradient_placement: Any) -> Tensor:
    """Return this rank's shard of the full tensor `x`, on the mesh of `weight`."""
    with compat.disable_torch_functions():
        mesh = weight.device_mesh
        replicated = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        distributed = replicated.redistribute(placements=_get_placements(weight, placement))
        return distributed.to_local(grad_placements=_get_placements(weight, gradient_placement))


def _gather_output(local: Tensor, weight: Any, placement: Any, width: int) -> Tensor:
    """Return the full `[..., width]` tensor, given this rank's shard or partial sum `local`."""
    with compat.disable_torch_functions():
        shape = torch.Size([*local.shape[:-1], width])
        distributed = DTensor.from_local(
            local,
            weight.device_mesh,
            _get_placements(weight, placement),
            shape=shape,
            stride=torch.empty(shape, device="meta").stride(),
        )
        # The copy allows in-place writes, which autograd forbids on the view that DTensor returns.
        return _wait_for_collective(distributed.full_tensor()).clone(
            memory_format=torch.contiguous_format
        )


def _wait_for_collective(tensor: Any) -> Tensor:
    """Return the result of a collective operation as a plain tensor."""
    return tensor.wait() if hasattr(tensor, "wait") and not tensor.requires_grad else tensor
