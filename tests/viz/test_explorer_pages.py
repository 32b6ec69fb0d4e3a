"""The explorer in a browser: in a real JupyterLab, whose one kernel serves all the checks, and on its own server."""

import asyncio
import http.client
import re
import socket
import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import lab
import numpy as np
import torch
from conftest import picture
from PIL import ExifTags, Image
from playwright.sync_api import expect

from ictlens import ask, noised_inputs, word_attention
from ictlens.methods.look_again.method import look_again
from ictlens.viz.explorer.server import Server

PROMPT = "Is there a cat in the image? Please answer yes or no."
HOSTILE = "<img src=x onerror=window.hit=1>"
CELL = f"""
import threading
from ictlens import HookedLVLM, Method, explore
from ictlens.core.answers import Answer, Checked
from ictlens.engine import windows
from ictlens.engine.watching import tell
from ictlens.methods.look_again.method import look_again

def held(z, hook):
    gate.acquire()

def edits(scene, prompts, shifts, task):
    draft = "a dog, a cat and a cup."
    tell([*model.to_tokens(draft)[0].tolist(), *scene.path.vocabulary.ends][1:])
    gate.acquire()
    checks = [Checked("dog", 2, (0, 0, 0.5, 0.5)), Checked("cat", -2, (0.5, 0.5, 1, 1)), Checked("cup", 3)]
    return {{(0, 0): Answer("a dog and a cup.", checks=tuple(checks), draft=draft)}}

windows.cropped = lambda *arguments, crop=windows.cropped: gate.acquire() and crop(*arguments)

gate, model = threading.Semaphore(0), HookedLVLM.from_pretrained(FOLDER, device="cpu")
methods = ["ict", Method("held", [("blocks.0.attn.hook_z", held)])]
photos = {{"a": "a.png", {HOSTILE!r}: "b.png"}}
lens = explore("s.safetensors", model, photos=photos, prompt={PROMPT!r}, methods=methods, max_new_tokens=4)
start = vars(lens._session.controls)
lens
"""
# Makes changes, and notes what is on screen: at once after each, and whenever anything is drawn.
BURST = """async (root, changes) => {
    const field = (name) => root.querySelector(`[name=${name}]`), text = (at) => root.querySelector(at).textContent;
    const look = () => ({
        controls: ["photo", "prompt", "alpha-value", "top_k-value"].map((name) => field(name).value),
        plain: text(".plain .p-yes"), steered: text(".steered .p-yes"), words: text(".steered .words"),
        overlay: !root.querySelector("canvas").hidden, state: root.dataset.state,
    });
    window.drawn = [];
    window.watcher?.disconnect();
    window.watcher = new MutationObserver(() => drawn.push(look()));
    watcher.observe(root, {subtree: true, childList: true, attributes: true});
    const after = [];
    for (const [name, value, pause] of changes) {
        field(name).value = value;
        field(name).dispatchEvent(new Event(name === "photo" ? "change" : "input"));
        after.push(look());
        await new Promise((resume) => setTimeout(resume, pause));
    }
    return after;
}"""
# The least contrast between any text and what lies behind it; and whether anything sticks out or is cut off.
LEGIBILITY = """(root) => {
    const pixel = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const light = (...layers) => {
        for (const colour of layers) { pixel.fillStyle = colour; pixel.fillRect(0, 0, 1, 1); }
        const linear = [...pixel.getImageData(0, 0, 1, 1).data].map((each) => (each / 255) ** 2.2);
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2];
    };
    const behind = (at) => [...(at === root ? [] : behind(at.parentElement)), getComputedStyle(at).backgroundColor];
    const seen = [...root.querySelectorAll("*")].filter((node) => node.checkVisibility() && node.tagName !== "OPTION");
    const hasText = (node) => [...node.childNodes].some((each) => each.nodeValue?.trim());
    const written = seen.filter((node) => node.matches("select, textarea, [type=number]") || hasText(node));
    const contrasts = written.map((node) => {
        const ink = getComputedStyle(node)[node instanceof SVGElement ? "fill" : "color"];
        const pair = [light(ink), light(...behind(node))];
        return Math.max(...pair) / Math.min(...pair);
    });
    const out = seen.filter((node) => {
        const edge = (node.closest("section") ?? root).getBoundingClientRect(), own = node.getBoundingClientRect();
        return own.width && (own.right > edge.right + 4 || own.left < edge.left - 4);
    });
    const paper = light(...behind(root));
    return {contrast: Math.min(...contrasts), out: out.map((node) => node.outerHTML.slice(0, 80)), paper};
}"""


