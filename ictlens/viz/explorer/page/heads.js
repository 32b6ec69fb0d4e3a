// The heatmap of heads.

import { button, fill, h, headName, keyed, labelled, onChange, percent, say, segments, sentence } from "./dom.js";
import { isAdjustable } from "./asking.js";

export const LEVELS = ["Image level", "Object level"];
const MEASURES = {
  accuracy: "Probe accuracy",
  effect: "Causal effect",
  pointing: "Pointing",
  steering: "Steering effect",
  shift: "Shift size",
  agreement: "Agreement",
};
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const AXIS = 34; // pixels for the layers' numbers

const MARKS = {
  steered: () => h("circle", { r: 3.2 }),
  on: () => h("path", { d: "M0 -5L5 0 0 5 -5 0z" }),
  off: () => h("path", { d: "M-3.5 -3.5l7 7m0 -7l-7 7" }),
  read: () => h("circle", { r: 2.8 }),
  points: () => h("path", { d: "M0 -4.2L4.2 3.4H-4.2z" }),
};
const MEANINGS = {
  steered: "steered",
  on: "switched on by hand",
  off: "switched off by hand",
  read: "read by the method",
  points: "chooses the second look",
};

const mark = (kind, x, y) => h("g", { class: `mark ${kind}`, transform: `translate(${x} ${y})` }, MARKS[kind]());
const sampleOf = (shape) => h("svg", { width: 14, height: 14, "aria-hidden": true }, shape);

function shown(grid, value) {
  if (grid.format.endsWith("%")) return percent(value);
  return `${grid.format.startsWith("+") && value > 0 ? "+" : ""}${+value.toPrecision(3)}`.replace("-", "−");
}

function colour(grid, value) {
  const at = Math.min(1, Math.max(0, (value - grid.low) / (grid.high - grid.low)));
  const next = Math.max(1, grid.colours.findIndex(([stop]) => stop >= at));
  const [[from, first], [to, second]] = grid.colours.slice(next - 1, next + 1);
  return `color-mix(in srgb, ${second} ${(100 * (at - from)) / (to - from || 1)}%, ${first})`;
}

export const isSteered = (link, name) =>
  link.controls.switched[name] ?? !!link.value("marks")?.steered.flat().includes(name);

export function switchHead(link, head) {
  const [name, { fitted }] = [headName(head), link.about];
  if (!isAdjustable(link) || head.some((each, axis) => each >= fitted[axis])) return;
  link.set({ switched: { ...link.controls.switched, [name]: !isSteered(link, name) } });
}

/** One panel's cells and axes. `place` gives a head's centre, or null if it is not drawn. */
function panelOf(grid, name, first, last, width) {
  const values = grid.panels[name];
  const [heads, rows] = [values[0].length, last - first + 1];
  const [wide, high] = [Math.min(44, (width - AXIS) / heads), Math.min(28, Math.max(10, 390 / rows))];
  const [x, y] = [(head) => AXIS + head * wide, (layer) => 2 + (layer - first) * high];
  const [cells, labels, marks] = [h("g", { class: "cells" }), h("g"), h("g", { class: "marks" })];
  for (let layer = first; layer <= last; layer++) {
    if ((layer - first) % Math.ceil(16 / high) === 0)
      labels.append(h("text", { x: AXIS - 5, y: y(layer + 0.5) + 3, "text-anchor": "end" }, layer));
    values[layer].forEach((value, head) => {
      const box = { x: x(head), y: y(layer), width: wide, height: high, "data-head": headName([layer, head]) };
      const hover = h("title", {}, `${headName([layer, head])}: ${shown(grid, value)}`);
      cells.append(h("rect", { ...box, style: `fill:${colour(grid, value)}` }, hover));
    });
  }
  const middle = { "text-anchor": "middle" };
  for (let head = 0; head < heads; head += Math.ceil((heads > 10 ? 18 : 11) / wide))
    labels.append(h("text", { ...middle, x: x(head + 0.5), y: y(last + 1) + 13 }, head));
  labels.append(
    h("text", { ...middle, x: x(heads / 2), y: y(last + 1) + 27 }, "head"),
    h("text", { ...middle, transform: `translate(9 ${y(first + rows / 2)}) rotate(-90)` }, "layer"),
  );
  const about = { width: x(heads), height: y(last + 1) + 31, role: "img", "aria-label": `${name} ${grid.unit}` };
  const node = h("figure", {}, name && h("figcaption", {}, name), h("svg", about, cells, labels, marks));
  const place = ([layer, head]) =>
    first <= layer && layer <= last && head < heads ? [x(head + 0.5), y(layer + 0.5)] : null;
  return { node, name, marks, place, wide, high };
}

const headOf = (name) => name.match(/\d+/g).map(Number);

