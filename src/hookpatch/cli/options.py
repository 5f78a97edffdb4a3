"""Options shared by the commands, and their conversion to a model, a dataset and a metric."""

import atexit
import dataclasses
import functools
import gc
import hashlib
import inspect
import json
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
lazy import torch
lazy import transformers
lazy from transformers.distributed import DistributedConfig

import hookpatch as hp
from hookpatch.errors import InputError, validate_count
lazy from hookpatch.inputs.records import MissingColumnError
lazy from hookpatch.utils.files import write_file_atomically


def make_option(name: str, text: str, **kwargs: Any) -> Any:
    """Return a typer option that accepts `name` with either hyphens or underscores."""
    spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
    return typer.Option(*spellings, help=text, **kwargs)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def get_default_device() -> str:
    """Return this rank's accelerator if the machine has one, or else the CPU."""
    if not torch.accelerator.is_available():
        return "cpu"
    return f"{torch.accelerator.current_accelerator()}:{os.environ.get('LOCAL_RANK', 0)}"


Device = Annotated[
    str | None,
    make_option("device", "cpu, cuda:1, mps, or auto for all devices. [default: a GPU if any]"),
]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"] | None,
    make_option("dtype", "How the weights are stored. [default: on a GPU as saved, else float32]"),
]
Precision = Annotated[
    Literal["float32", "native"],
    make_option("precision", "The arithmetic on 16-bit weights; native is faster and noisier."),
]
TensorParallel = Annotated[
    bool, make_option("tensor_parallel", "Shard the model's weights over the ranks of torchrun.")
]


@dataclasses.dataclass
class ModelOptions:
    model: Annotated[str, make_option("model", "A Hugging Face name or a directory.")] = "gpt2"
    device: Device = None
    dtype: Dtype = None
    precision: Precision = "float32"
    tensor_parallel: TensorParallel = False
    no_bos: Annotated[bool, make_option("no_bos", "Put no BOS token before the text.")] = False
    chat_template_kwargs: Annotated[
        str | None, make_option("chat_template_kwargs", 'JSON, such as {"enable_thinking": false}.')
    ] = None

    def load_model(self, name: str | None = None) -> hp.Model:
        # The imports create about a million long-lived objects, which GC would scan repeatedly.
        gc.disable()
        try:
            return self._load_model(name or self.model)
        finally:
            gc.freeze()
            gc.enable()
            atexit.register(gc.unfreeze)  # Otherwise triton reports its objects as leaks.

    def _load_model(self, name: str) -> hp.Model:
        transformers.logging.disable_progress_bar()
        bos = False if self.no_bos else None
        dtype = getattr(torch, self.dtype) if self.dtype else None
        try:
            template_kwargs = json.loads(self.chat_template_kwargs or "{}")
        except ValueError as error:
            raise InputError(f"--chat-template-kwargs is not valid JSON: {error}.") from None
        return hp.wrap(
            name,
            bos=bos,
            precision=self.precision,
            chat_template_kwargs=template_kwargs,
            dtype=dtype,
            **self._get_placement(),
        )

    def _get_placement(self) -> dict[str, Any]:
        """Return the keyword arguments of `wrap` that set the device placement of the weights."""
        if not self.tensor_parallel:
            device = self.device or get_default_device()
            return {"device_map": "auto"} if device == "auto" else {"device": device}
        if self.device:
            raise InputError(
                "--tensor-parallel gives each rank its own device; leave --device out."
            )
        if "WORLD_SIZE" not in os.environ:
            raise InputError(
                "--tensor-parallel needs several ranks. Start the command with "
                "`torchrun --nproc-per-node N -m hookpatch`."
            )
        return {"distributed_config": DistributedConfig(tp_plan="auto")}


@dataclasses.dataclass
class DataOptions:
    dataset: Annotated[
        Path | None,
        make_option("dataset", "Pairs; or texts for a sweep by loss. [default: bundled]"),
    ] = None
    example_index: Annotated[
        int, make_option("example_index", "The index of one pair, from 0; -1 for all.", min=-1)
    ] = -1
    metric: Annotated[
        Literal["logit_diff", "logit", "prob", "logprob", "prob_diff", "kl", "loss"],
        make_option("metric", "The metric to compute."),
    ] = "logit_diff"
    align: Annotated[
        Literal["ends"] | None, make_option("align", "How to align pairs of unequal length.")
    ] = None
    clean_column: Annotated[str | None, make_option("clean_column", "The clean prompts.")] = None
    corrupted_column: Annotated[
        str | None, make_option("corrupted_column", "The corrupted prompts.")
    ] = None
    answer_column: Annotated[str | None, make_option("answer_column", "The right answers.")] = None
    foil_column: Annotated[str | None, make_option("foil_column", "The wrong answers.")] = None

    @property
    def name(self) -> str:
        return "bundled IOI set" if self.dataset is None else str(self.dataset)

    def is_text_dataset(self) -> bool:
        """Return whether the metric needs no answers and the dataset has no pair columns."""
        if self.dataset is None or self.metric not in ("loss", "kl"):
            return False
        if self.clean_column or self.corrupted_column:
            return False
        try:
            with warnings.catch_warnings(action="ignore"):
                hp.read_pairs(self.dataset)
        except InputError as error:
            return isinstance(error, MissingColumnError) or self.dataset.suffix.lower() == ".txt"
        return False

    def read_texts(self, column: str | None) -> list[Any]:
        if self.dataset is None or self.metric not in ("loss", "kl"):
            raise InputError("--column needs a --dataset of texts, and --metric loss or kl.")
        texts = hp.read_texts(self.dataset, column=column)
        if self.example_index >= len(texts):
            raise InputError(f"--example-index: {self.name} has texts 0 to {len(texts) - 1}.")
        return texts if self.example_index < 0 else [texts[self.example_index]]

    def read_pairs(self) -> hp.Pairs:
        pairs = hp.read_pairs(
            self.dataset,
            clean=self.clean_column,
            corrupted=self.corrupted_column,
            answer=self.answer_column,
            foil=self.foil_column,
        )
        if pairs.unused and is_first_rank():
            names = ", ".join(map(repr, pairs.unused))
            print(f"{self.name}: these columns are not used: {names}.", file=sys.stderr)
        if self.example_index >= len(pairs):
            raise InputError(f"--example-index: {self.name} has pairs 0 to {len(pairs) - 1}.")
        is_missing = {"answer": self.metric not in ("kl", "loss") and not pairs.answers}
        is_missing["foil"] = self.metric == "prob_diff" and not pairs.foils
        for role in filter(is_missing.__getitem__, is_missing):
            raise InputError(
                f"{self.name} has no column of {role}s, only {list(pairs.records[0])}. Name one "
                f"with --{role}-column, or use --metric kl, which needs none."
            )
        return pairs if self.example_index < 0 else pairs[self.example_index]

    def build_metric(self, pairs: hp.Pairs) -> Any:
        if self.metric in ("kl", "loss"):
            return hp.kl_divergence() if self.metric == "kl" else hp.loss()
        foils = [pairs.foils] if self.metric in ("logit_diff", "prob_diff") else []
        return getattr(hp, self.metric)(pairs.answers, *foils)