class Page:
    """The explorer on screen, and what it should show."""

    def __init__(self, tab, model, ict, folder, kernel=None):
        self.tab, self.model, self.ict, self.folder, self.kernel = tab, model, ict, folder, kernel
        self.root = tab.locator(".ictlens-explorer")

    def __getitem__(self, selector):
        return self.root.locator(selector)

    def reaches(self, state="done"):
        expect(self.root).to_have_attribute("data-state", state, timeout=120_000)
        return self

    def text(self, selector):
        return self.reaches()[selector].text_content()

    def drag(self, *shares):
        self[".frame"].scroll_into_view_if_needed()
        frame, mouse = self[".frame"].bounding_box(), self.tab.mouse
        for x, y, press in ((*shares[:2], mouse.down), (*shares[2:], mouse.up)):
            mouse.move(frame["x"] + x * frame["width"], frame["y"] + y * frame["height"])
            press()

    def marks(self, kind):
        return set(self.reaches()[f".maps .mark.{kind}"].evaluate_all("all => all.map((each) => each.ariaLabel)"))

    def windows(self):
        """Where the windows are drawn, in the pixels of a photo of 60 by 44."""
        frame, boxes = self[".frame"].bounding_box(), [each.bounding_box() for each in self[".frame .window"].all()]
        corners = [[(each["x"], each["y"]), (each["x"] + each["width"], each["y"] + each["height"])] for each in boxes]
        return [((np.array(each) - (frame["x"], frame["y"])) * 60 / frame["width"]).flatten() for each in corners]

    @torch.no_grad()
    def shows(self, text, inputs=PROMPT, image=None, hooks=()):
        """Whether a P(yes) on screen is that of a plain hooked run, as far as its digits go."""
        logits = self.model.run_with_hooks(inputs, image=image, fwd_hooks=hooks)[0, -1]
        expected = 100 * self.model.shared_prefix().vocabulary.margin(logits).sigmoid().item()
        return abs(float(re.fullmatch(r"P\(yes\) (.*)%", text)[1]) - expected) < 0.06


def a_change_takes_the_old_answer_away_at_once(page):
    other = "Is there a dog in the image? Please answer yes or no."
    for name, value in (("prompt", other), ("photo", HOSTILE), ("alpha", 1)):
        assert page.text(".steered .p-yes") and page["canvas"].is_visible()
        (after,) = page.root.evaluate(BURST, [(name, value, 0)])
        assert after["state"] == "working" and after["steered"] == after["words"] == ""
        assert bool(after["plain"]) == after["overlay"] == (name == "alpha")
    assert page.shows(page.text(".steered .p-yes"), other, picture(1), page.ict.hooks(1, 3))
    page["[name=prompt]"].fill(PROMPT)
    page["[name=prompt]"].press("Enter")
    assert page.shows(page.text(".plain .p-yes"), PROMPT, picture(1)) and page.kernel(value="lens.prompt") == PROMPT
    assert page.tab.evaluate("window.hit") is None


def after_a_burst_the_screen_the_hooks_and_the_code_agree(page):
    rng, photos = np.random.default_rng(0), {"a": picture(0), HOSTILE: picture(1)}
    prompts = [PROMPT.replace("cat", name) for name in ("dog", "cup", "ball")]
    values = {"alpha": [-1, 0.5, 1], "top_k": [1, 2, 3], "photo": list(photos), "prompt": prompts}
    names = rng.choice(["alpha", "top_k", *values], 40).tolist()
    changes = [(name, rng.choice(values[name]).item(), int(rng.choice([0, 0, 10, 80]))) for name in names]
    page.root.evaluate(BURST, [*changes, ("alpha", -0.5, 0)])
    last = {name: value for name, value, _ in changes}
    shift = page.ict.shift(-0.5, 3, last["top_k"])
    assert page.kernel(value="lens.hooks()[0][1].source.digest") == shift.digest  # with no wait for the model
    page["[name=copy]"].click()
    expect(page[".code .muted"]).to_have_text("Copied.")
    code = page.tab.evaluate("navigator.clipboard.readText()")
    assert code == page.text(".code pre") == page.kernel(value="lens.code()")
    exec(code.replace(".show()", ""), names := {"model": page.model})
    assert names["shift"].digest == shift.digest and names["answers"].steered.text in page.text(".steered .words")
    assert page.text(".steered .p-yes") == f"P(yes) {names['answers'].steered.p_yes:.1%}"
    drawn = {(*each["controls"], each["steered"]) for each in page.tab.evaluate("drawn") if each["steered"]}
    assert (last["photo"], last["prompt"], "-0.5", str(last["top_k"]), page.text(".steered .p-yes")) in drawn
    for photo, prompt, alpha, top_k, text in drawn:
        assert page.shows(text, prompt, photos[photo], page.ict.hooks(float(alpha), 3, int(top_k)))
    page["[name=close]"].click()


