"""Timing jobs side by side."""

import ctypes
import gc
import platform
import statistics
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil
import torch
import transformers
from torch.overrides import TorchFunctionMode

from ictlens.models.kernels import fast_kernels

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def hardware():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} threads"
    return (
        f"{name} ({torch.backends.cpu.get_cpu_capability()}), {device}; "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )


def in_memory(stored):
    """A fit's stored activations as one tensor, [row, layer, head, d_head]."""
    return torch.stack([stored.select(1, layer) for layer in range(stored.shape[1])], 1)


def clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def peak_memory():
    """Yields a list, which at the end holds the most megabytes that were in use beyond those at the start."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # or memory that an earlier job freed would hide this one's
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    process, done = psutil.Process(), threading.Event()

    def used():
        memory = process.memory_info()
        on_gpu = torch.cuda.memory_allocated() if torch.cuda.is_available() else 0
        return (memory.rss - getattr(memory, "shared", 0) + on_gpu) / 1e6

    before, peak = used(), [0.0]

    def watch():
        while not done.wait(0.05):
            peak[0] = max(peak[0], used() - before)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


@cache
def limits(device, dtype):
    """This device's best rate of matrix products, in operations a second, and of reading weights, in bytes."""

    def best(rows, weights):
        x, times = torch.ones(rows, weights[0].shape[1], device=device, dtype=dtype), []
        for _ in range(5):
            with fast_kernels(device, dtype, weights[0].shape[1]):
                start = clock()
                for weight in weights:
                    torch.nn.functional.linear(x, weight)
                times.append(clock() - start)
        return min(times)

    weights = [torch.ones(4096, 4096, device=device, dtype=dtype) for _ in range(6)]
    return 2 * 1024 * 4096**2 / best(1024, weights[:1]), sum(each.nbytes for each in weights) / best(1, weights)


class Arithmetic(TorchFunctionMode):
    """Adds up the least time that the matrix products inside could take, each at the device's limits."""

    seconds = 0.0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.nn.functional.linear, torch.ops.mkldnn._linear_pointwise):
            x, weight = args[:2]
            self._add(x, 2 * x.numel() * len(weight), weight.nbytes if weight.requires_grad else 0)
        elif func is torch.nn.functional.scaled_dot_product_attention:
            query, key = args[:2]
            self._add(query, 4 * query.numel() * key.shape[-2] / (1 + bool((kwargs or {}).get("is_causal"))), 0)
        return func(*args, **kwargs or {})

    def _add(self, x, operations, weights):
        rate, bandwidth = limits(x.device, x.dtype)
        self.seconds += max(operations / rate, weights / bandwidth)


def race(title, peers, ours, *, rounds, same=lambda a, b: a == b, count=True, before=lambda number: None):
    """Time each job, which takes the round's number, in alternating order; check that they agree; print.

    Ratios are against the peer that is fastest overall, round by round. The first of `ours` is then run once more,
    untimed, to count its arithmetic. `before` runs ahead of each job, untimed too.
    """
    jobs, seconds, memory = peers | ours, defaultdict(list), defaultdict(float)
    for number in range(rounds):
        outputs = {}
        for name in list(jobs)[:: -1 if number % 2 else 1]:
            before(number)
            with peak_memory() as peak:
                start = clock()
                outputs[name] = jobs[name](number)
                seconds[name].append(clock() - start)
            memory[name] = max(memory[name], peak[0])
        first, *others = (output for output in outputs.values() if output is not None)
        if not all(same(first, other) for other in others):
            raise SystemExit(f"{title}: the outputs differ: {outputs}")
    fastest = min(peers, key=lambda name: statistics.median(seconds[name]))
    print(f"\n{title}")
    for name in jobs:
        ratios = [theirs / own for theirs, own in zip(seconds[fastest], seconds[name], strict=True)]
        spread = f"{statistics.median(ratios):6.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {name:44}{statistics.median(seconds[name]):8.2f} s {memory[name]:6.0f} MB {spread}", flush=True)
    if count:
        name = next(iter(ours))
        before(rounds - 1)
        with Arithmetic() as least:
            ours[name](rounds - 1)
        print(f"  the arithmetic of {name} alone would take {least.seconds / seconds[name][-1]:.0%} of its time")