export function headsCard(link) {
  const [layers] = link.about.heads;
  const tabs = segments(link, "show", "What the heatmap shows", link.about.choices.show.map((key) => [key, MEASURES[key]]));
  const maps = h("div", { class: "maps", tabindex: 0, role: "group", onclick: click, onkeydown: key });
  maps.ariaLabel = "Heads. The arrow keys move the selection, and the space bar switches a head on or off.";
  const [title, chosen, notes] = [h("h3"), h("span", { class: "chosen" }), h("p", { class: "muted" })];
  const [scale, legend] = [h("div", { class: "legend scale" }), h("div", { class: "legend" })];
  const level = h("select", { name: "level", onchange: update });
  fill(level, h("option", { value: "" }, "both"), LEVELS.map((name) => h("option", { value: name }, name.split(" ")[0].toLowerCase())));
  const levelLabel = labelled("Level", level);
  const bounds = Object.entries({ first: 0, last: layers - 1 }).map(([name, value]) =>
    h("input", { name, type: "number", min: 0, max: layers - 1, value, "aria-label": `${name} layer`, oninput: update }),
  );
  const reset = button("reset", "Undo the switches", () => link.set({ switched: {} }));
  let [panels, width] = [[], 0];
  new ResizeObserver(() => requestAnimationFrame(() => maps.clientWidth !== width && ((width = maps.clientWidth), update()))).observe(maps);

  function click(event) {
    const name = event.target.dataset?.head;
    if (!name) return;
    if (event.shiftKey) switchHead(link, headOf(name));
    link.set({ head: headOf(name), attending: "head" });
  }

  function key(event) {
    const { head } = link.controls;
    const next = ARROWS[event.key]?.map((step, axis) => head[axis] + step);
    if (!next && event.key !== " ") return;
    event.preventDefault();
    if (!next) switchHead(link, head);
    else if (next.every((each, axis) => 0 <= each && each < link.about.heads[axis]))
      link.set({ head: next, attending: "head" });
  }

  const showGrid = onChange((grid, message, only, first, last, width) => {
    const names = Object.keys(grid?.panels ?? {}).filter((name) => !name || !only || name === only);
    // Two panels stand side by side while their cells stay wide enough to click.
    const columns = names.length > 1 && width / 2 - AXIS - 6 >= 11 * grid.panels[names[0]][0].length ? 2 : 1;
    panels = names.map((name) => panelOf(grid, name, first, last, Math.floor((width - 12 * (columns - 1)) / columns)));
    fill(maps, grid ? panels.map(({ node }) => node) : h("p", { class: "instead" }, message));
    const stops = grid?.colours.map(([stop, each]) => `${each} ${100 * stop}%`);
    const bar = grid && h("i", { class: "ramp", style: `background:linear-gradient(to right,${stops})` });
    fill(scale, grid && [keyed([shown(grid, grid.low), bar], shown(grid, grid.high)), h("span", {}, grid.unit)]);
    say(notes, grid?.notes.map(sentence).join(" ") ?? "");
    levelLabel.hidden = Object.keys(grid?.panels ?? {}).length < 2;
  });

  function showMarks(marks, switched, selected) {
    const used = new Set();
    for (const { name, marks: layer, place, wide, high } of panels) {
      const steered = marks?.steered[LEVELS.indexOf(name || level.value)] ?? marks?.steered.flat() ?? [];
      const kinds = new Map([
        ...["read", "points"].flatMap((kind) => (marks?.[kind] ?? []).map((each) => [each, kind])),
        ...steered.map((each) => [each, "steered"]),
        ...Object.entries(switched).map(([each, on]) => [each, on ? "on" : "off"]),
      ]);
      const drawn = [...kinds].filter(([each]) => place(headOf(each)));
      drawn.forEach(([, kind]) => used.add(kind));
      const [x, y] = place(selected) ?? [];
      const outline = { x: x - wide / 2, y: y - high / 2, width: wide, height: high, rx: 2 };
      fill(
        layer,
        drawn.map(([each, kind]) => Object.assign(mark(kind, ...place(headOf(each))), { ariaLabel: each })),
        x !== undefined && ["halo", "selected"].map((kind) => h("rect", { ...outline, class: kind })),
      );
    }
    const frame = h("rect", { class: "selected", x: 2, y: 3, width: 10, height: 8, rx: 2 });
    fill(
      legend,
      panels.length > 0 && keyed(sampleOf(frame), "selected"),
      Object.keys(MARKS).map((kind) => used.has(kind) && keyed(sampleOf(mark(kind, 7, 7)), MEANINGS[kind])),
      panels.length > 0 && h("span", {}, `Click a head to select it${isAdjustable(link) ? "; shift-click to switch it" : ""}.`),
    );
  }
  const redrawMarks = onChange((_, ...rest) => showMarks(...rest));

  function update() {
    const { show, head, switched } = link.controls;
    const name = link.about.live && link.stateOf("fitted") === "done" && !link.value("fitted") ? "map" : "fitted";
    const [grid, state] = [link.value(name), link.stateOf(name)];
    const depth = Object.values(grid?.panels ?? {})[0]?.length ?? layers;
    const typed = bounds.map(({ value }, end) => (value === "" ? end * depth : Math.round(value)));
    const [first, last] = typed.map((each) => Math.min(depth - 1, Math.max(0, each))).sort((a, b) => a - b);
    const message = state === "failed" ? (link.part(name)?.error ?? "There is no heatmap.") : "Measuring every head…";
    tabs.update();
    maps.dataset.state = state;
    showGrid(grid, message, level.value, first, last, width || 400);
    const marked = name === "fitted" || link.about.of_heads;
    const own = isAdjustable(link) ? switched : {};
    redrawMarks(panels.map(({ node }) => (node.dataset.id ??= Math.random())), marked ? link.value("marks") : null, marked ? own : {}, head);
    say(title, grid?.title ?? MEASURES[show]);
    const values = panels.map((each) => grid.panels[each.name][head[0]]?.[head[1]]).filter((each) => each !== undefined);
    say(chosen, values.length ? `${headName(head)}: ${values.map((value) => shown(grid, value)).join(" and ")}` : "");
    reset.hidden = !Object.keys(own).length;
  }

  const filters = h("div", { class: "row" }, labelled("Layers", bounds[0], "to", bounds[1]), levelLabel, reset);
  const node = h("section", { class: "heads" }, tabs.node, h("div", { class: "heading" }, title, chosen), maps, scale, legend, notes, filters);
  return { node, update };
}
