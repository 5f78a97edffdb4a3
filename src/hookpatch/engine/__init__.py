"""Runs patched forward passes for all analysis methods. Import from here, not from submodules.

A method builds a `Plan` and runs one kind of task on it: `score_cells`, `estimate_effects`,
`record_activations`, `train_parameter` or `decode_prompts`. The `Runner` splits the plan's
sequences into microbatches that need no padding, and creates the fastest applicable `Executor` for
each. The `Verifier` compares a sample of the results with plain hooks. After a mismatch or an
exception, the next executor in the fallback chain repeats the task.

To add a kind of task, pass a `Task` to `run_task`. The task receives the executor of each
microbatch in turn, and opens forward passes on it.
"""

from hookpatch.engine.budget import Budget, MemoryDemand
from hookpatch.engine.errors import can_fall_back, describe_failure
from hookpatch.engine.executors.base import Executor
from hookpatch.engine.executors.passes import Pass
from hookpatch.engine.executors.requests import NO_CHANGE, Request
from hookpatch.engine.options import ExecutorName, Options
from hookpatch.engine.plan import Cell, Plan, PlanInputs, ValueSource
from hookpatch.engine.runner.checkpoint import ResultShard
from hookpatch.engine.runner.fingerprint import compute_digest
from hookpatch.engine.runner.search_cache import SearchCache
from hookpatch.engine.runner.task import ProgressCallback, Task, TaskOutput
from hookpatch.engine.tasks import gradients
from hookpatch.engine.tasks.decoding import decode_prompts
from hookpatch.engine.tasks.estimating import estimate_effects
from hookpatch.engine.tasks.recording import record_activations, run_reference
from hookpatch.engine.tasks.result import TaskResult, run_task
from hookpatch.engine.tasks.scoring import batch_requests, score_cells, score_requests
from hookpatch.engine.tasks.training import TrainingConfig, train_parameter
