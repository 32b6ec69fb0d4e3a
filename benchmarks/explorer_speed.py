"""Time the explorer on SmolVLM-256M as a user meets it: in Chromium, on its own server and in JupyterLab.

PYTHONPATH=tests python benchmarks/explorer_speed.py [--only server|jupyterlab] [--screenshots FOLDER]

Each time runs from the control's event until the page shows the thing that is named, and is taken in the page.
"""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import lab
from common import SMOLVLM, hardware
from playwright.sync_api import sync_playwright

TIMED = """(root, [changes, awaited]) => new Promise((resolve) => {
    const start = performance.now(), times = awaited.map(() => null);
    for (const [name, value] of Object.entries(changes)) {
        const field = root.querySelector(`[name=${name}]`);
        field.value = value;
        const enter = new KeyboardEvent("keydown", {key: "Enter"});
        field.dispatchEvent(name === "prompt" ? enter : new Event(field.tagName === "SELECT" ? "change" : "input"));
    }
    const watcher = new MutationObserver(() => {
        awaited.forEach((selector, at) => (times[at] ??= root.querySelector(selector) && performance.now() - start));
        if (root.dataset.state !== "working") (watcher.disconnect(), resolve(times));
    });
    watcher.observe(root, {subtree: true, childList: true, attributes: true});
})"""
PHOTOS = ("astronaut", "chelsea", "coffee")
WAYS = ("Describe the image.", "What is in this picture?", "What is going on here?", "What colours do you see?")
THINGS = ("knife", "fork", "plate", "table", "bowl", "napkin")
TOKENS = 8


def summary(milliseconds):
    return f"{statistics.median(milliseconds):.0f} ms ({min(milliseconds):.0f} to {max(milliseconds):.0f})"


def settled(tab):
    (root := tab.locator(".ictlens-explorer[data-state=done]")).wait_for()
    return root


def measure(tab, where):
    def timed(changes, *awaited):
        return settled(tab).evaluate(TIMED, [changes, awaited])

    answer, whole, word = ".steered .p-yes:not(:empty)", ".steered[data-state=done]", ".plain .word"
    moves = [timed({"alpha": step / 10}, answer, whole) for step in range(1, 16)]
    print(f"{where}: from a slider's move to the new answer and its P(yes): {summary([each[0] for each in moves])}")
    print(f"{where}: from a slider's move to the end of that reply: {summary([each[1] for each in moves])}")
    if tab.locator("[name=method] [value=look-again]").count():
        timed({"method": "look-again"})
        asked = [timed({"prompt": f"Is there a {name}?"}, answer, whole) for name in THINGS]
        print(f"{where}: from a question to look-again's first answer: {summary([each[0] for each in asked])}")
        print(f"{where}: from a question to look-again's final answer: {summary([each[1] for each in asked])}")
        timed({"method": "ict"})
    for photo in PHOTOS:
        timed({"photo": photo})
    prompts = [timed({"prompt": prompt}, word)[0] for prompt in WAYS * 2]
    print(f"{where}: from a new prompt to its first word: {summary(prompts)}")
    photos = [timed({"photo": photo}, word)[0] for photo in PHOTOS * 3]
    print(f"{where}: from choosing a photo seen before to the first word: {summary(photos)}", flush=True)


def screenshots(tab, folder):
    """The spoon's box and word, with the head that points at it. The first is the README's."""
    settled(tab).locator("[data-head=L15H6]").first.click()
    frame = settled(tab).locator(".frame").bounding_box()
    for x, y, press in ((0.53, 0.15, tab.mouse.down), (0.72, 0.83, tab.mouse.up)):
        tab.mouse.move(frame["x"] + x * frame["width"], frame["y"] + y * frame["height"])
        press()
    tab.mouse.move(0, 0)
    for width in (1280, 720, 390):
        for theme in ("light", "dark"):
            tab.set_viewport_size({"width": width, "height": 900})
            tab.emulate_media(color_scheme=theme)
            tab.wait_for_timeout(300)
            settled(tab).screenshot(path=folder / f"explorer-{width}-{theme}.png")
    tab.set_viewport_size({"width": 1280, "height": 900})
    tab.locator("[name=clear]").click()
    tab.locator("[value=accuracy]").click()


@contextmanager
def server(tab):
    command = [sys.executable, "-m", "ictlens", "explore", "--no-browser", "--max-new-tokens", str(TOKENS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            tab.goto(next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line))))
            yield
        finally:
            process.terminate()


@contextmanager
def jupyterlab(tab):
    model = f"ictlens.HookedLVLM.from_pretrained({SMOLVLM!r})"
    code = f"import ictlens\nictlens.explore('smolvlm-256m', {model}, max_new_tokens={TOKENS})"
    with tempfile.TemporaryDirectory() as folder, lab.running(tab, Path(folder), code):
        yield


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["server", "jupyterlab"])
    parser.add_argument("--screenshots", type=Path, help="a folder for pictures of the server's page")
    arguments = parser.parse_args()
    print(hardware())
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for host in (each for each in (server, jupyterlab) if arguments.only in (None, each.__name__)):
            with browser.new_page(viewport={"width": 1280, "height": 900}) as tab, host(tab):
                tab.set_default_timeout(300_000)
                if arguments.screenshots and host is server:
                    screenshots(tab, arguments.screenshots)
                measure(tab, host.__name__)