def a_reply_streams_and_says_that_it_was_cut(page):
    whole, first = page.text(".plain .words"), page.model.generate(PROMPT, image=picture(0), max_new_tokens=1)
    page["[name=method]"].select_option("held")
    expect(page[".steered .note"]).to_have_text("Working…")
    page.kernel("gate.release()")
    expect(page[".steered .words"]).to_have_text(first)
    expect(page[".status"]).to_have_text("Working: the method's reply")
    page.kernel("gate.release(1000)")
    assert page.text(".steered .words") == whole != first and "Cut at 4 tokens" in page.text(".plain .note")
    page[".plain [name=longer]"].click()
    assert page.text(".plain .words") == page.model.generate(PROMPT, image=picture(0), max_new_tokens=8)


def a_second_look_follows_the_first_answer_and_its_window_is_drawn(page):
    first, final = (
        ask(page.model, PROMPT, image=picture(0), steering=page.ict, method=look_again(page.ict, unsure)).steered
        for unsure in (0, 1e9)
    )
    page.kernel("lens.method = look_again(lens.fit, 1e9)")
    expect(page[".steered .note"]).to_have_text("This is the first answer. Looking again, in the window…")
    assert page[".steered .p-yes"].text_content() == f"P(yes) {first.p_yes:.1%}" != f"P(yes) {final.p_yes:.1%}"
    page.kernel("gate.release()")
    assert page.text(".steered .p-yes") == f"P(yes) {final.p_yes:.1%}" and f"{first.p_yes:.1%}" in page.text(
        ".steered .note"
    )
    assert np.allclose(page.windows(), [final.window], atol=0.5) and "second look" in page.text(".photo .legend")
    page.kernel("gate.release()")
    page["[name=method]"].select_option("look-again")
    assert page.marks("points") == set(map(str, page.ict.look.heads)) and "looks again" in page.text(".meaning").lower()
    page["[name=method]"].select_option("ict")
    assert not page.reaches().windows()


def a_checked_description_shows_what_was_taken_out(page):
    page.kernel("lens.method = Method('edits', decoders=(edits,))")
    expect(page[".steered .note"]).to_have_text("Checking the things that it named…")
    page.kernel("gate.release()")
    assert page.text(".steered .words") == "a dog88%, a cat12% and a cup95%."
    assert "".join(page[".steered del"].all_text_contents()) == ", a cat"
    assert page[".frame .window"].all_text_contents() == ["dog", "cat"]
    page[".steered .word:has-text('cat')"].click()
    expected = word_attention(page.model, PROMPT, image=picture(0), word="cat", reply="a dog, a cat and a cup.")
    assert f"{np.mean([expected[head].sum() for head in page.ict.look.heads]):.1%} of that" in page.text(".looking")
    assert np.allclose(page.windows(), [(30, 22, 60, 44)], atol=0.5)
    assert "reply=answers.steered.draft.text" in page.kernel(value="lens.code()")


def a_failure_is_shown_and_the_next_request_answers(page):
    page.kernel("lens.method = [('blocks.0.attn.hook_z', lambda z, hook: 1 / 0)]")
    assert "ZeroDivisionError" in page.reaches("failed")[".trouble"].text_content()
    expect(page[".steered .note"]).to_have_text("No answer.")
    page["[name=method]"].select_option("ict-plus")
    assert page.shows(page.text(".steered .p-yes"), image=picture(0), hooks=page.ict.plus.hooks())
    assert page.marks("read") == set(map(str, page.ict.plus.reads)) and page[".dials"].is_hidden()


