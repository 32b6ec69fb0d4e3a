"""Speed and memory at the shapes of LLaVA-1.5-7B and Qwen2.5-VL-7B, with random weights. It needs no network or files.

python benchmarks/gpu.py [--models M ...] [--jobs JOB ...] [--out gpu.json] [--small]

pope6, pope18   POPE with so many questions a photo, against batched transformers
captions        against batched `generate`
probes          `train_probes` at the paper's size, against LinearSVC on all cores
capped          a fit, POPE and captions, with the process held to --memory GB
capped-4bit     the same at 4 bits, held to --memory-4bit GB; it needs bitsandbytes

Each result is printed and written as soon as it is measured. The exit status is 1 if a job failed, or if ictlens and
its peer disagree. A missed target is only reported.
"""

import argparse
import gc
import importlib.util
import json
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import batched
from pathlib import Path

import torch
from common import clock, hardware
from peers import linear_svc
from PIL import Image
from shapes import OBJECTS, SHAPES, made_up_photos, random_model

from ictlens import ICT, MemoryPlan, evaluate, train_probes
from ictlens.models.loading import quantization
from ictlens.tasks.base import Item
from ictlens.tasks.chair import DESCRIBE
from ictlens.tasks.pope import ask_about
from ictlens.tasks.yesno import Question, YesNoScorer

TARGETS = {"pope6": 5, "pope18": 12, "captions": 3, "probes": 30}
JOBS = [*TARGETS, "capped", "capped-4bit"]
GB = 1e9


class KeepsMargins(YesNoScorer):
    """A scorer is what gets to see the margins, when `evaluate` writes no files."""

    latest = ()

    def __init__(self, items, answers):
        super().__init__(items, answers)
        KeepsMargins.latest = [answer.margin for answer in answers]


class Asked(Question):
    scorer = KeepsMargins


def measured(work, device):
    """What `work()` returns, its seconds, and on a GPU the most GB that tensors took, the weights included."""
    if on_gpu := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    start = clock()
    return work(), clock() - start, torch.cuda.max_memory_allocated() / GB if on_gpu else None


def release():
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def capped(gigabytes, device):
    """Let torch hold only so much of a GPU's memory."""
    if device.type != "cuda" or gigabytes is None:
        yield
        return
    release()
    torch.cuda.set_per_process_memory_fraction(min(1.0, gigabytes * GB / torch.cuda.mem_get_info()[1]))
    try:
        if torch.cuda.memory_allocated() > gigabytes * GB:
            raise torch.OutOfMemoryError(f"the model alone is over {gigabytes} GB")
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


class Transformers:
    """The peer: the bare model on batches of prompts, while a thread prepares the next ones."""

    def __init__(self, model):
        self.model, self.hf, self.processor = model, model.hf_model, model.processor

    def _prepared(self, items, replies=None):
        opened = {image: Image.open(image).convert("RGB") for image in {item.image for item in items}}
        replies = replies or [""] * len(items)
        texts = [self.model.prompter.chat(it.prompt("yes-no"), 1, r) for it, r in zip(items, replies, strict=True)]
        options = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
        return self.processor(text=texts, images=[[opened[item.image]] for item in items], **options)

    def _placed(self, inputs):
        return inputs.to(self.model.cfg.device, self.model.cfg.dtype)

    def _batches(self, items, size):
        with ThreadPoolExecutor(1) as worker:
            yield from map(self._placed, worker.map(self._prepared, batched(items, size, strict=False)))

    @torch.no_grad()
    def margins(self, items, size):
        logits = [self.hf(**each, logits_to_keep=1, use_cache=False).logits for each in self._batches(items, size)]
        yes, no = (self.processor.tokenizer.convert_tokens_to_ids([word, word.title()]) for word in ("▁yes", "▁no"))
        last = torch.cat(logits)[:, -1].float()
        return (last[:, yes].logsumexp(-1) - last[:, no].logsumexp(-1)).cpu()

    def captions(self, items, size, tokens):
        options = {"max_new_tokens": tokens, "do_sample": False}
        replies = [self.hf.generate(**each, **options)[:, -tokens:] for each in self._batches(items, size)]
        return self.processor.batch_decode(torch.cat(replies))

    @torch.no_grad()
    def shortfalls(self, items, replies, tokens):
        """How far each token of the replies lies below the model's own choice, in standard deviations of the logits."""
        inputs = self._placed(self._prepared(items, replies))
        logits = self.hf(**inputs, logits_to_keep=tokens + 1, use_cache=False).logits[:, :-1].float()
        return (logits.amax(-1) - logits.gather(-1, inputs["input_ids"][:, -tokens:, None])[..., 0]) / logits.std(-1)


