// Filters the cards of each list of disagreements, shows a few at a time, and fills in the photos of those shown.
(() => {
  const FIRST = 4;
  const MORE = 24;
  const photos = JSON.parse(document.getElementById("photos").textContent);
  for (const list of document.querySelectorAll(".differing")) {
    const [method, change, more, all] = ["method", "change", "more", "all"].map((name) => list.querySelector(`[name=${name}]`));
    const cards = [...list.querySelectorAll(".card")].map((card) => [card, Object.entries(JSON.parse(card.dataset.changes))]);
    const wanted = ([name, kind]) => [name, ""].includes(method.value) && [kind, ""].includes(change.value);
    let most = FIRST;
    const show = (count) => {
      most = count;
      let found = 0;
      for (const [card, changes] of cards) {
        card.hidden = !changes.some(wanted) || ++found > most;
        const image = card.hidden ? null : card.querySelector("img:not([src])");
        if (image) image.src = photos[image.dataset.photo];
      }
      list.querySelector("[role=status]").textContent = `${Math.min(found, most)} of ${found} shown`;
      more.hidden = all.hidden = found <= most;
    };
    method.onchange = change.onchange = () => show(most);
    more.onclick = () => show(most + MORE);
    all.onclick = () => show(Infinity);
    show(FIRST);
  }
})();
