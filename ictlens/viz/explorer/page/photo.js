// The photo, with a head's attention, the dragged box and the window of a second look on it.

import { button, fill, h, keyed, labelled, menu, onChange, percent, say, segments } from "./dom.js";
import { isChosen } from "./asking.js";

const ATTENDING = { head: "Selected head", pointing: "Pointing heads", all: "All" };
const SHORTEST_DRAG = 6; // pixels on screen

/** Dark where there is no attention, clear in between, and yellow at the peak. `level` runs from 0 to 1. */
function veil(level) {
  return level < 0.4 ? `rgb(6 10 30 / ${0.45 * (1 - level / 0.4)})` : `rgb(255 226 40 / ${0.75 * (level - 0.4)})`;
}

function paint(canvas, density) {
  [canvas.width, canvas.height] = [density[0].length, density.length];
  const context = canvas.getContext("2d");
  density.forEach((row, y) =>
    row.forEach((value, x) => {
      context.fillStyle = veil(value / 99);
      context.fillRect(x, y, 1, 1);
    }),
  );
}

function rectangle(kind, [x0, y0, x1, y1], [width, height], label) {
  const [left, top, wide, high] = [x0 / width, y0 / height, (x1 - x0) / width, (y1 - y0) / height].map((share) =>
    percent(share, 3),
  );
  return h("div", { class: kind, style: `left:${left};top:${top};width:${wide};height:${high}` }, label && h("span", {}, label));
}

/** The windows of the method's second looks; or only that of the clicked word, if it has one. */
function windowsOf(link) {
  const reply = link.value("steered");
  const own = reply?.pieces.find((each) => each.window && isChosen(link, "steered", each));
  return own ? [{ box: own.window, names: [own.text] }] : (reply?.windows ?? []);
}

export function photoCard(link) {
  const [image, canvas, shapes] = [h("img", { alt: "The chosen photo", draggable: false }), h("canvas"), h("div")];
  const frame = h("div", { class: "frame", onpointerdown: press, onpointermove: move, onpointerup: release });
  const stage = h("div", { class: "stage", ondragover: (event) => event.preventDefault(), ondrop: drop });
  const [title, share, legend] = [h("strong"), h("span"), h("div", { class: "legend" })];
  const photos = menu(link, "photo");
  const picker = h("input", { type: "file", accept: "image/*,.heic,.heif", hidden: "", onchange: picked });
  const overlay = h("input", { type: "checkbox", name: "overlay", checked: "", onchange: update });
  const who = segments(link, "attending", "Whose attention", link.about.choices.attending.map((key) => [key, ATTENDING[key]]));
  const mode = segments(link, "box_mode", "What is done to the box", [
    ["noise", "Noise it"],
    ["knockout", "Knock it out"],
  ]);
  const clear = button("clear", "Clear", () => link.set({ box: null }));
  const hint = h("span", { class: "muted" });
  let drag = null;
  frame.addEventListener("pointercancel", () => ((drag = null), update()));

  function picked() {
    if (picker.files[0]) link.upload(picker.files[0]);
    picker.value = "";
  }

  function drop(event) {
    event.preventDefault();
    event.stopPropagation();
    if (event.dataTransfer.files[0]) link.upload(event.dataTransfer.files[0]);
  }

  function pixel({ clientX, clientY }, size) {
    const { left, top, width, height } = frame.getBoundingClientRect();
    const shares = [(clientX - left) / width, (clientY - top) / height];
    return shares.map((each, axis) => Math.round(Math.min(1, Math.max(0, each)) * size[axis]));
  }

  function press(event) {
    const size = link.value("picture")?.size;
    if (!size || event.button) return;
    frame.setPointerCapture(event.pointerId);
    drag = { size, photo: link.controls.photo, first: event, start: pixel(event, size), box: null };
  }

  function move(event) {
    if (!drag) return;
    const [[x0, y0], [x1, y1]] = [drag.start, pixel(event, drag.size)];
    const far = ["clientX", "clientY"].every((axis) => Math.abs(event[axis] - drag.first[axis]) >= SHORTEST_DRAG);
    const box = [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
    drag.box = far && x0 !== x1 && y0 !== y1 ? box : null;
    update();
  }

  function release(event) {
    move(event);
    const [ended, { photo, show }] = [drag, link.controls];
    drag = null;
    // The point of a box is to see which heads carry it, unless their pointing is on show.
    if (ended?.box && ended.photo === photo) link.set({ box: ended.box, show: show === "pointing" ? show : "effect" });
  }

  const showPicture = onChange((picture) => {
    image.hidden = !picture;
    if (!picture) return;
    image.src = picture.uri;
    frame.style.setProperty("--ratio", picture.size[0] / picture.size[1]);
  });

  const showAttention = onChange((attention, wanted) => {
    canvas.hidden = !(attention && wanted);
    if (attention) paint(canvas, attention.density);
  });

  const showShapes = onChange((size, box, kind, tokens, windows) => {
    if (!size) return fill(shapes);
    fill(
      shapes,
      tokens.map((each) => rectangle("hidden-token", each, size)),
      box && rectangle(`box ${kind}`, box, size),
      windows.map(({ box, names }) => rectangle("window", box, size, names.join(", "))),
    );
  });

  const showLegend = onChange((peak, box, knocked, window) => {
    const stops = [0, 0.2, 0.4, 0.7, 1].map((level) => `${veil(level)} ${100 * level}%`);
    const bar = h("i", { class: "ramp", style: `background:linear-gradient(to right,${stops}),#9aa3ad` });
    fill(
      legend,
      peak !== null && keyed(["none", bar], `${peak.toFixed(1)} times an even spread`),
      box && keyed(h("i", { class: "sample box" }), "your box"),
      knocked && keyed(h("i", { class: "sample hidden-token" }), "tokens hidden from the text"),
      window && keyed(h("i", { class: "sample window" }), "window of the second look"),
    );
  });

  function update() {
    const { box, box_mode } = link.controls;
    const [picture, attention] = [link.value("picture"), link.value("attention")];
    const [tokens, windows] = [(!drag?.box && link.value("boxed")?.tokens) || [], windowsOf(link)];
    for (const each of [photos, who, mode]) each.update();
    frame.dataset.state = link.stateOf("picture");
    showPicture(picture);
    showAttention(attention, overlay.checked);
    showShapes(picture?.size ?? null, drag?.box ?? box, drag?.box ? "" : box_mode, tokens, windows);
    showLegend(overlay.checked && attention ? attention.peak : null, !!box, tokens.length > 0, windows.length > 0);
    const failed = link.stateOf("attention") === "failed";
    say(title, attention?.title ?? (failed ? "There is no attention to show" : "Reading the attention…"));
    say(share, attention ? `${percent(attention.share)} of that attention is on the photo.` : "");
    say(hint, box ? "Your box" : "Drag a box on the photo, and");
    clear.hidden = !box;
  }

  const node = h(
    "section",
    { class: "photo" },
    h("div", { class: "row" }, labelled("Photo", photos.node), button("upload", "Upload…", () => picker.click()), picker),
    fill(stage, fill(frame, image, canvas, shapes)),
    h("p", { class: "looking" }, title, share),
    legend,
    h("div", { class: "row" }, h("label", {}, overlay, "Attention"), who.node),
    h("div", { class: "row" }, hint, mode.node, clear),
  );
  return { node, update };
}