class Bench:
    """The jobs of one model. Each returns its row of the report."""

    def __init__(self, model, photos, options):
        self.model, self.photos, self.options = model, photos, options
        self.device, self.peer = model.cfg.device, Transformers(model)

    def _ours(self, work, photos, cap, job, **sizes):
        """Time `work(photos)` from an empty image memo, beside the plan for `job`. With no cap, it warms up first."""
        if cap is None:
            work(photos[:2])
        self.model.image_memo.clear()
        with capped(cap, self.device):
            plan = job and MemoryPlan.of(self.model, photo=self.options.size).job(job, photos=len(photos), **sizes)
            output, seconds, peak = measured(partial(work, photos), self.device)
        row = {"photos": len(photos), "ms_per_photo": 1e3 * seconds / len(photos), "peak_gb": peak}
        return output, row | ({"planned_gb": plan.peak / GB, "planned_at_once": plan.photos} if plan else {})

    def _theirs(self, work, items, size, row):
        """Time `work(items, size)` after a batch to warm up, with the size halved until it fits."""
        while True:
            release()
            try:
                work(items[:size], size)
                output, seconds, peak = measured(partial(work, items, size), self.device)
                break
            except torch.OutOfMemoryError:
                if not (size := size // 2):
                    raise
        each = 1e3 * seconds / len({item.image for item in items})
        row |= {"peer_ms_per_photo": each, "peer_peak_gb": peak, "peer_batch": size}
        row["ratio"] = each / row["ms_per_photo"]
        return output

    def _evaluated(self, items, tokens):
        return evaluate(self.model, items, max_new_tokens=tokens, controls=False, progress=False)

    def pope(self, per_photo, cap=None):
        """The peer's time is proportional to its questions, so it gets only the first photos."""

        def asked(photos):
            pairs = [(photo, name) for photo in photos for name in OBJECTS[:per_photo]]
            return [Asked(at, it.image, ask_about(name), name in it.objects) for at, (it, name) in enumerate(pairs)]

        job = "pope" if per_photo == 18 else None  # which is what the plan is for
        _, row = self._ours(lambda photos: self._evaluated(asked(photos), 1), self.photos, cap, job, methods=1)
        if cap is None:
            theirs = self._theirs(self.peer.margins, asked(self.photos[: 144 // per_photo]), 36, row)
        else:
            theirs = self.peer.margins(asked(self.photos[:6]), per_photo)
        # Margins must be far closer to the peer's than those of different questions are to each other.
        gap = float((torch.tensor(KeepsMargins.latest[: len(theirs)]) - theirs).square().mean().sqrt())
        return row | {"margin_gap": gap, "margin_spread": float(theirs.std()), "agrees": gap < float(theirs.std()) / 4}

    def captions(self, cap=None):
        """In half precision, near ties send two runs down different paths. So the peer rereads our captions."""
        tokens = self.options.tokens

        def asked(photos):
            return [Item(number, photo.image, DESCRIBE) for number, photo in enumerate(photos)]

        plan = {"job": "captions", "methods": 1, "max_new_tokens": tokens}
        results, row = self._ours(lambda photos: self._evaluated(asked(photos), tokens), self.photos, cap, **plan)
        items, ours = asked(self.photos), results.answers["questions", "plain"]
        if cap is None:
            theirs = self._theirs(partial(self.peer.captions, tokens=tokens), items, min(64, len(items)), row)
            row["equal_captions"] = sum(ours[item.id] == text for item, text in zip(items, theirs, strict=True))
        some = items[:: max(1, len(items) // 6)]
        worst = float(self.peer.shortfalls(some, [ours[item.id] for item in some], tokens).max())
        whole = all(len(text.split()) == tokens for text in ours.values())
        return row | {"tokens": tokens, "worst_shortfall": worst, "agrees": whole and worst < 0.5}

    def fit(self, cap):
        return self._ours(partial(ICT.fit, self.model, progress=False), self.photos[:12], cap, "fit")[1]


def probes(device, small, decay):
    """Rows whose spread falls with each direction's rank to the power `decay`. 0 is white noise, the peer's best."""
    rows, layers, heads, width = (60, 2, 2, 8) if small else (1500, 32, 32, 128)
    torch.manual_seed(0)
    scales = torch.arange(1, width + 1, device=device) ** -float(decay)
    mixing = (scales / scales.square().mean().sqrt())[:, None] * torch.linalg.qr(torch.randn(width, width))[0].to(
        device
    )
    sides = torch.randn(2, rows, layers, heads, width, device=device)
    sides[0] += 0.3 * torch.rand(layers, heads, 1, device=device)
    trusted, untrusted = (sides @ mixing).cpu()
    del sides

    def ours(layers=None):  # the copy to the device counts
        return train_probes(trusted[:, :layers].to(device), untrusted[:, :layers].to(device)).accuracy

    ours(1)
    accuracy, seconds, peak = measured(ours, device)
    some = max(1, layers // 4)
    start = clock()
    theirs = linear_svc(trusted[:, :some], untrusted[:, :some])
    peer_seconds, gap = (clock() - start) * layers / some, float((accuracy[:some] - theirs).abs().max())
    row = {"seconds": seconds, "peak_gb": peak, "peer_seconds": peer_seconds, "ratio": peer_seconds / seconds}
    return row | {"heads": layers * heads, "peer_heads": some * heads, "accuracy_gap": gap, "agrees": gap < 0.02}


class Report:
    def __init__(self, file, **head):
        self.file, self.rows, self.head = file, [], head
        print(json.dumps(head), flush=True)

    def add(self, labels, job):
        start = time.perf_counter()  # `clock` would raise on a GPU that has failed
        try:
            row = labels | job()
        except Exception as error:  # one job's failure must not cost the others
            traceback.print_exc()
            row = labels | {"error": f"{type(error).__name__}: {error}"[:500]}
        if "ratio" in row:
            row |= {"target": TARGETS[row["job"]], "meets_target": row["ratio"] >= TARGETS[row["job"]]}
        row["job_seconds"] = time.perf_counter() - start
        self.rows.append({key: float(f"{each:.4g}") if type(each) is float else each for key, each in row.items()})
        print(json.dumps(self.rows[-1]), flush=True)
        self.file.write_text(json.dumps({**self.head, "results": self.rows}, indent=1) + "\n")
        release()

    @property
    def failed(self):
        return any("error" in row or not row.get("agrees", True) for row in self.rows)


def run_model(name, jobs, photos, options, report, *, four_bits):
    """One model's jobs. It is built for the first of them, and is gone at the end."""
    labels = {"model": name + "-4bit" * four_bits}
    if four_bits and not importlib.util.find_spec("bitsandbytes"):
        report.add(labels | {"job": "build"}, lambda: {"skipped": "bitsandbytes is not installed"})
        return

    @cache
    def bench():
        quantised = four_bits and quantization("4bit", options.dtype)
        model = random_model(*SHAPES[name](options.small), options.device, options.dtype, quantised)
        return Bench(model, photos, options)

    report.add(labels | {"job": "build"}, lambda: {"weights_gb": bench().model.hf_model.get_memory_footprint() / GB})
    if "error" in report.rows[-1]:
        return
    timed = {"pope6": partial(bench().pope, 6), "pope18": partial(bench().pope, 18), "captions": bench().captions}
    for job in jobs:
        if job in timed:
            report.add(labels | {"job": job}, timed[job])
            continue
        cap = options.memory_4bit if four_bits else options.memory
        held = {"cap_gb": cap if options.device.type == "cuda" else None}
        for part, work in {"fit": bench().fit, "pope18": timed["pope18"], "captions": timed["captions"]}.items():
            report.add(labels | {"job": part} | held, partial(work, cap))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=[*SHAPES])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--photos", type=int, help="default: 64")
    parser.add_argument("--tokens", type=int, help="of each caption; default: 64")
    parser.add_argument("--memory", type=float, default=24)
    parser.add_argument("--memory-4bit", type=float, default=16)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--small", action="store_true", help="tiny shapes, which also run on a CPU")
    options = parser.parse_args(arguments)
    if not (options.small or torch.cuda.is_available()):
        parser.error("the full shapes need a CUDA GPU; --small runs anywhere")
    options.device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    options.dtype, options.tokens = getattr(torch, options.dtype), options.tokens or (4 if options.small else 64)
    report = Report(options.out, hardware=hardware(), dtype=str(options.dtype), small=options.small)

    with tempfile.TemporaryDirectory() as folder:
        count, options.size = (5, (112, 84)) if options.small else (64, (640, 480))
        photos = made_up_photos(Path(folder), options.photos or count, options.size)
        for name in options.models:
            for four_bits in (False, True):
                if jobs := [job for job in options.jobs if job != "probes" and (job == "capped-4bit") == four_bits]:
                    run_model(name, jobs, photos, options, report, four_bits=four_bits)
                    release()
    for decay in (0, 1) if "probes" in options.jobs else ():
        report.add({"job": "probes", "decay": decay}, partial(probes, options.device, options.small, decay))
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
