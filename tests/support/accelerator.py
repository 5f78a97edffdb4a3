"""A simulated accelerator that enforces CUDA's or MPS's device rules and computes on the CPU.

`register_device` adds the device type "sim" to the whole process, so tests run this as a script:
`python accelerator.py SCENARIO` prints, as JSON, the traceback of each public call that failed.

The rules: an operation cannot mix devices, a device tensor cannot be converted to numpy, CPU
generators are rejected, and an out-of-bounds index is fatal even if the exception is caught.
No real kernel runs, so the simulation does not measure speed.
"""

import json
import sys
import traceback
import warnings
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from unittest import mock

import accelerate
import numpy as np
import torch
from torch import nn
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

import hookpatch as hp
from hookpatch.engine.executors.packed.forward_pass import PackedForwardPass
from hookpatch.utils import provenance

from support.methods import CLEAN, CORRUPTED, METRIC, TEXTS, get_scenario_methods
from support.tensor_cores import emulate_tensor_cores
from support.zoo import build_tiny_model


@dataclass
class DeviceState:
    has_float64: bool = True
    free_bytes: int = 2**34
    max_element_count: float = np.inf
    """Allocating a tensor with more elements than this raises an out-of-memory error."""
    fatal_errors: list = field(default_factory=list)
    transfers: Counter = field(default_factory=Counter)
    random_states: list = field(default_factory=lambda: [11, 12])


device_state = DeviceState()


class Backend(backend_registration._DummyBackendModule):
    def device_count(self):
        return 2

    def manual_seed_all(self, seed):
        device_state.random_states[:] = seed, seed

    def get_rng_state(self, device=0):
        return device_state.random_states[device]

    def set_rng_state(self, state, device=0):
        device_state.random_states[device] = state

    def recommended_max_memory(self):
        return device_state.free_bytes

    def current_allocated_memory(self):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


class SimulatedTensor(torch.Tensor):
    """A tensor that reports the simulated device and stores its data in the CPU tensor `local`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_mps = property(lambda self: not device_state.has_float64)

    @staticmethod
    def __new__(cls, local, device):
        if local.dtype == torch.float64 and not device_state.has_float64:
            raise TypeError("This device has no float64.")
        geometry = local.shape, local.stride(), local.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *geometry, dtype=local.dtype, device=device)
        tensor.local = local
        return tensor

    def __repr__(self):
        return f"Remote({self.local!r})"

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self):
        raise TypeError("A tensor on a device is no numpy array.")

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch_operation(operation, args, kwargs or {})


class SimulatedDeviceMode(TorchDispatchMode):
    """Dispatches to the simulated device, including factory functions with no tensor argument."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch_operation(operation, args, kwargs or {})


