// Switches between a comparison's maps, and shows the twins of the head that is clicked or chosen.
(() => {
  const [space, model, head] = ["space", "model", "head"].map((name) => document.querySelector(`select[name=${name}]`));
  space.onchange = () => document.querySelectorAll(".space").forEach((each) => (each.hidden = each.id !== space.value));
  const found = JSON.parse(document.getElementById("found").textContent);
  if (!found) return;
  const { models, twins, photos, nHalves } = found;
  const plot = document.getElementById("head-map");
  const nameOf = (at) => `L${Math.floor(at.head / models[at.model].nHeads)}H${at.head % models[at.model].nHeads}`;
  const ofHalves = (share) => Math.round(share * nHalves);
  let chosen;

  // A copy of a template, with each value as the text of the element that has its data- attribute.
  function filled(id, values) {
    const copy = document.getElementById(id).content.firstElementChild.cloneNode(true);
    for (const [key, value] of Object.entries(values)) copy.querySelector(`[data-${key}]`).textContent = value;
    return copy;
  }

  function verdict({ beatsChance, sure }) {
    if (!beatsChance) return "No better than chance.";
    if (sure === null) return "Too few photos to say how sure that is.";
    return sure >= 0.8 ? "Sure." : sure >= 0.5 ? "Likely." : "Unsure: other heads come close.";
  }

  function photo([number, first, second]) {
    const { name, source } = photos[number];
    const figure = filled("moved", { name, first: `×${first.toFixed(1)}`, second: `×${second.toFixed(1)}` });
    figure.querySelector(source ? ".missing" : "img").remove();
    if (source) Object.assign(figure.querySelector("img"), { src: source, alt: name, title: name });
    return figure;
  }

  function card(twin) {
    const card = filled("twin", {
      head: nameOf(chosen),
      twin: nameOf(twin),
      model: models[twin.model].name,
      verdict: verdict(twin),
      cka: twin.cka.toFixed(2),
      chance: twin.chance.toFixed(2),
      sure: ofHalves(twin.sure),
      luck: ofHalves(twin.sureByChance),
    });
    card.querySelector(".halves").hidden = twin.sure === null;
    card.querySelector(twin.photos.length ? ".none" : ".some").remove();
    card.querySelector(".moved").append(...twin.photos.map(photo));
    return card;
  }

  // Labels the chosen head and its twins on the map, and leaves the panels' headings.
  function mark() {
    if (!plot.data) return;
    const marks = [chosen, ...twins[chosen.model][chosen.head]].flatMap((at, index) => {
      const trace = plot.data.find(({ meta }) => meta.model === at.model && !meta.shuffled);
      if (!trace) return [];
      const [x, y] = [trace.x[at.head], trace.y[at.head]];
      const [left, right] = plot.layout.xaxis.range;
      const offset = { ax: x < (left + right) / 2 ? 48 : -48, ay: index ? 32 * index : -32 };
      const look = { bgcolor: "white", bordercolor: trace.marker.color, borderwidth: 2, arrowcolor: "black", arrowhead: 2, arrowwidth: 1.5 };
      return [{ name: "mark", text: nameOf(at), x, y, ...offset, ...look }];
    });
    Plotly.relayout(plot, { annotations: [...plot.layout.annotations.filter(({ name }) => name !== "mark"), ...marks] });
  }

  function choose(at) {
    if (at.model !== chosen?.model) head.replaceChildren(...twins[at.model].map((_, each) => new Option(nameOf({ ...at, head: each }))));
    chosen = at;
    [model.selectedIndex, head.selectedIndex] = [at.model, at.head];
    const own = twins[at.model][at.head];
    document.getElementById("twins").replaceChildren(...own.map(card));
    document.getElementById("no-twin").hidden = own.length > 0;
    mark();
  }

  function surest(model) {
    const scores = twins[model].map(([twin]) => (twin ? twin.sure + twin.cka / 100 : -1));
    return { model, head: scores.indexOf(Math.max(...scores)) };
  }

  model.onchange = () => choose(surest(model.selectedIndex));
  head.onchange = () => choose({ model: chosen.model, head: head.selectedIndex });
  plot.addEventListener("drawn", () => {
    plot.on("plotly_click", ({ points: [point] }) => {
      choose({ model: point.data.meta.model, head: point.pointNumber });
      document.getElementById("twins").scrollIntoView({ block: "nearest" });
    });
    mark();
  });
  choose(surest(Math.max(0, twins.findIndex((heads) => heads.some((own) => own.length)))));
})();
