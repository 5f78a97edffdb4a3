"""Run the benchmarks whose names contain any of the arguments, or all of them.

Each prints Markdown rows. Results are compared as well as timed: a mismatch is an error, and a
missed target is only reported.
"""

import importlib
import os
import sys

import torch
import transformers
from harness import BENCHMARKS, CHECK_TIMERS, HEADER, format_value_row, measure_peak_flops

from hookpatch.adapters.kernels import measure_onednn_speedup

SUBJECTS = "sweeps edits precision circuits scopes memory looking features learning everything gpu"
for subject in SUBJECTS.split():
    importlib.import_module(f"bench_{subject}")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

if __name__ == "__main__":
    print(
        f"{os.cpu_count()} cores ({torch.backends.cpu.get_cpu_capability()}), torch "
        f"{torch.__version__}, transformers {transformers.__version__}. oneDNN multiplies "
        f"{measure_onednn_speedup(False):.2f}x as fast as torch's default here, and products "
        f"peak at {measure_peak_flops() / 1e9:.0f} GFLOP/s.\n\n{HEADER}"
    )
    for timer in CHECK_TIMERS:
        timer.patch_checks()
    for name, benchmark in BENCHMARKS.items():
        if any(part in name for part in sys.argv[1:] or [""]):
            for row in benchmark():
                print(row, flush=True)
            for timer in CHECK_TIMERS:
                if largest := max(timer.fractions, default=0):
                    print(
                        format_value_row(
                            f"{name}: the fraction of {timer.name}", largest, most=timer.target
                        )
                    )
                timer.fractions.clear()