def _map_tensors(function, value):
    """Apply a function to the tensors in lists and tuples. torch's `tree_map` is far slower."""
    if isinstance(value, (list, tuple)):
        return type(value)([_map_tensors(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _dispatch_operation(operation, args, kwargs):
    name, tensors = operation.overloadpacket.__name__, []
    _map_tensors(tensors.append, (*args, *kwargs.values()))
    remote, requested_device = (
        [t for t in tensors if isinstance(t, SimulatedTensor)],
        kwargs.get("device"),
    )
    if not remote and getattr(requested_device, "type", None) != "sim":
        return operation(*args, **kwargs)
    if operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        with SimulatedDeviceMode():
            return operation.decompose(*args, **kwargs)
    _enforce_device_rules(name, args, kwargs, tensors)
    device = args[0].device if name == "copy_" else requested_device or remote[0].device
    result = _run_on_cpu(
        operation, name, args, kwargs | ({"device": "cpu"} if requested_device else {})
    )
    if device.type != "sim":
        return result
    written = {id(t.local): t for t in remote} if operation._schema.is_mutable else {}

    def wrap_output(value):
        if not operation.is_view and value.numel() > device_state.max_element_count:
            raise torch.OutOfMemoryError("The simulated device is out of memory.")
        if id(value) in written and written[id(value)].shape == value.shape:
            return written[id(value)]
        with torch.inference_mode(remote[0].is_inference()) if operation.is_view else nullcontext():
            return SimulatedTensor(value, torch.device("sim", device.index or 0))

    return _map_tensors(wrap_output, result)


def _enforce_device_rules(name, args, kwargs, tensors):
    if kwargs.get("generator") is not None:
        raise RuntimeError("A generator of the CPU was used on the device.")
    device_state.transfers["syncs"] += name in (
        "_local_scalar_dense",
        "nonzero",
        "equal",
        "allclose",
    )
    if name in ("copy_", "_to_copy"):
        source = args[name == "copy_"].device
        target = args[0].device if name == "copy_" else kwargs.get("device") or source
        device_state.transfers["syncs" if target.type == "cpu" else "uploads"] += source != target
    elif not name.startswith("new_") and not name.endswith("_like"):
        is_indexing = name.strip("_") in ("index", "index_put", "index_put_impl")
        indices = {id(i) for i in args[1] if i is not None and i.is_cpu} if is_indexing else ()
        device_state.transfers["uploads"] += len(indices)
        devices = {t.device for t in tensors if id(t) not in indices and (t.ndim or not t.is_cpu)}
        if len(devices) > 1:
            raise RuntimeError(f"{name} got tensors of {sorted(map(str, devices))}.")


def _run_on_cpu(operation, name, args, kwargs):
    args, values = _map_tensors(lambda t: getattr(t, "local", t), (args, [*kwargs.values()]))
    if name in ("mm", "bmm", "addmm") and torch.backends.cuda.matmul.fp32_precision == "tf32":
        args = [operand.half().to(operand) for operand in args]  # float16 has TF32's 10 bits.
    if name in ("mm", "bmm") and len(args) == 2 and args[0].element_size() == 2 and not kwargs:
        return operation(args[0].float(), args[1].float()).to(args[0].dtype)  # CPUs are slow at it.
    try:
        return operation(*args, **dict(zip(kwargs, values, strict=True)))
    except (IndexError, RuntimeError) as error:
        if "out of bounds" in str(error) or "index out of range" in str(error):
            device_state.fatal_errors.append(f"{name}: {error}")
        raise


def move_to_one_device(module):
    moved = {}
    for submodule in module.modules():
        for table, wrap in (
            (submodule._parameters, nn.Parameter),
            (submodule._buffers, torch.detach),
        ):
            for name, tensor in table.items():
                if tensor is not None:
                    table[name] = moved.setdefault(tensor, wrap(tensor.detach().to("sim:0")))
    return module


def split_across_two_devices(module):
    device_map = {f"model.layers.{i}": f"sim:{i // 2}" for i in range(4)}
    device_map |= {"model.embed_tokens": "sim:0", "model.rotary_emb": "sim:0"}
    return accelerate.dispatch_model(
        module, device_map | {"model.norm": "sim:1", "lm_head": "sim:1"}
    )


def collect_failures(scenario):
    """Return a dict from each call's name to its traceback under `scenario`, or None on success."""
    family, dtype = {"cuda in 16 bits": "gpt2"}.get(scenario, "llama"), torch.float32
    dtype = torch.bfloat16 if "16 bits" in scenario else dtype
    cpu_model, failures = hp.wrap(build_tiny_model(family).to(dtype)), {}
    move_to_device = split_across_two_devices if "two devices" in scenario else move_to_one_device
    with SimulatedDeviceMode():
        model = hp.wrap(move_to_device(build_tiny_model(family).to(dtype)))
    for name, method in get_scenario_methods(scenario).items():
        expected = np.asarray(method(cpu_model), float)
        with ExitStack() as stack:
            _set_up_scenario(scenario, stack)
            try:
                actual = np.asarray(method(model), float)
                # Only these two calls use the model's native 16-bit or TF32 arithmetic.
                is_rounded = "tf32" in scenario or dtype != torch.float32
                if is_rounded and name in ("by hand", "generate"):
                    assert np.linalg.norm(actual - expected) <= 3e-2 * np.linalg.norm(expected)
                else:
                    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
                assert not device_state.fatal_errors, device_state.fatal_errors[0]
                assert "tf32" not in scenario or torch.backends.cuda.matmul.fp32_precision == "tf32"
                failures[name] = None
            except Exception:
                failures[name] = "".join(traceback.format_exc().splitlines(True)[-14:])
    return failures


def _set_up_scenario(scenario, stack):
    device_state.__init__(has_float64="mps" not in scenario)
    stack.enter_context(SimulatedDeviceMode())
    if scenario == "cuda in 16 bits":
        stack.enter_context(emulate_tensor_cores("sim"))
    if "newer tf32" in scenario:
        stack.enter_context(torch.device("sim:0"))
        stack.callback(setattr, torch.backends.cuda.matmul, "fp32_precision", "none")
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    if scenario == "older tf32":
        stack.callback(torch.set_float32_matmul_precision, "highest")
        torch.set_float32_matmul_precision("high")


def count_uploads_per_pass(run_sweep):
    """Return the maximum number of host-to-device copies in any packed forward pass of a sweep."""
    run, counts = PackedForwardPass.run_blocks, []

    def run_counted(forward_pass, last):
        device_state.transfers.clear()
        stream = run(forward_pass, last)
        counts.append(device_state.transfers.total())
        return stream

    with (
        mock.patch.object(PackedForwardPass, "run_blocks", run_counted),
        # This check synchronizes once in each public call, and not in each pass.
        mock.patch("hookpatch.hooks.edits.validate_row_independence"),
    ):
        run_sweep()
    return max(counts)


def count_uploads_by_edit(model):
    width = model.module.config.hidden_size
    features = hp.Site("resid_post", basis=hp.Directions(torch.eye(width, device="sim:0")[:3]))
    pair = model, CLEAN, CORRUPTED, METRIC
    sweeps = {
        "copy": lambda: hp.patch_sweep(*pair, site="head", rung="tokens"),
        "basis": lambda: hp.patch_sweep(*pair, site=features, rung="tokens"),
        "add": lambda: hp.steering_sweep(model, CLEAN, METRIC, torch.ones(width), rung="tokens"),
        "function": lambda: hp.ablation_sweep(
            model, CLEAN, METRIC, site="head", fill=torch.neg, rung="tokens"
        ),
    }
    return {name: count_uploads_per_pass(run_sweep) for name, run_sweep in sweeps.items()}


def collect_measurements():
    """Return measurements of out-of-memory recovery, transfer counts and RNG states."""
    device_state.__init__()
    large_calls = {
        "sweep": lambda m: hp.ablation_sweep(m, TEXTS, METRIC, site="head", layers=3).patched,
        "gradients": lambda m: hp.score_edges(m, TEXTS, TEXTS[::-1], METRIC, method="eap").values,
        "capture": lambda m: hp.capture(m, TEXTS * 2, "mlp_out")["mlp_out"],
        "lens": lambda m: hp.logit_lens(m, TEXTS).top_prob,
        "patchscope": lambda m: hp.patchscope(m, TEXTS, source_layer=range(4)).top_probs,
        "generate": lambda m: m.generate(TEXTS * 4, max_new_tokens=2, min_new_tokens=2),
    }
    cpu_model, measurements = hp.wrap(build_tiny_model("llama")), {}
    expected = {name: np.asarray(call(cpu_model)) for name, call in large_calls.items()}
    with SimulatedDeviceMode():
        model = hp.wrap(move_to_one_device(build_tiny_model("llama")))
        model.check()
        model.generate(CLEAN, do_sample=True, seed=5, max_new_tokens=1)
        measurements["random states"] = device_state.random_states
        for neurons in (4, 96):
            device_state.transfers.clear()
            site = hp.Site("neuron", neuron=range(neurons))
            hp.patch_sweep(
                model, CLEAN, CLEAN[::-1], METRIC, site=site, by=("layer", "neuron"), rung="tokens"
            )
            measurements[f"transfers for {neurons} neurons"] = device_state.transfers.total()
        measurements["uploads in a pass"] = count_uploads_by_edit(model)
        hp.score_edges(model, CLEAN, CLEAN[::-1], METRIC, method="eap")
        for name, call in large_calls.items():
            device_state.max_element_count = 200_000 if name == "gradients" else 20_000
            is_close = np.allclose(call(model), expected[name], atol=1e-3, equal_nan=True)
            measurements[f"{name} in little memory"] = bool(is_close)
    return measurements


def register_device():
    backend_registration._setup_privateuseone_for_python_backend("sim", Backend())
    torch._C._set_only_lift_cpu_tensors(True)  # Also dispatch `torch.tensor(device=...)`.
    # Autograd has a worker thread for the first device only.
    torch.autograd.grad = torch.autograd.set_multithreading_enabled(False)(torch.autograd.grad)
    torch.accelerator.empty_cache = lambda: None


if __name__ == "__main__":
    register_device()
    warnings.simplefilter("ignore")
    provenance.warn = lambda message, category: device_state.fatal_errors.append(message)
    print(
        json.dumps(
            collect_measurements() if sys.argv[1] == "facts" else collect_failures(sys.argv[1])
        )
    )
