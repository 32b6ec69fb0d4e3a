"""The planned peak memory of LLaVA-1.5-7B and Qwen2.5-VL-7B on GPUs of 16, 24 and 80 GB. No weight is made or read.

python benchmarks/memory_plan.py
"""

import torch
import transformers as tf
from shapes import SHAPES

from ictlens import HookedLVLM, MemoryPlan

JOBS = ("fit", "pope", "captions")

print(f"| model | weights | GPU | {' | '.join(JOBS)} |\n|---|---:|---:|---|---|---|")
for shape in SHAPES.values():
    config, processor = shape(small=False)
    with torch.device("meta"):
        model = HookedLVLM(tf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16), processor)
    for quantize, gigabytes in ((None, 16), ("4bit", 16), (None, 24), (None, 80)):
        plan = MemoryPlan.of(model, gigabytes * 1e9, quantize=quantize)
        cells = [
            f"{peak / 1e9:.1f} GB, {photos}" if fits else "does not fit" for photos, peak, fits in map(plan.job, JOBS)
        ]
        label = model.cfg.family + ", 4-bit" * bool(quantize)
        print(f"| {label} | {plan.weights / 1e9:.1f} GB | {gigabytes} GB | {' | '.join(cells)} |", flush=True)