def a_phone_photo_uploads(page):
    grain = np.random.default_rng(0).integers(-40, 40, (3000, 4000, 1), dtype=np.int16)
    photo, exif = Image.fromarray((np.array(picture(2, (4000, 3000))) + grain).clip(0, 255).astype("u1")), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo.save(file := page.folder / "phone.jpg", quality=100, exif=exif)
    assert file.stat().st_size > 13e6
    page["[type=file]"].set_input_files(file)
    expect(page["[name=photo]"]).to_have_value("phone.jpg")
    assert page.shows(page.text(".plain .p-yes"), image=file)
    assert page[".frame img"].evaluate("image => image.naturalWidth / image.naturalHeight") == 0.75
    page["[name=photo]"].select_option("a")
    page["[type=file]"].set_input_files(page.folder / "a.ipynb")
    assert "a.ipynb cannot be read" in page.reaches("failed")[".trouble"].text_content()
    expect(page["[name=photo]"]).to_have_value("a")
    page["[name=photo]"].select_option("a")


def moving_k_keeps_the_switched_heads(page):
    off, on = (str(page.ict.image.top_heads(12)[rank]) for rank in (0, -1))
    page["[name=top_k]"].fill("1")
    page.reaches()[f"[data-head={off}]"].first.click(modifiers=["Shift"])
    page[f"[data-head={on}]"].first.click()
    page["[name=steered]"].check()
    for typed, top_k in ((99, 12), (2, 2)):
        page["[name=top_k-value]"].fill(str(typed))
        expect(page["[name=top_k-value]"]).to_have_value(str(top_k))
        assert (page.marks("off"), page.marks("on")) == ({off}, {on})
        expected = set(map(str, page.ict.shift(top_k=top_k).heads)) - {off} | {on}
        assert set(page.kernel(value="list(map(str, lens.shift().heads))")) == expected == page.marks("steered") | {on}
    assert all(words in page.text(".heads") for words in ("selected", "steered", "on by hand", "off by hand", "100.0%"))
    page["[name=reset]"].click()
    assert not page.marks("on")


def keys_stay_in_the_explorer(page):
    page["[data-head=L0H0]"].first.click()
    for key in ("ArrowDown", "ArrowRight", "a", "b", "d", "d", "m", "x"):
        page.tab.keyboard.press(key)
    for control in ("[name=prompt]", "[name=alpha]", "[name=method]"):
        page[control].press("Shift+Enter")  # which would run the cell again
    page.tab.keyboard.press("Escape")
    page.reaches()
    cells = "jupyterapp.shell.currentWidget.content.widgets.map(({model}) => [model.type, model.executionCount])"
    assert page.tab.evaluate(cells) == [["code", 1]] and page.kernel(value="lens.head") == [1, 1]


def a_word_shows_where_it_looked(page):
    reply, word = page.text(".plain .words"), page[".plain .word"].first
    page["[data-head=L1H2]"].first.click()
    for button, options in ((page[".asked .word"].nth(3), {}), (word, {"reply": reply})):
        button.click()
        expected = word_attention(page.model, PROMPT, image=picture(0), word=button.text_content(), **options)
        assert f"“{button.text_content()}”" in page.text(".looking") and button.get_attribute("aria-pressed") == "true"
        assert f"{expected[1, 2].sum():.1%} of that" in page.text(".looking")
        x0, y0, x1, y1 = page.model.image_token_boxes(picture(0))[expected[1, 2].argmax()].tolist()
        colour = "(it, [x, y]) => [...it.getContext('2d').getImageData(x * it.width, y * it.height, 1, 1).data]"
        red, _, blue, opacity = page["canvas"].evaluate(colour, [(x0 + x1) / 120, (y0 + y1) / 88])
        assert red > 250 and blue < 50 and opacity > 110  # the peak of the legend's scale
    page["[name=attending][value=pointing]"].click()
    assert f"{np.mean([expected[head].sum() for head in page.ict.look.heads]):.1%} of that" in page.text(".looking")
    page["[name=attending][value=all]"].click()
    assert f"{expected.sum(-1).mean():.1%} of that" in page.text(".looking") and "even spread" in page.text(".photo")


