// Each plot shows the figure that its controls choose. Names enter the page through textContent only.
"use strict";
const { figures, cells } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const controlsOf = (plot) => plot.dataset.by.split(" ").filter(Boolean);
const PAIRS_LISTED = 7;

// The inverse of packed() in matrices.py. Also gives the pairs of highest and lowest value.
function unpack({ low, high, bytes, steps }, size) {
  const text = atob(steps), blank = 256 ** bytes - 1;
  const rows = Array.from({ length: size }, () => new Array(size).fill(null));
  const most = [], least = [];
  let at = 0;
  for (let i = 0; i < size; i++) {
    for (let j = i + 1; j < size; j++, at += bytes) {
      const step = text.charCodeAt(at) + (bytes === 2 ? 256 * text.charCodeAt(at + 1) : 0);
      if (step === blank) continue;
      const value = (rows[i][j] = rows[j][i] = low + ((high - low) * step) / (blank - 1));
      keepHighest(most, value, i, j);
      keepHighest(least, -value, i, j);
    }
  }
  return { rows, most, least };
}

function keepHighest(best, value, i, j) {
  if (best.length === PAIRS_LISTED && value <= best.at(-1)[0]) return;
  best.push([value, i, j]);
  best.sort((a, b) => b[0] - a[0]).splice(PAIRS_LISTED);
}

function listPairs(table, pairs, names) {
  table.replaceChildren();
  for (const [value, i, j] of pairs) {
    const row = table.insertRow(), pair = row.insertCell();
    pair.textContent = pair.title = `${names[i]} and ${names[j]}`;
    row.insertCell().textContent = Math.abs(value).toFixed(3);
  }
  if (!pairs.length) table.insertRow().insertCell().textContent = "No class path enters this layer.";
}

function matrixFigure(key) {
  const packed = cells[key], figure = structuredClone(figures.matrix[packed.figure]), heatmap = figure.data[0];
  const { rows, most, least } = unpack(packed, heatmap.x.length);
  listPairs(byId("most-alike"), most, heatmap.meta);
  listPairs(byId("least-alike"), least, heatmap.meta);
  Object.assign(heatmap, { z: rows, zmin: packed.colours[0], zmax: packed.colours[1] });
  return figure;
}

async function draw(plot) {
  const name = plot.dataset.plot, key = controlsOf(plot).map((id) => byId(id).value).join("|");
  const figure = name === "matrix" ? matrixFigure(key) : structuredClone(figures[name]?.[key]);
  plot.hidden = !figure;
  if (figure) {
    plot.style.height = `${figure.layout.height}px`;
    await Plotly.newPlot(plot, figure.data, figure.layout, {
      responsive: true,
      displaylogo: false,
      modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
      toImageButtonOptions: { format: "svg", filename: name },
    });
  }
  if (name === "overview") plot.on("plotly_click", ({ points }) => chooseMatrix(...points[0].pointIndex));
  plot.dataset.drawn = key;
}

function chooseMatrix(unit, layer) {
  byId("matrix-unit").selectedIndex = unit;
  byId("matrix-layer").value = layer;
  update(byId("matrix-layer"));
}

function update(control) {
  for (const block of all(`[data-when="${control.id}"]`)) block.hidden = block.dataset.value !== control.value;
  all(".plot").filter((plot) => controlsOf(plot).includes(control.id)).forEach(draw);
}

for (const control of all("select")) control.addEventListener("change", () => update(control));
for (const card of all("[data-explore]")) {
  card.addEventListener("click", () => {
    byId("sample").value = card.dataset.explore;
    update(byId("sample"));
    byId("explorer").scrollIntoView();
  });
}
for (const button of all("[data-step]")) {
  button.addEventListener("click", () => {
    const list = byId("sample");
    list.selectedIndex = (list.selectedIndex + Number(button.dataset.step) + list.length) % list.length;
    update(list);
  });
}

(async () => {
  for (const plot of all(".plot")) {
    await draw(plot);
    await new Promise((resolve) => setTimeout(resolve)); // the page answers between plots
  }
  document.body.dataset.ready = "";
})();
