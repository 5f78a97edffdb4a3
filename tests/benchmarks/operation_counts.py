"""Count what the jobs of `large_jobs.py` launch on the simulated device. Run it as a program.

The model has the 8B Llama's layers and heads at 1/32 of its widths. The device's memory shrinks by
the same factor, so that passes hold as many tokens as on an 80 GB GPU.
"""

import sys
import warnings
from unittest import mock

import harness
import large_jobs
import transformers

import hookpatch as hp
from hookpatch.engine import budget

from support import accelerator
from support.operation_counter import OperationCounter
from support.tensor_cores import emulate_tensor_cores

WIDTH_DIVISOR = 32
FREE_BYTES = 68e9 / WIDTH_DIVISOR
JOBS = {
    "1,024 heads, 8 pairs": large_jobs.make_sweep_job(*large_jobs.make_pairs(8, 15, 10)),
    "`capture`, 16 prompts of 128 tokens": large_jobs.make_capture_job(16, 128),
    "`score`, 16 texts of 128 tokens": large_jobs.make_score_job(16, 128),
    "`attribution_sweep`, 32 pairs of 20 tokens": large_jobs.make_attribution_job(32, 20),
    "EAP-IG, 32 pairs of 20 tokens": large_jobs.make_edges_job(32, 20),
    "`patchscope`, 36 rows, 5 new tokens": large_jobs.make_patchscope_job(6, 5),
}


def count_operations(module, function, argument):
    with OperationCounter(module) as counter:
        function(argument)
    return counter


def print_rows(label, job, module, model):
    baseline_counter = count_operations(module, job.run_baseline, module)
    counter = count_operations(module, job.run_hookpatch, model)
    for unit in ("kernels", "operations"):
        counts = counter.counts[unit], baseline_counter.counts[unit]
        print(harness.format_cost_row(label, counts[0], "bare hooks", counts[1], 4, unit))
    print(
        harness.format_value_row(
            f"{label}: linear layers in float32", counter.float32_fraction, most=0.02
        )
    )
    print(
        harness.format_value_row(f"{label}: transfers", accelerator.device_state.transfers.total())
    )


def main():
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "The model ranks the answers far down")
    accelerator.register_device()
    accelerator.device_state.free_bytes = int(FREE_BYTES)
    max_elements = budget._MAX_ACTIVATION_ELEMENTS // WIDTH_DIVISOR
    with (
        accelerator.SimulatedDeviceMode(),
        emulate_tensor_cores("sim"),
        mock.patch.object(budget, "_MAX_ACTIVATION_ELEMENTS", max_elements),
    ):
        config = large_jobs.get_llama_config(WIDTH_DIVISOR)
        module = accelerator.move_to_one_device(large_jobs.build_model(config, "cpu"))
        model = hp.wrap(module.requires_grad_(False))
        model.check()
        for label, job in JOBS.items():
            if any(part in label for part in sys.argv[1:] or [""]):
                print_rows(label, job, module, model)


if __name__ == "__main__":
    main()
