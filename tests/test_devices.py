"""Every public call on a simulated accelerator, which `support/accelerator.py` describes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hookpatch.cli.options import get_default_device

from support.methods import get_scenario_methods
from support.processes import ENVIRONMENT

SCENARIOS = [
    "cuda in 16 bits",
    "mps in 16 bits",
    "older tf32",
    "two devices, a default device and newer tf32",
]


def run_scenario(scenario):
    program = Path(__file__).parent / "support" / "accelerator.py"
    process = subprocess.run(
        [sys.executable, program, scenario], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_call_on_simulated_device_matches_cpu(scenario):
    assert run_scenario(scenario) == dict.fromkeys(get_scenario_methods(scenario))


@pytest.mark.slow
def test_simulated_device_recovers_from_oom_limits_transfers_and_keeps_rng_state():
    measurements = run_scenario("facts")
    assert measurements.pop("random states") == [11, 12]
    assert measurements.pop("transfers for 96 neurons") < 1.2 * measurements.pop(
        "transfers for 4 neurons"
    )
    assert measurements.pop("uploads in a pass") == {"copy": 1, "basis": 1, "add": 1, "function": 1}
    assert len(measurements) == 6 and all(measurements.values()), measurements


def test_cli_selects_available_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    assert get_default_device() == "mps:0"
