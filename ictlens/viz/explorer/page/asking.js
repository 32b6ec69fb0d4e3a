// The prompt, the method with its sliders, and the replies.

import { button, fill, h, labelled, menu, onChange, percent, same, say, sentence } from "./dom.js";

/** Whether a piece of the prompt or of a reply is the word that was clicked. */
export function isChosen(link, of, { text, occurrence }) {
  const word = link.controls.word;
  return !!word && same([word[0].toLowerCase(), word[1], word[2]], [text.toLowerCase(), of, occurrence]);
}

/** A text whose words can be clicked. Words that stay are kept, so that a click is not lost while a reply grows. */
function wordsOf(link, of) {
  const node = h("p", { class: "words", dir: "auto" });
  let shown = [];
  const chosen = (each) => isChosen(link, of, each);

  function piece(each) {
    const text = each.removed ? h("del", {}, each.text) : each.text;
    if (each.occurrence === undefined) return h("span", {}, text);
    const choose = () => link.set({ word: chosen(each) ? null : [each.text, of, each.occurrence] });
    const sure = "sure" in each && h("sup", {}, percent(each.sure, 0));
    return h("button", { type: "button", class: "word", onclick: choose }, text, sure);
  }

  function update(pieces) {
    const differs = shown.findIndex((each, at) => !same(each, pieces[at] ?? null));
    const kept = differs < 0 ? shown.length : differs;
    while (node.childNodes.length > kept) node.lastChild.remove();
    node.append(...pieces.slice(kept).map(piece));
    shown = pieces;
    pieces.forEach((each, at) => each.occurrence !== undefined && (node.childNodes[at].ariaPressed = chosen(each)));
  }
  return { node, update };
}

/** What to say under a reply about how far it has come. */
function stageOf(state, reply) {
  const looked = reply?.windows.length > 0;
  if (state === "failed") return reply ? "The reply broke off." : "No answer.";
  if (!reply) return state === "working" ? "Working…" : "";
  if (reply.again) return `This is the first answer.${looked ? " Looking again, in the window…" : ""}`;
  if (reply.checking) return "Checking the things that it named…";
  if (state === "done" && !reply.pieces.length) return "The reply is empty.";
  if (typeof reply.first !== "number") return "";
  return looked ? `At first, P(yes) was ${percent(reply.first)}. Then it looked again, in the window.` : "It was sure at once, and did not look again.";
}

function replyCard(link, name) {
  const [title, note, words] = [h("h4"), h("div", { class: "note" }), wordsOf(link, name)];
  const [level, chance] = [h("i"), h("span", { class: "p-yes" })];
  const meter = h("div", { class: "chance" }, h("span", { class: "meter" }, level), chance);
  const node = h("div", { class: `reply ${name}` }, h("div", { class: "row" }, title, meter), words.node, note);
  const longer = () => link.set({ max_new_tokens: 2 * link.controls.max_new_tokens });
  let height = 0;

  const showNote = onChange((stage, cut, sure, edited) =>
    fill(
      note,
      stage && h("div", {}, stage),
      cut && h("div", {}, `Cut at ${cut} tokens. `, button("longer", "Write more", longer)),
      sure && h("div", {}, "Raised: the chance that the thing is there."),
      edited && h("div", {}, "Struck through: written, doubted and taken out."),
    ),
  );

  function update(heading) {
    const [state, reply] = [link.stateOf(name), link.value(name)];
    if (node.dataset.state === "done" && state !== "done") height = node.offsetHeight; // so that nothing below jumps
    node.style.minHeight = state === "working" && height ? `${height}px` : "";
    node.hidden = !heading;
    node.dataset.state = state;
    node.ariaBusy = state === "working";
    say(title, heading || "");
    const [pieces, yes] = [(name === "plain" && link.value("both")) || (reply?.pieces ?? []), reply?.p_yes ?? null];
    words.update(name === "boxed" ? pieces.map(({ text }) => ({ text })) : pieces);
    meter.hidden = yes === null;
    level.style.width = percent(yes ?? 0);
    say(chance, yes === null ? "" : `P(yes) ${percent(yes)}`);
    const sure = name !== "boxed" && pieces.some((each) => "sure" in each);
    showNote(stageOf(state, reply), !!reply?.cut && link.controls.max_new_tokens, sure, pieces.some((each) => each.removed));
  }
  return { node, update };
}

