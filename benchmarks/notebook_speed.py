"""Time the explorer in a real JupyterLab, and the figures; and take the explorer's screenshot.

PYTHONPATH=tests python benchmarks/notebook_speed.py [SCREENSHOT.png]
"""

import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import lab
import torch
from common import SMOLVLM, hardware
from playwright.sync_api import sync_playwright

import ictlens
from ictlens import viz
from ictlens.analysis.probes import ProbeScores

# From the slider's event until the page shows another P(yes).
MOVE = """alpha => new Promise(done => {
    const slider = document.querySelector("[name=alpha]"), start = performance.now();
    const watcher = new MutationObserver(() => done(performance.now() - start));
    watcher.observe(document.querySelector(".answers"), {childList: true});
    slider.value = alpha;
    slider.dispatchEvent(new Event("input"));
})"""


def summary(seconds):
    return f"{statistics.median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})"


print(hardware())
scores, seconds = ProbeScores(*torch.rand(2, 32, 32)), []
for _ in range(6):
    start = time.perf_counter()
    viz.head_heatmap(scores, top_k=32)
    seconds.append(time.perf_counter() - start)
print(f"a 32 x 32 heatmap: {seconds[0]:.3f} s the first time, then {summary(seconds[1:])}")

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
        viewport={"width": 1400, "height": 1200}
    )
    code = f"import ictlens\nictlens.explore('smolvlm-256m', ictlens.HookedLVLM.from_pretrained({SMOLVLM!r}))"
    with lab.running(tab, Path(folder), code):
        tab.locator(".steered .p-yes").wait_for()
        print("a slider move:", summary([tab.evaluate(MOVE, step / 10) / 1000 for step in range(1, 18)]))
        if sys.argv[1:]:
            tab.locator("[name=prompt]").fill("Is there a helmet in the image? Please answer yes or no.")
            tab.locator("[name=photo]").select_option("astronaut")
            tab.locator("[data-head=L19H1]").last.click()
            tab.locator(".panel h3", has_text="L19H1").wait_for()
            tab.locator("[name=prompt]").blur()
            tab.wait_for_timeout(3000)
            tab.locator(".ictlens-explorer").screenshot(path=sys.argv[1])

ict, model = ictlens.ICT.load("smolvlm-256m"), ictlens.HookedLVLM.from_pretrained(SMOLVLM, tiling=False)
photo, prompt = ictlens.sample_photos()["coffee"], "Is there a spoon in the image?"
figures = [
    *(viz.head_heatmap(ict, show=show) for show in ("accuracy", "shift", "agreement")),
    viz.head_activations(ict, (16, 7)),
    viz.noised_views(model, photo.image, boxes=photo.objects["spoon"]),
    viz.attention_on_image(model, prompt, image=photo.image, head=(16, 7)),
    viz.image_attention(model, prompt, image=photo.image, steering=ict),
    viz.logit_lens(model, prompt, image=photo.image),
    viz.marked_caption("A cup and a fork.", truth=photo.objects, image=photo.image),
    viz.shift_map(ictlens.compare(ict, "smolvlm-500m"), method="pca"),
]
size = sum(len(json.dumps(json.loads(figure.to_json()), indent=1)) for figure in figures)
print(f"{len(figures)} figures, as a notebook stores them: {size / 1e6:.2f} MB")
