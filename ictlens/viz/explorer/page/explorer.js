// The whole explorer: its header, its state, and the cards inside it.

import { button, fill, h, onChange, say } from "./dom.js";
import { Link } from "./link.js";
import { photoCard } from "./photo.js";
import { askingCard } from "./asking.js";
import { headsCard } from "./heads.js";
import { panelCard } from "./panel.js";

const DOING = {
  picture: "opening the photo",
  plain: "plain reply",
  steered: "the method's reply",
  boxed: "reply without the box",
  attention: "attention",
  map: "heatmap",
};

async function copy(block) {
  getSelection().selectAllChildren(block);
  try {
    await navigator.clipboard.writeText(block.textContent);
  } catch {
    if (!document.execCommand("copy")) return false; // a page that is not on https has no `clipboard`
  }
  getSelection().removeAllRanges();
  return true;
}

/** The code of the view. Asked for while the model works, it is copied as soon as it is complete. */
function codeCard(link) {
  const [block, note] = [h("pre", { tabindex: 0 }), h("span", { class: "muted" })];
  const close = button("close", "Close", () => (node.hidden = true));
  const heading = h("div", { class: "heading" }, h("h3", {}, "This view as code"), note, close);
  const node = h("section", { class: "code", hidden: "" }, heading, block);
  let [wanted, copied] = [false, null];

  function update() {
    const code = link.value("code");
    say(block, code ?? "");
    if (wanted && code && !node.hidden) {
      wanted = false;
      copy(block).then((done) => ((copied = { code, done }), update()));
    }
    const outcome = copied?.done ? "Copied." : "The browser would not copy it; press Ctrl-C.";
    const state = link.stateOf("code") === "failed" ? "There is no code." : "It comes once the view is complete.";
    say(note, code ? (copied?.code === code ? outcome : "") : state);
  }

  function request() {
    [wanted, node.hidden] = [true, false];
    update();
  }
  return { node, update, request };
}

/** Draw an explorer in `element`. `send` takes its messages, and `gone` says what to do if they get no answer. */
export function mount(element, send, gone) {
  const link = new Link(send, update);
  const [name, status] = [h("span", { class: "model" }), h("span", { class: "status", role: "status" })];
  const [trouble, main, code] = [h("div", { class: "trouble", role: "alert" }), h("div", { class: "main" }), codeCard(link)];
  const header = h("header", {}, h("h2", {}, "ictlens"), name, status, button("copy", "Copy as code", code.request));
  const root = h("div", { class: "ictlens-explorer", tabindex: -1, "data-lm-suppress-shortcuts": true });
  // A notebook would take these for its own shortcuts, and a shift-click for a selection of cells.
  for (const kind of ["keydown", "keypress", "keyup", "mousedown"])
    root.addEventListener(kind, (event) => event.stopPropagation());
  let cards = null;

  const showTrouble = onChange((messages, retry) => {
    trouble.hidden = !messages.length;
    fill(trouble, h("div", {}, messages.map((each) => h("p", {}, each))), retry && button("retry", "Try again", () => link.set({})));
  });

  function update() {
    const failed = (link.about?.parts ?? []).filter((each) => link.part(each)?.error);
    const errors = failed.filter((each) => each !== "map").map((each) => link.part(each).error); // a heatmap shows its own
    const state = link.lost ? "failed" : link.waiting ? "working" : failed.length || link.refused ? "failed" : "done";
    const doing = link.uploading ? "uploading" : link.about ? DOING[link.awaited] : "connecting";
    const done = link.seconds === null ? "Done" : `Done in ${link.seconds.toFixed(2)} s`;
    root.dataset.state = state;
    say(status, { working: doing ? `Working: ${doing}` : "Working", done, failed: link.lost ? "No connection" : "Failed" }[state]);
    showTrouble([...new Set([link.lost && gone, link.refused, ...errors].filter(Boolean))], errors.length > 0 && !link.lost);
    if (!link.about) return;
    if (!cards) {
      const { live, fitted, model } = link.about;
      cards = [live && photoCard, askingCard, headsCard, fitted && panelCard].filter(Boolean).map((card) => card(link));
      fill(main, cards.map(({ node }) => node));
      main.classList.toggle("no-model", !live);
      say(name, model);
    }
    for (const card of [...cards, code]) card.update();
  }

  element.append(fill(root, header, trouble, code.node, main));
  update();
  return link;
}

function render({ model, el }) {
  const gone =
    "Python does not answer. The kernel may be busy with a cell, and then this will catch up. " +
    "If it was stopped or restarted, run the explorer's cell again.";
  const link = mount(el, (message) => model.send(message), gone);
  const receive = (message) => link.receive(message);
  model.on("msg:custom", receive);
  link.open();
  return () => {
    model.off("msg:custom", receive);
    link.close();
  };
}

export default { render };
