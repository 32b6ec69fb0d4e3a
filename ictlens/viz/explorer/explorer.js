// Draws the explorer. Every string from a user or a model goes in as a text node, never as HTML.

const SVG_TAGS = new Set(["svg", "rect", "circle", "line", "text", "title", "path"]);
const LEVELS = ["Image level", "Object level"];
const MEASURES = { accuracy: "probe accuracy", shift: "shift size", agreement: "agreement of levels", effect: "causal effect" };

function h(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(2).filter((child) => child || child === 0));
  return node;
}

// The sliders act on the first method.
const adjustable = (model) => model.get("method") === model.get("about").methods[0];
const headName = ([layer, head]) => `L${layer}H${head}`;
const percent = (value) => `${(100 * value).toFixed(1)}%`;
const shown = (grid, value) => (grid.format.endsWith("%") ? percent(value) : value.toFixed(3));
const labelled = (text, ...controls) => h("label", {}, h("span", {}, text), controls);
const options = (entries) => entries.map(([value, text]) => h("option", { value }, text));

function colour(grid, value) {
  const at = Math.min(1, Math.max(0, (value - grid.low) / (grid.high - grid.low)));
  const next = Math.max(1, grid.colours.findIndex(([stop]) => stop >= at));
  const [[from, first], [to, second]] = grid.colours.slice(next - 1, next + 1);
  return `color-mix(in srgb, ${second} ${(100 * (at - from)) / (to - from || 1)}%, ${first})`;
}

function legend(grid) {
  const stops = grid.colours.map(([stop, each]) => `${each} ${100 * stop}%`).join(",");
  const bar = h("i", { style: `background:linear-gradient(to right,${stops})` });
  return h("div", { class: "legend" }, shown(grid, grid.low), bar, `${shown(grid, grid.high)} ${grid.unit}`);
}

function heatmap(grid, name, { first, last, marked, selected, pick }) {
  const values = grid.panels[name], heads = values[0].length, rows = last - first + 1;
  const [width, height] = [Math.min(24, 320 / heads), Math.min(24, Math.max(8, 390 / rows))];
  const [x, y] = [(head) => 24 + head * width, (layer) => (layer - first) * height];
  const svg = h("svg", { width: x(heads) + 2, height: y(last + 1) + 18, role: "img", "aria-label": `${name} ${grid.unit}` });
  const box = (layer, head) => ({ x: x(head), y: y(layer), width: width - 1, height: height - 1 });
  const visible = ([layer]) => first <= layer && layer <= last;
  for (let layer = first; layer <= last; layer++) {
    if ((layer - first) % Math.ceil(14 / height) === 0) svg.append(h("text", { x: 19, y: y(layer) + height / 2 + 3, "text-anchor": "end" }, layer));
    values[layer].forEach((value, head) => {
      const about = { "data-head": headName([layer, head]), style: `fill:${colour(grid, value)}` };
      const hover = h("title", {}, `${headName([layer, head])}: ${shown(grid, value)}`);
      svg.append(h("rect", { ...box(layer, head), ...about, onclick: (event) => pick([layer, head], event.shiftKey) }, hover));
    });
  }
  for (let head = 0; head < heads; head += Math.ceil(18 / width)) {
    svg.append(h("text", { x: x(head + 0.5), y: y(last + 1) + 12, "text-anchor": "middle" }, head));
  }
  for (const [layer, head] of marked.filter(visible)) svg.append(h("circle", { class: "dot", cx: x(head + 0.5) - 0.5, cy: y(layer + 0.5) - 0.5, r: 3 }));
  if (visible(selected)) svg.append(h("rect", { ...box(...selected), class: "selected" }));
  return h("figure", {}, h("figcaption", {}, name || "\u00a0"), svg);
}