@dataclasses.dataclass
class JobOptions:
    output: Annotated[Path, make_option("output", "The output directory.")] = Path("results")
    batch_size: Annotated[
        int | None,
        make_option("batch_size", "The maximum number of rows in a forward pass.", min=1),
    ] = None
    format: Annotated[Literal["png", "pdf", "svg"], make_option("format", "Of the figures.")] = (
        "png"
    )

    @property
    def is_reporting_rank(self) -> bool:
        """Whether this process prints and writes the results. Under torchrun, only rank 0 does."""
        return is_first_rank()

    @contextmanager
    def manage_checkpoint(self, *checkpoint_key: object) -> Iterator[dict[str, Any]]:
        """Yield the library's options for a resumable run, and delete its checkpoint on success.

        `checkpoint_key` distinguishes this command's checkpoint from others in the output
        directory, which must not be deleted.
        """
        self.check_writable()
        checkpoint_name = hashlib.sha256(repr(checkpoint_key).encode()).hexdigest()[:16]
        checkpoint = self.output / ".checkpoint" / checkpoint_name
        world_size = int(os.environ.get("WORLD_SIZE", 1))
        yield {
            "batch_size": self.batch_size,
            "checkpoint": checkpoint,
            "distributed": world_size > 1,
        }
        if self.is_reporting_rank:
            shutil.rmtree(checkpoint, ignore_errors=True)
            with suppress(OSError):
                checkpoint.parent.rmdir()

    def write_result(
        self, name: str, result: Any, figure: Any, text: str, **page_options: Any
    ) -> None:
        """Write the result's files, then print `text`, so that a closed pipe loses no file."""
        if not self.is_reporting_rank:
            return
        paths = [
            self.output / f"{name}.{extension}"
            for extension in ("safetensors", self.format, "html")
        ]
        with write_file_atomically(*paths) as (data_path, figure_path, page_path):
            result.save(data_path)
            figure.savefig(figure_path)
            result.to_html(page_path, **page_options)
        print(f"{text}\nWrote {paths[0]}, {paths[1]} and {paths[2]}")

    def check_writable(self) -> None:
        directories = (self.output, *self.output.absolute().parents)
        try:
            tempfile.TemporaryFile(dir=next(filter(Path.exists, directories))).close()
        except OSError as error:
            raise InputError(
                f"--output {self.output} cannot be written to: {error.strerror}."
            ) from None


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose each field of the dataclass parameters of `command` as a separate typer option."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation
        for name, p in parameters.items()
        if dataclasses.is_dataclass(p.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flattened = [
        p
        for name in parameters
        for p in (fields[name].values() if name in groups else [parameters[name]])
    ]

    @functools.wraps(command)
    def run_command(**values: Any) -> None:
        group_instances = {
            name: group(**{f: values.pop(f) for f in fields[name]})
            for name, group in groups.items()
        }
        command(**group_instances, **values)

    run_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [p.replace(kind=p.KEYWORD_ONLY) for p in flattened]
    )
    run_command.__annotations__ = {p.name: p.annotation for p in flattened}
    return run_command


def parse_int_list(flag: str, text: str | None) -> list[int] | None:
    """Parse a list of integers and ranges such as "0,3,8-11". Return None if `text` is empty."""
    parts = [re.fullmatch(r"\s*(-?\d+)(?:-(\d+))?\s*", part) for part in (text or "0").split(",")]
    ranges = [(int(part[1]), int(part[2] or part[1])) for part in parts if part]
    if len(ranges) < len(parts) or any(first > last for first, last in ranges):
        raise InputError(f"{flag} {text!r} is not a list of numbers like 0,3,8-11.")
    for first, last in ranges:
        validate_count(flag, range(first, last + 1))
    return [n for first, last in ranges for n in range(first, last + 1)] if text else None