function slider(link, name, symbol, meaning, reach, step) {
  const most = name === "top_k" && link.about.fitted[0] * link.about.fitted[1];
  let limit = reach;
  const about = { "aria-label": `${symbol}, ${meaning}` };
  const range = h("input", { ...about, type: "range", name, step, oninput: () => link.set({ [name]: +range.value }) });
  const number = h("input", { ...about, type: "number", name: `${name}-value`, step: "any", required: "" });
  // A number counts as soon as it is typed, or the answer would stand beside one that it was not made for.
  number.addEventListener("input", () => {
    if (most && number.value && !number.validity.valid) number.value = Math.min(most, Math.max(1, Math.round(number.value)));
    limit = reach;
    if (number.validity.valid) link.set({ [name]: +number.value });
  });
  number.addEventListener("blur", () => (number.value = link.controls[name]));
  if (most) Object.assign(number, { step: 1, min: 1, max: most });
  const showNumber = onChange((value) => (number.value === "" || +number.value !== value) && (number.value = value));

  function update() {
    const value = link.controls[name];
    limit = Math.max(limit, Math.ceil(Math.abs(value) / step - 1e-9) * step);
    Object.assign(range, { min: most ? 1 : -limit.toPrecision(6), max: +limit.toPrecision(6), value });
    showNumber(value);
  }
  const label = h("span", {}, h("b", {}, symbol), h("span", { class: "muted" }, ` ${meaning}`));
  return { node: h("div", { class: "slider" }, label, range, number), update };
}

/** The sliders, for the methods that have them. */
export const isAdjustable = (link) => !!link.about.fitted && link.about.adjustable.includes(link.controls.method);

function methodControls(link) {
  const { reach, fitted } = link.about;
  const methods = menu(link, "method", (name) => (name === "plain" ? "nothing" : name));
  const step = fitted && 10 ** Math.floor(Math.log10(reach / 20));
  const sliders = !fitted
    ? []
    : [
        slider(link, "alpha", "α", "image level", Math.ceil(reach / step) * step, step),
        slider(link, "beta", "β", "object level", Math.ceil(reach / step) * step, step),
        slider(link, "top_k", "K", "top heads", Math.ceil((fitted[0] * fitted[1]) / 4), 1),
      ];
  const dials = h("div", { class: "dials" }, sliders.map(({ node }) => node));
  const meaning = h("p", { class: "muted meaning" });

  function update() {
    for (const each of [methods, ...sliders]) each.update();
    dials.hidden = !isAdjustable(link);
    const { method } = link.controls;
    const words = method !== "plain" && link.about.meanings[method];
    say(meaning, words ? sentence(words) : "");
  }
  const label = link.about.live ? "Compare with" : "Method";
  return { node: h("div", { class: "method" }, labelled(label, methods.node), meaning, dials), update };
}

export function askingCard(link) {
  const method = methodControls(link);
  if (!link.about.live) return { node: h("section", { class: "asking" }, method.node), update: method.update };

  const send = (typing) => link.set({ prompt: prompt.value.toWellFormed() }, { typing });
  const prompt = h("textarea", { name: "prompt", rows: 2, dir: "auto", oninput: () => send(true), onkeydown: enter });
  const words = wordsOf(link, "prompt");
  const [plain, steered, boxed] = ["plain", "steered", "boxed"].map((name) => replyCard(link, name));

  function enter(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send(false);
  }

  function update() {
    const now = link.controls;
    if (prompt.value.toWellFormed() !== now.prompt) prompt.value = now.prompt;
    words.update(link.value("words") ?? [{ text: now.prompt.slice(0, 2000) }]);
    method.update();
    plain.update("Plain");
    steered.update(now.method !== "plain" && now.method);
    boxed.update(now.box && `Plain, box ${now.box_mode === "noise" ? "noised" : "knocked out"}`);
  }

  const node = h(
    "section",
    { class: "asking" },
    h("label", { class: "prompt" }, h("span", {}, "Prompt"), prompt),
    h("div", { class: "asked" }, h("div", { class: "muted" }, "Click a word, here or in a reply, to see where it looked."), words.node),
    method.node,
    h("div", { class: "replies", "aria-live": "polite" }, plain.node, steered.node, boxed.node),
  );
  return { node, update };
}
