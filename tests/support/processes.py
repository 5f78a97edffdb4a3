"""Launches subprocesses that can import the test helpers."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}
IS_EXHAUSTIVE = "EXHAUSTIVE_TESTS" in os.environ
"""Set by `nox -s differential`. It is an environment variable so that subprocesses inherit it."""


def run_two_ranks(*arguments):
    """Run two ranks under torchrun, connected over the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch_arguments = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, "-m", *launch_arguments, *map(str, arguments)]
    return subprocess.run(
        command, env=ENVIRONMENT | loopback, check=True, capture_output=True, text=True, timeout=900
    )
