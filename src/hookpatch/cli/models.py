"""The command `hookpatch check`."""

from typing import Annotated

import typer

from hookpatch.cli.options import (
    Device,
    Dtype,
    ModelOptions,
    Precision,
    TensorParallel,
    is_first_rank,
)


def check(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a directory.")] = "gpt2",
    device: Device = None,
    dtype: Dtype = None,
    precision: Precision = "float32",
    tensor_parallel: TensorParallel = False,
) -> None:
    """Validate a model's sites, explain the unsupported ones, and report its executor (rung)."""
    report = ModelOptions(model, device, dtype, precision, tensor_parallel).load_model().check()
    if is_first_rank():
        print(report)
