// What the fit knows of the selected head.

import { fill, h, headName, keyed, onChange, percent, say } from "./dom.js";
import { isAdjustable } from "./asking.js";
import { LEVELS, isSteered, switchHead } from "./heads.js";

const cleanPoint = (x, y, ...inside) => h("circle", { class: "clean", cx: x, cy: y, r: 3.2 }, inside);
const corruptedPoint = (x, y, ...inside) =>
  h("path", { class: "corrupted", d: `M${x - 3} ${y - 3}l6 6m0 -6l-6 6` }, inside);

function scatter({ points: [clean, corrupted], photos }) {
  const size = [190, 96];
  const [x, y] = size.map((length, axis) => {
    const all = [...clean, ...corrupted].map((point) => point[axis]);
    const low = Math.min(...all);
    return (point) => 8 + ((length - 16) * (point[axis] - low)) / (Math.max(...all) - low || 1);
  });
  return h(
    "svg",
    { class: "scatter", viewBox: `0 0 ${size.join(" ")}`, role: "img", "aria-label": "Clean and corrupted outputs" },
    clean.map((a, i) => h("line", { x1: x(a), y1: y(a), x2: x(corrupted[i]), y2: y(corrupted[i]) })),
    clean.map((a, i) => cleanPoint(x(a), y(a), h("title", {}, photos[i]))),
    corrupted.map((a, i) => corruptedPoint(x(a), y(a), h("title", {}, photos[i]))),
  );
}

export function panelCard(link) {
  const [title, body] = [h("h3"), h("div", { class: "levels" })];
  const steered = h("input", { type: "checkbox", name: "steered", onchange: () => switchHead(link, link.controls.head) });
  const switcher = h("label", {}, steered, "Steer this head");
  const agreement = h("span");
  const sample = (draw) => h("svg", { width: 12, height: 12, "aria-hidden": true }, draw(6, 6));

  const showLevels = onChange((panel) => {
    const figures = panel?.levels.map((level, at) =>
      h(
        "figure",
        {},
        h("figcaption", {}, LEVELS[at]),
        scatter(level),
        h("div", {}, `Probe ${percent(level.accuracy)}, rank ${level.rank}`),
        h("div", { class: "muted" }, `Shift size ${level.size.toFixed(2)}`),
      ),
    );
    fill(body, figures);
    say(agreement, panel ? `Agreement of the levels: ${panel.agreement.toFixed(2)}` : "");
  });

  function update() {
    const name = headName(link.controls.head);
    say(title, `${link.about.of_heads ? "Head" : "Slice"} ${name} on the fit's photos`);
    switcher.hidden = !isAdjustable(link);
    steered.checked = isSteered(link, name);
    showLevels(link.value("panel"));
  }

  const legend = h(
    "div",
    { class: "legend" },
    keyed(sample(cleanPoint), "clean photo"),
    keyed(sample(corruptedPoint), "the same, corrupted"),
    h("span", {}, "Steering pushes to the right."),
    agreement,
  );
  return { node: h("section", { class: "panel" }, h("div", { class: "heading" }, title, switcher), body, legend), update };
}