function scatter({ points, photos }, colours) {
  const [width, height] = [170, 110];
  const [x, y] = [width, height].map((length, axis) => {
    const all = points.flat().map((point) => point[axis]), low = Math.min(...all), span = Math.max(...all) - low || 1;
    return (point) => 7 + ((length - 14) * (point[axis] - low)) / span;
  });
  const joins = points[0].map((a, i) => h("line", { x1: x(a), y1: y(a), x2: x(points[1][i]), y2: y(points[1][i]) }));
  const clean = points[0].map((a, i) => h("circle", { cx: x(a), cy: y(a), r: 3.5, fill: colours[0] }, h("title", {}, photos[i])));
  const cross = (a) => `M${x(a) - 3} ${y(a) - 3}l6 6m0 -6l-6 6`;
  const noised = points[1].map((a, i) => h("path", { d: cross(a), stroke: colours[1], "stroke-width": 2 }, h("title", {}, photos[i])));
  return h("svg", { class: "scatter", width, height }, joins, clean, noised);
}

function overlay(picture, { density }) {
  const canvas = h("canvas", { width: density[0].length, height: density.length }), context = canvas.getContext("2d");
  density.forEach((row, y) => row.forEach((value, x) => {
    context.fillStyle = value < 25 ? `rgba(0,0,30,${0.6 * (1 - value / 25)})` : `rgba(240,228,66,${(value - 25) / 110})`;
    context.fillRect(x, y, 1, 1);
  }));
  return h("div", { class: "overlay" }, h("img", { src: picture, alt: "" }), canvas);
}

function answer(title, kind, { text, p_yes, objects }) {
  const characters = [...text], parts = []; // Python counts code points
  let at = 0;
  for (const { start, end, confidence } of objects) {
    parts.push(characters.slice(at, start).join(""), h("b", {}, characters.slice(start, end).join(""), h("sup", {}, `${Math.round(100 * confidence)}%`)));
    at = end;
  }
  const chance = p_yes !== null && h("div", { class: "chance" }, h("i", {}, h("i", { style: `width:${100 * p_yes}%` })), h("span", { class: "p-yes" }, `P(yes) ${percent(p_yes)}`));
  return h("div", { class: `answer ${kind}` }, h("small", {}, title), h("p", {}, parts, characters.slice(at).join("") || "\u00a0"), chance);
}

