"""A quick choice of the tests on simulated devices, in a process of their own. `pytest --device all` runs them all."""

import subprocess
import sys
from pathlib import Path

import pytest

_JOBS = "two-gpus and cpu-default or no-float64 and sim-default or not (-default or one-gpu)"
_CONTRACT = "two-gpus and (equal_the_cpus or qwen3_vl and not every_hook)"


def test_simulated_devices_give_the_cpus_results(request):
    if request.config.getoption("device"):
        pytest.skip("this run is on them already")
    chosen = f"test_contract and ({_CONTRACT}) or not test_contract and ({_JOBS})"
    arguments = ["-q", "--tb=short", "--device=all", "-k", chosen, "tests/devices", "tests/models/test_contract.py"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
