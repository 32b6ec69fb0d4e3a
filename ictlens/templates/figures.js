// Draws each figure once it has a width, and again when that changes. A narrow one stacks its panels.
(() => {
  const NARROW = 620; // pixels
  const CONFIG = { showSendToCloud: false, displaylogo: false, modeBarButtonsToRemove: ["select2d", "lasso2d"] };

  // Puts the panels of a grid under each other, and returns the height that they then take.
  function stack(layout, height) {
    const GAP = 95;
    const panels = Object.keys(layout)
      .filter((key) => /^xaxis\d*$/.test(key) && layout[key].domain && layout[`y${key.slice(1)}`]?.domain)
      .sort((a, b) => a.slice(5) - b.slice(5))
      .map((key) => ({ x: layout[key], y: layout[`y${key.slice(1)}`] }));
    const near = (a, b) => Math.abs(a - b) < 1e-6;
    const headings = panels.map(({ x, y }) =>
      layout.annotations?.find((note) => near(note.x, (x.domain[0] + x.domain[1]) / 2) && near(note.y, y.domain[1])),
    );
    const heading = headings.some(Boolean) ? 26 : 0; // room under the legend
    if (!heading && new Set(panels.map(({ x }) => x.domain[0])).size < 2) return height;
    const each = Math.min(360, height * (panels[0].y.domain[1] - panels[0].y.domain[0]));
    const whole = heading + panels.length * (each + GAP) - GAP;
    const titles = { x: panels.find(({ x }) => x.title)?.x.title, y: panels[0].y.title };
    panels.forEach(({ x, y }, index) => {
      const top = 1 - (heading + index * (each + GAP)) / whole;
      Object.assign(headings[index] ?? {}, { x: 0.5, y: top, font: { size: 13 } });
      Object.assign(x, { domain: [0, 1], title: { ...(x.title ?? titles.x), standoff: 6 } });
      Object.assign(y, { domain: [Math.max(0, top - each / whole), top], title: y.title ?? titles.y });
      if (y.matches) y.showticklabels = panels[0].y.showticklabels;
    });
    return whole;
  }

  // The legend and the colour bar go above the panels, where they take none of the width.
  function narrow({ data, layout }) {
    const margin = (layout.margin = { t: 30, b: 60, ...layout.margin, r: 12 });
    const height = stack(layout, (layout.height ?? 450) - margin.t - margin.b);
    margin.l = layout.polar ? (margin.r = 70) : Math.min(margin.l ?? 55, 55);
    const top = { orientation: "h", yref: "container", y: 1, yanchor: "top", xref: "container" };
    layout.legend = { ...layout.legend, ...top, x: 0, xanchor: "left", maxheight: 400, tracegroupgap: 0 };
    const bar = layout.coloraxis?.colorbar;
    if (bar) Object.assign(bar, { orientation: "h", y: 1, yanchor: "bottom", title: { ...bar.title, side: "top" } });
    if (bar) margin.t = 75;
    const named = data.filter((trace) => trace.name && trace.showlegend !== false && layout.showlegend !== false);
    const inLine = named.some((trace) => trace.name.length > 14) ? 1 : 2;
    layout.height = height + margin.t + margin.b + 19 * Math.ceil(named.length / inLine);
    layout.font = { ...layout.font, size: 11 };
    for (const [key, axis] of Object.entries(layout)) {
      if (key.startsWith("xaxis") && axis.title?.text) axis.title.text = axis.title.text.replace(/(.{20,}?) /g, "$1<br>");
    }
    layout.dragmode = false; // a finger must scroll the page
  }

  for (const plot of document.querySelectorAll(".plot")) {
    let width = 0;
    let wasNarrow = null;
    const draw = async () => {
      if (!plot.clientWidth || plot.clientWidth === width) return;
      width = plot.clientWidth;
      const figure = JSON.parse(plot.nextElementSibling.textContent);
      const isNarrow = width < NARROW && !figure.layout.width;
      if (isNarrow === wasNarrow) return figure.layout.width || Plotly.relayout(plot, { width });
      wasNarrow = isNarrow;
      if (isNarrow) narrow(figure);
      figure.layout.width ??= width;
      await Plotly.newPlot(plot, { ...figure, config: { ...CONFIG, displayModeBar: isNarrow ? false : "hover" } });
      plot.dispatchEvent(new Event("drawn")); // each drawing drops plotly's listeners, so add them on this event
    };
    document.addEventListener("DOMContentLoaded", draw);
    addEventListener("load", () => new ResizeObserver(() => requestAnimationFrame(draw)).observe(plot));
  }
})();
