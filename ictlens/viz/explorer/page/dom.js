// Building the page. Every string from a user or a model goes in as a text node, never as HTML.

const SVG_TAGS = new Set(["svg", "g", "rect", "circle", "line", "text", "title", "path"]);

export function h(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") node.style.cssText = value; // the server's policy forbids the attribute
    else node.setAttribute(name, value);
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(3).filter((child) => child || child === 0));
  return node;
}

/** Set a text, and leave the node alone if it has it already, so that screen readers do not repeat it. */
export function say(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function same(a, b) {
  if (a === null || b === null || typeof a !== "object" || typeof b !== "object") return a === b;
  return Object.keys(a).length === Object.keys(b).length && Object.keys(a).every((key) => same(a[key], b[key]));
}

/** A function that calls `draw` only when its arguments differ from the last call's. */
export function onChange(draw) {
  let last;
  return (...now) => {
    if (last?.every((each, at) => each === now[at] || same(each, now[at]))) return;
    last = now;
    draw(...now);
  };
}

export const percent = (value, digits = 1) => `${(100 * value).toFixed(digits)}%`;
export const sentence = (words) => `${words[0].toUpperCase()}${words.slice(1)}.`;
export const headName = ([layer, head]) => `L${layer}H${head}`;
export const labelled = (text, ...controls) => h("label", {}, h("span", {}, text), controls);
export const button = (name, text, onclick) => h("button", { type: "button", name, onclick }, text);

/** One entry of a legend: a sample of a mark, and what it means. */
export const keyed = (sample, text) => h("span", { class: "key" }, sample, text);

/** Buttons of which one is pressed, for the control `name`. `choices` maps its values to labels. */
export function segments(link, name, title, choices) {
  const buttons = choices.map(([value, text]) =>
    h("button", { type: "button", name, value, onclick: () => link.set({ [name]: value }) }, text),
  );
  const update = () => buttons.forEach((each, at) => (each.ariaPressed = choices[at][0] === link.controls[name]));
  return { node: h("div", { class: "segments", role: "group", "aria-label": title }, buttons), update };
}

/** A menu for the control `name`, whose choices may grow. */
export function menu(link, name, label = (value) => value) {
  const node = h("select", { name, onchange: () => link.set({ [name]: node.value }) });
  const list = onChange((values) => fill(node, values.map((value) => h("option", { value }, label(value)))));
  function update() {
    list(link.about.choices[name]);
    if (node.value !== link.controls[name]) node.value = link.controls[name];
  }
  return { node, update };
}
