"""`Options`: execution settings, which never change a result."""

import sys
from dataclasses import dataclass, replace
from typing import Literal, get_args

from tqdm.auto import tqdm

from hookpatch.errors import validate_choice, validate_minimum
from hookpatch.utils.files import PathLike

ExecutorName = Literal["tokens", "layers", "stacked", "plain"]
EXECUTOR_NAMES: tuple[ExecutorName, ...] = get_args(ExecutorName)
"""The executor names, from the fastest to the reference, which makes no assumptions."""


@dataclass(frozen=True)
class Options:
    batch_size: int | None = None
    progress: bool | None = None
    rung: ExecutorName | None = None
    checkpoint: PathLike | None = None
    distributed: bool = False

    def __post_init__(self) -> None:
        validate_minimum("batch_size", self.batch_size, 1, maximum=None)
        if self.rung is not None:
            validate_choice("rung", self.rung, EXECUTOR_NAMES)

    def derive_preliminary_options(self) -> Options:
        """Return options for a short preliminary task, which every rank runs in full."""
        return replace(self, progress=False, checkpoint=None, distributed=False)

    def create_progress_bar(
        self, label: str, total: int | None, unit: str, hidden: bool = False
    ) -> tqdm:
        """Return a progress bar. With `progress=None`, it appears only for long tasks.

        A log file keeps every redraw, so non-interactive output is refreshed once a minute.
        """
        is_interactive = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        delay, interval = (2, 0.1) if is_interactive else (60, 60)
        return tqdm(
            desc=label,
            total=total,
            unit=unit,
            disable=hidden or self.progress is False,
            delay=0 if self.progress else delay,
            mininterval=interval,
            maxinterval=max(10, interval),
            leave=bool(self.progress),
        )