def a_box_shows_the_heads_that_carry_it(page):
    def drawn(format, values):
        found = page.reaches()["[data-head] title"].all_text_contents()
        numbers = [float(each.split()[1].replace("\N{MINUS SIGN}", "-").rstrip("%")) for each in found]
        expected = np.array(page.kernel(value=f"lens.{values}.flatten().tolist()")) * format
        return np.allclose(numbers, expected, rtol=0.01, atol=1e-3 * abs(expected).max())

    page.drag(0.7, 0.75, 0.3, 0.25)
    assert page.text(".heads h3") == "Heads that carry the box into the answer" and drawn(1, "heatmap.values")
    assert page.kernel(value="lens.box") == [18, 11, 42, 33]
    noised = noised_inputs(page.model, PROMPT, image=picture(0), boxes=[(18, 11, 42, 33)])
    assert page.shows(page.text(".boxed .p-yes"), noised)
    page["[value=knockout]"].click()
    assert page.text(".heads h3") == "Heads that read the box for the answer" and drawn(1, "heatmap.values")
    assert page.text(".boxed .p-yes") == f"P(yes) {page.kernel(value='lens.boxed.p_yes'):.1%}"
    assert page[".frame .hidden-token"].count() == page.model.positions(noised).under((18, 11, 42, 33)).sum()
    page["[name=show][value=pointing]"].click()
    assert page.text(".heads h3") == "Heads that look into the box" and drawn(100, "heatmap.share")
    page["[name=clear]"].click()
    assert page.text(".heads h3") == "Heads that point at the named object" and drawn(100, "fit.look.share")
    page["[value=accuracy]"].click()
    page["[name=level]"].select_option("Object level")
    page["[name=first]"].fill("1")
    expected = [
        f"L{1 + at // 4}H{at % 4}: {each:.1%}" for at, each in enumerate(page.ict.object.accuracy[1:].flatten())
    ]
    expect(page["[data-head] title"]).to_have_text(expected)
    page["[name=level]"].select_option("")


