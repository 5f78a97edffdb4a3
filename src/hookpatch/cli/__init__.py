"""The command-line interface. It parses arguments and writes files, and has no analysis logic.

Commands use the library through `hookpatch`'s lazy exports, so that `--help` does not import torch.
"""

import io
import sys
import warnings

import typer

from hookpatch.cli import circuits, models, scopes, sweeps
from hookpatch.errors import FallbackWarning, HookpatchError, HookpatchWarning

app = typer.Typer(
    help="Causal interpretability on raw PyTorch hooks.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    circuits.run,
    sweeps.sweep,
    circuits.edges,
    scopes.lens,
    scopes.scope,
    models.check,
):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The encoding of a pipe on Windows cannot represent every token.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The printed result repeats the library's warnings, except for some fallback warnings.
    with warnings.catch_warnings(action="ignore", category=HookpatchWarning):
        warnings.simplefilter("default", FallbackWarning)
        try:
            app(prog_name="hookpatch")
        except HookpatchError as error:
            print(error, file=sys.stderr)
            sys.exit(2)
