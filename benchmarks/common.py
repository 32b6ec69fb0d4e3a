"""What the benchmark scripts share."""

import platform
import statistics
import time
from pathlib import Path

import torch
import transformers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def hardware():
    info = Path("/proc/cpuinfo")
    names = (
        [line.partition(":")[2].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} threads"
    return (
        f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()}), {device}; "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )


def race(jobs, rounds):
    """Each job's seconds and output per round. A job takes the round's number; the order alternates."""
    seconds, outputs = {name: [] for name in jobs}, {name: [] for name in jobs}
    for number in range(rounds):
        for name in list(jobs)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            outputs[name].append(jobs[name](number))
            seconds[name].append(time.perf_counter() - start)
    return seconds, outputs


def report(title, seconds):
    """The first job is the peer, against which the others' ratios are taken round by round."""
    print(f"\n{title}")
    peer = next(iter(seconds.values()))
    for name, times in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(peer, times, strict=True)]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {name:44}{statistics.median(times):8.2f} s  {spread if times is not peer else ''}", flush=True)