def it_is_legible_in_both_themes_and_when_narrow(page):
    page.kernel("lens.box, lens.word = (18, 11, 42, 33), 'cat'")
    expect(page[".boxed .p-yes"]).not_to_be_empty()
    for theme, width in (("Light", 720), ("Dark", 720), ("Dark", 1400)):
        page.tab.evaluate(f"jupyterapp.commands.execute('apputils:change-theme', {{theme: 'JupyterLab {theme}'}})")
        expect(page.tab.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        assert_legible(page, width, dark=theme == "Dark")


def assert_legible(page, width, *, dark):
    page.tab.set_viewport_size({"width": width, "height": 1300})
    page.tab.evaluate(
        "async () => { for (let frame = 0; frame < 6; frame++) await new Promise(requestAnimationFrame) }"
    )
    found = page.reaches().root.evaluate(LEGIBILITY)
    assert found["contrast"] >= 4.5 and not found["out"] and (found["paper"] < 0.2) == dark, found


def a_dead_kernel_is_a_failure_and_shows_no_answer(page):
    page.tab.evaluate(f"{lab.KERNEL}.shutdown()")
    page["[name=alpha]"].fill("1")
    assert "Python does not answer" in page.reaches("failed")[".trouble"].text_content()
    assert page[".steered .p-yes"].text_content() == "" and page[".steered .note"].text_content() == "No answer."


def test_in_jupyterlab(model, model_folder, ict, tab, tmp_path, subtests):
    ict.save(tmp_path / "s.safetensors")
    for seed, name in enumerate(("a.png", "b.png")):
        picture(seed).save(tmp_path / name)
    expect.set_options(timeout=60_000)
    tab.emulate_media(reduced_motion="reduce")  # drawing spinners is much of a headless browser's work
    tab.context.grant_permissions(["clipboard-read", "clipboard-write"])
    with lab.running(tab, tmp_path, CELL.replace("FOLDER", repr(model_folder))) as kernel:
        page = Page(tab, model, ict, tmp_path, kernel).reaches()
        tab.set_default_timeout(60_000)
        for check in (
            keys_stay_in_the_explorer,
            a_change_takes_the_old_answer_away_at_once,
            after_a_burst_the_screen_the_hooks_and_the_code_agree,
            a_reply_streams_and_says_that_it_was_cut,
            a_second_look_follows_the_first_answer_and_its_window_is_drawn,
            a_checked_description_shows_what_was_taken_out,
            a_failure_is_shown_and_the_next_request_answers,
            a_phone_photo_uploads,
            moving_k_keeps_the_switched_heads,
            a_word_shows_where_it_looked,
            a_box_shows_the_heads_that_carry_it,
            it_is_legible_in_both_themes_and_when_narrow,
            a_dead_kernel_is_a_failure_and_shows_no_answer,
        ):
            kernel("lens._session.change(start); gate = threading.Semaphore(0)")
            with subtests.test(check.__name__):
                check(page.reaches())
    assert not [error for error in tab.errors if "ictlens" in str(getattr(error, "stack", "")) or "blob:" in str(error)]


def status(url, path, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status
    finally:
        connection.close()


def test_the_command_serves_the_page_to_its_user_alone(model, model_folder, ict, tab, tmp_path, cli, monkeypatch):
    ict.save(tmp_path / "s.safetensors")
    picture(0).save(tmp_path / "a.png")
    serve, running, opened, seen = Server.serve, {}, threading.Event(), {}

    async def noted(server, session):
        running.update(server=server, task=asyncio.current_task(), loop=asyncio.get_running_loop())
        seen["addresses"] = [each.getsockname()[0] for each in server._sockets]
        with suppress(asyncio.CancelledError):
            await serve(server, session)

    monkeypatch.setattr(Server, "serve", noted)
    monkeypatch.setattr("webbrowser.open", lambda address: (seen.update(opener=address), opened.set()))
    words = ["explore", tmp_path / "a.png", "--model", model_folder, "--steering", tmp_path / "s.safetensors"]
    command = threading.Thread(target=lambda: seen.update(printed=cli(*words, "--max-new-tokens", 2)), daemon=True)
    command.start()
    assert opened.wait(120)
    try:
        tab.goto(seen["opener"])
        page = Page(tab, model, ict, tmp_path).reaches()
        url, token = running["server"].url.split("#")
        opener = Path(url2pathname(seen["opener"], require_scheme=True))
        assert seen["addresses"] == ["127.0.0.1"] and token not in seen["opener"]
        assert not opener.parent.stat().st_mode & 0o077

        page["[name=prompt]"].fill(PROMPT)
        page.drag(0.3, 0.25, 0.7, 0.75)
        assert page.shows(page.text(".steered .p-yes"), image=picture(0), hooks=ict.hooks())
        page["[name=copy]"].click()
        exec(page.text(".code pre").replace(".show()", ""), names := {})  # in which nothing is defined yet
        assert page.text(".steered .p-yes") == f"P(yes) {names['answers'].steered.p_yes:.1%}"
        for scheme, width in (("light", 1280), ("dark", 720), ("light", 390)):
            tab.emulate_media(color_scheme=scheme)
            assert_legible(page, width, dark=scheme == "dark")
        assert not tab.errors

        upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Origin": url.rstrip("/")}
        upgrade |= {"Sec-WebSocket-Key": "a" * 22 + "==", "Sec-WebSocket-Version": "13"}
        renamed = {"Host": "other.invalid", "Origin": "http://other.invalid"}
        assert status(url, f"/socket?token={token}", **upgrade) == 101
        assert {
            status(url, "/socket", **upgrade),
            status(url, f"/socket?token={token[:-1]}", **upgrade),
            status(url, f"/socket?token={token}", **upgrade | {"Origin": "http://127.0.0.1:1"}),
            status(url, f"/socket?token={token}", **upgrade | renamed),
            status(url, "/", **renamed),
        } == {403}
    finally:
        running["loop"].call_soon_threadsafe(running["task"].cancel)
        command.join(60)
    assert f"{url}#{token}" in seen["printed"] and not opener.exists()
    assert "does not answer" in page.reaches("failed")[".trouble"].text_content()


def test_the_command_refuses_bad_input_before_it_loads_a_model(cli, tmp_path, monkeypatch):
    monkeypatch.delattr("ictlens.cli.explore.load_model")
    assert "does not exist" in cli("explore", tmp_path / "none.jpg", status=2)
    assert "unknown method" in cli("explore", "--method", "nonesuch", status=2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in cli("explore", "--port", taken.getsockname()[1], status=2)
