"""A quick choice of the tests on accelerators, in a process of their own. `pytest --device` runs them all."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

_JOBS = "two-gpus and cpu-default or no-float64 and device-default or not (-default or one-gpu)"
_CONTRACT = "two-gpus and (equal_the_cpus or qwen3_vl and not every_hook)"
_CHOSEN = {
    "all": f"test_contract and ({_CONTRACT}) or not test_contract and ({_JOBS})",
    "cuda": "equal_the_cpus or not test_contract",
}


@pytest.mark.parametrize("devices", _CHOSEN, ids=["simulated", "cuda"])
def test_accelerators_give_the_cpus_results(request, devices):
    if request.config.getoption("device"):
        pytest.skip("this run is on them already")
    if devices == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    arguments = ["-q", "--tb=short", f"--device={devices}", "-k", _CHOSEN[devices]]
    arguments += ["tests/devices", "tests/models/test_contract.py"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
