// Each plot shows the figure that its controls choose, and offers its values as a table.
const data = JSON.parse(byId("plots").textContent), MOST_CELLS = 4000;
const plots = all(".plot"), stale = new Set();
const keyOf = (plot) => plot.dataset.by.split(" ").filter(Boolean).map((id) => byId(id).value).join("|");
const ENTITIES = { "&lt;": "<", "&gt;": ">", "&amp;": "&", "&#36;": "$" };
const unescaped = (label) => label.replace(/&(lt|gt|amp|#36);/g, (entity) => ENTITIES[entity]);
const written = (value) =>
  typeof value === "string" ? unescaped(value) : value == null ? "–" : String(Number(value.toPrecision(4)));

// The inverse of packed() in matrices.py.
function unpack({ low, high, bytes, steps }, size) {
  const text = atob(steps), blank = 256 ** bytes - 1;
  const rows = Array.from({ length: size }, () => new Array(size).fill(null));
  let at = 0;
  for (let i = 0; i < size; i++) {
    for (let j = i + 1; j < size; j++, at += bytes) {
      const step = text.charCodeAt(at) + (bytes === 2 ? 256 * text.charCodeAt(at + 1) : 0);
      if (step !== blank) rows[i][j] = rows[j][i] = low + ((high - low) * step) / (blank - 1);
    }
  }
  return rows;
}

const matrixCells = () => data.cells[`${byId("matrix-unit").value}|${byId("matrix-layer").value}`];
const matrixColours = () => (byId("matrix-colours").value === "fixed" ? [0, 1] : matrixCells().colours);

function figureOf(plot) {
  const name = plot.dataset.plot, cells = name === "matrix" && matrixCells();
  const figure = structuredClone(data.figures[name][cells ? cells.figure : keyOf(plot)]);
  if (cells) {
    const [zmin, zmax] = matrixColours();
    Object.assign(figure.data[0], { z: unpack(cells, figure.data[0].x.length), zmin, zmax });
  }
  return figure;
}

function describeMatrix() {
  const [most, least] = matrixCells().pairs, [low, high] = matrixColours().map((each) => each.toFixed(2));
  for (const [table, pairs] of [[byId("most-alike"), most], [byId("least-alike"), least]]) {
    table.replaceChildren();
    table.parentElement.hidden = !least.length;
    for (const [text, value] of pairs) {
      const row = table.insertRow(), pair = row.insertCell();
      pair.textContent = pair.title = text;
      row.insertCell().textContent = value.toFixed(3);
    }
  }
  byId("plot-matrix").closest("figure").hidden = !most.length;
  byId("matrix-range").textContent = `Colours run from ${low} to ${high}.`;
  byId("matrix-note").textContent = !most.length
    ? "No class path enters this layer, so there is nothing to compare. A path never enters attention's queries " +
      "and keys, and it skips a branch whose terms are too small to be chosen."
    : least.length ? "" : `No pair is more alike than another: the index is ${most[0][1].toFixed(3)} throughout.`;
}

function valuesOf({ data: traces, layout }) {
  const [first] = traces, title = (axis) => layout[axis].title?.text ?? "";
  if (first.type === "heatmap") return [["", ...first.x], ...first.z.map((row, i) => [first.y[i], ...row])];
  const [kept, columns, names] = first.type === "box"
    ? [(trace) => trace.type === "box", ["lowerfence", "q1", "median", "q3", "upperfence"],
      ["5th percentile", "25th", "median", "75th", "95th"]]
    : [(trace) => trace.hoverinfo !== "skip", ["y"], [title("yaxis")]];
  const rows = (trace) => trace.x.map((x, i) => [trace.name, x, ...columns.map((column) => trace[column][i])]);
  return [["", title("xaxis"), ...names], ...traces.filter(kept).flatMap(rows)];
}

function tabulate(plot, details) {
  const table = details.querySelector("table"), [head, ...rows] = valuesOf(figureOf(plot));
  const width = Math.min(head.length, 64), height = Math.floor(MOST_CELLS / width);
  table.replaceChildren();
  if (width < head.length || height < rows.length) {
    table.createCaption().textContent = "The first of the values. The report's CSV files have all.";
  }
  for (const values of [head, ...rows.slice(0, height)]) {
    table.insertRow().append(...values.slice(0, width).map((value, column) => {
      const cell = document.createElement(values === head || !column ? "th" : "td");
      cell.textContent = written(value);
      return cell;
    }));
  }
}

async function draw(plot) {
  stale.delete(plot);
  const key = keyOf(plot), { data: traces, layout } = figureOf(plot);
  // On a touch screen a drag must scroll the page.
  const dragmode = matchMedia("(any-pointer: coarse)").matches ? false : "zoom";
  await Plotly.newPlot(plot, traces, { ...layout, template: data.template, dragmode }, { responsive: true, displayModeBar: false });
  if (plot.dataset.plot === "overview" && byId("matrix-unit")) {
    plot.on("plotly_click", ({ points: [{ pointIndex: [unit, layer] }] }) => {
      byId("matrix-unit").selectedIndex = unit;
      choose(byId("matrix-unit"), { "matrix-layer": String(layer) });
    });
  }
  plot.dataset.drawn = key;
}

// One plot at a time, the nearest to the screen first, so that the page answers in between.
let drawing = false;
async function drawStale() {
  if (drawing || (plots.length && !window.Plotly)) return;
  drawing = true;
  const distance = (plot) => Math.abs(plot.getBoundingClientRect().top - innerHeight / 4);
  while (stale.size) {
    await draw([...stale].sort((a, b) => distance(a) - distance(b))[0]);
    await new Promise((resolve) => setTimeout(resolve, 20));
  }
  drawing = false;
  document.body.dataset.ready = "";
}

for (const plot of plots) {
  const ids = plot.dataset.by.split(" ").filter(Boolean), figure = plot.closest("figure");
  const details = figure.querySelector("details");
  watch(ids, () => {
    const name = plot.dataset.plot;
    if (name === "matrix") describeMatrix();
    plot.style.height = `${data.figures[name][name === "matrix" ? matrixCells().figure : keyOf(plot)].layout.height}px`;
    const choices = ids.filter((id) => id !== "matrix-colours").map((id) => byId(id).selectedOptions[0].text);
    figure.querySelector(".choices").textContent = choices.join(", ");
    stale.add(plot);
    drawStale();
  });
  watch([details.id, ...ids], () => details.open && tabulate(plot, details));
}