function render({ model, el }) {
  const about = model.get("about"), [layers, heads] = about.grid, listeners = [];
  const set = (name, value) => {
    if (name !== "head" && value !== model.get(name)) el.classList.add("ictlens-waiting");
    model.set(name, value);
    model.save_changes();
  };
  const watch = (names, draw) => {
    for (const name of names) (model.on(`change:${name}`, draw), listeners.push([`change:${name}`, draw]));
    draw();
  };
  const has = (list, head) => list.some((each) => headName(each) === headName(head));
  const toggle = (head) => {
    const now = model.get("toggled");
    set("toggled", has(now, head) ? now.filter((each) => !has([head], each)) : [...now, head]);
  };

  const [maps, panel] = [h("div", { class: "maps" }), h("div", { class: "panel" })];
  const measure = h("select", { name: "measure", onchange: drawMaps });
  const level = h("select", { name: "level", onchange: drawMaps }, options([["", "both"], ...LEVELS.map((name) => [name, name.toLowerCase()])]));
  const bounds = [["first", 0], ["last", layers - 1]].map(([name, value]) => h("input", { name, type: "number", min: 0, max: layers - 1, value, oninput: drawMaps }));

  function drawMaps() {
    const grids = model.get("grids"), chosen = measure.value || "accuracy", grid = grids[chosen], marked = model.get("marked");
    if (measure.length !== Object.keys(grids).length) measure.replaceChildren(...options(Object.keys(grids).map((key) => [key, MEASURES[key]])));
    measure.value = chosen;
    const [first, last] = bounds.map((input) => Math.min(layers - 1, Math.max(0, Math.round(input.value)))).sort((a, b) => a - b);
    const pick = (head, toggling) => (toggling && toggle(head), set("head", head));
    const drawn = Object.keys(grid.panels).filter((name) => !name || !level.value || name === level.value).map((name) =>
      heatmap(grid, name, { first, last, pick, selected: model.get("head"), marked: marked[LEVELS.indexOf(name || level.value)] ?? marked.flat() }));
    const dots = adjustable(model) ? "dots: steered heads (shift-click toggles one)" : `dots: the heads that ${model.get("method")} reads`;
    maps.replaceChildren(h("div", { class: "row" }, drawn), legend(grid), h("small", {}, ["layers down, heads across", dots, ...grid.notes].join(" · ")));
  }

  function drawPanel() {
    const { head, levels, attention } = model.get("panel"), grids = model.get("grids");
    const value = (key, name = "") => shown(grids[key], grids[key].panels[name][head[0]][head[1]]);
    const steered = h("input", { type: "checkbox", name: "steered", onchange: () => toggle(head) });
    steered.checked = has(model.get("marked").flat(), head);
    const sides = levels.map((each, i) => h("figure", {},
      h("figcaption", {}, LEVELS[i]), scatter(each, about.colours),
      h("small", {}, `accuracy ${value("accuracy", LEVELS[i])}, rank ${each.rank}`, h("br"), `shift size ${value("shift", LEVELS[i])}`)));
    panel.replaceChildren(h("div", {},
      h("div", { class: "row title" }, h("h3", {}, headName(head)), adjustable(model) && h("label", {}, steered, "steer this head")),
      h("div", { class: "row" }, sides),
      h("small", {}, "● clean, ✕ corrupted; the shift points right", h("br"), `agreement of levels ${value("agreement")}`, grids.effect && ` · causal effect ${value("effect")}`),
      attention && h("figure", {}, h("figcaption", {}, `${percent(attention.share)} of its attention is on the image`), overlay(model.get("picture"), attention))));
  }

  function slider(name, text, min, max, step) {
    const output = h("output"), input = h("input", { name, type: "range", min, max, step, oninput: () => set(name, +input.value) });
    watch([name, "method"], () => {
      output.textContent = input.value = model.get(name);
      input.disabled = !adjustable(model);
    });
    return labelled(text, input, output);
  }

  function bound(name, control) {
    control.name = name;
    control.addEventListener("change", () => set(name, control.value));
    watch([name], () => (control.value = model.get(name)));
    return control;
  }

  function steering() {
    const [picture, answers, photos] = [h("img", { alt: "the chosen photo" }), h("div", { class: "answers", "aria-live": "polite" }), h("select")];
    const send = async ({ target: { files: [file] } }) => file && model.send({ name: file.name }, undefined, [await file.arrayBuffer()]);
    watch(["picture"], () => (picture.src = model.get("picture")));
    watch(["photos"], () => (photos.replaceChildren(...options(model.get("photos").map((name) => [name, name]))), (photos.value = model.get("photo"))));
    watch(["answers"], () => {
      const { plain, steered, error } = model.get("answers");
      const both = plain ? [answer("plain", "plain", plain), answer("steered", "steered", steered)] : [];
      answers.replaceChildren(...both, ...(error ? [h("p", { class: "error" }, error)] : []));
    });
    const step = 10 ** Math.floor(Math.log10(about.reach / 20)), reach = Math.ceil(about.reach / step) * step;
    const methods = h("select", {}, options(about.methods.map((name) => [name, name])));
    return h("div", { class: "live" }, picture, h("div", {},
      h("div", { class: "row" }, labelled("photo", bound("photo", photos)), labelled("method", bound("method", methods)),
        h("input", { type: "file", accept: "image/*", "aria-label": "upload a photo", onchange: send })),
      labelled("prompt", bound("prompt", h("input", { type: "text" }))),
      h("div", { class: "row" }, ...[["alpha", "α"], ["beta", "β"]].map(([name, text]) => slider(name, text, (-reach).toPrecision(3), reach.toPrecision(3), step)), topK()),
      answers));
  }

  const topK = () => slider("top_k", "K", 1, Math.max(model.get("top_k"), Math.ceil((layers * heads) / 4)), 1);
  const filters = h("div", { class: "row" }, labelled("show", measure), labelled("level", level), labelled("layers", bounds[0], "to", bounds[1]), !about.live && topK());
  el.append(h("div", { class: "ictlens-explorer" }, h("h3", {}, about.model), about.live && steering(), filters, h("div", { class: "row main" }, maps, panel)));
  watch(["handled"], () => el.classList.remove("ictlens-waiting"));
  watch(["grids", "marked", "head", "method"], drawMaps);
  watch(["panel", "grids", "marked", "method", "picture"], drawPanel);
  return () => listeners.forEach((listener) => model.off(...listener));
}

export default { render };
