// The unit browser, drawn from what unit_browser.py gathered.
const browser = JSON.parse(byId("unit-data").textContent), TILES = 48, CONTEXT = 15;
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const signed = (value) => `${value < 0 ? "−" : "+"}${Math.abs(value).toPrecision(2)}`;

function element(tag, attributes, ...children) {
  const made = Object.assign(document.createElement(tag), attributes);
  made.append(...children);
  return made;
}

function unitName(number) {
  const step = browser.heads.indexOf(byId("unit-layer").value);
  return step < 0 ? `${browser.neurons.includes(byId("unit-layer").value) ? "neuron" : "channel"} ${number}` : `head ${step}.${number}`;
}

// The twin of the macro "crop" in drawings.html.
function cropped([id, width, small], [left, top, side], whole = small) {
  const box = { x: (left * width) / 100, y: top, width: (side * width) / 100, height: side };
  const viewBox = whole ? `0 0 ${width} 100` : Object.values(box).join(" ");
  const outline = svgElement("rect", { ...box, fill: "none", stroke: "#ffb300", "stroke-width": 2, "vector-effect": "non-scaling-stroke" });
  const fit = { class: "picture", viewBox, preserveAspectRatio: `xMidYMid ${whole ? "meet" : "slice"}` };
  return svgElement("svg", fit, svgElement("use", { href: `#${id}` }), whole && side < 80 ? outline : "");
}

function phrase(words, place) {
  const part = (from, to) => words.slice(Math.max(from, 0), to).join("");
  if (place < 0) return element("p", {}, part(0, 2 * CONTEXT));
  const [, space, word] = words[place].match(/^(\s*)(.*)$/s);
  return element("p", {}, part(place - CONTEXT, place), space, element("mark", {}, word), part(place + 1, place + 1 + CONTEXT));
}

function example([source, strength, place, ...box]) {
  const { id, label, picture, words } = browser.sources[source];
  const views = words ? [phrase(words, place)] : picture ? [cropped(picture, box)] : [];
  if (picture && !picture[2] && box[2] < 80) views.push(element("span", { className: "inset" }, cropped(picture, box, true)));
  const caption = [label, strength, !views.length && id].filter((each) => each || each === 0).join(" · ");
  return element("div", { className: words ? "text" : "", title: id ?? "" }, ...views, element("span", { className: "line muted" }, caption));
}

function tile({ number, examples }) {
  const [source, , place, ...box] = examples.find(([each]) => browser.sources[each].picture) ?? examples[0] ?? [];
  const { picture, words } = browser.sources[source] ?? {};
  const face = picture ? cropped(picture, box) : element("span", { className: "line face" }, words?.[place] ?? "");
  const link = element("a", { href: `#units?${new URLSearchParams({ "unit-layer": byId("unit-layer").value, unit: number })}` }, face, String(number));
  link.dataset.unit = number;
  link.setAttribute("aria-label", unitName(number));
  return link;
}

function listUnits() {
  const wanted = byId("unit-class").value, units = [...browser.layers[byId("unit-layer").value]];
  const valueFor = (pairs) => pairs.find(([row]) => String(row) === wanted)?.[1] ?? 0;
  const mean = (pairs) => pairs.reduce((sum, [, value]) => sum + value, 0) / browser.classes.length;
  const byEffect = units.some((unit) => valueFor(unit.effects));
  const interest = ({ use, effects, decides }) =>
    !wanted ? decides.length : byEffect ? valueFor(effects) : valueFor(use) - mean(use);
  units.sort((a, b) => interest(b) - interest(a));
  byId("unit").replaceChildren(...units.map(({ number }) => new Option(unitName(number), number)));
  setValue(byId("unit"), shown.get("unit"));
  byId("unit-list").replaceChildren(...units.slice(0, TILES).map(tile));
}

function bars(rows, largest, format) {
  return rows.flatMap(([name, value]) => {
    const fill = element("i", { className: value < 0 ? "against" : "for" });
    fill.style.width = `${(100 * Math.abs(value)) / largest}%`;
    return [element("span", { className: "line" }, name), element("span", { className: "bar" }, fill), element("span", {}, format(value))];
  });
}

function showUnit() {
  const layer = byId("unit-layer").value, number = byId("unit").value;
  const { examples, use, users, effects, decides } = browser.layers[layer].find((unit) => String(unit.number) === number);
  const named = (pairs) => pairs.map(([row, value]) => [browser.classes[row], value]);
  const told = decides.map(([key, value, isEffect]) => {
    const name = all("option", byId("sample")).find((option) => option.value === key).text;
    const icon = all("#strip a").find((link) => link.dataset.sample === key)?.firstChild.cloneNode(true);
    return [element("a", { href: `#story?sample=${key}&neuron=`, title: name }, icon ?? "", icon ? name.replace(/: .*\//, ": ") : name), value, isEffect];
  }).sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));
  const measured = [...named(effects), ...told.filter((row) => row[2]).slice(0, 6)];
  const rows = measured.length ? measured : told.slice(0, 8);
  const visible = examples.filter(([source]) => browser.sources[source].picture || browser.sources[source].words);
  byId("unit-title").textContent = `${unitName(number)} of ${layer}`;
  byId("unit-examples").replaceChildren(...(examples.length ? (visible.length ? visible : examples).map(example) : ["No path passed through this unit, so it has no examples."]));
  byId("unit-users").textContent = users > use.length ? `${users} of the ${browser.classes.length} classes do; these are the first.` : "";
  byId("unit-use").replaceChildren(...(use.length ? bars(named(use), 1, percent) : ["None."]));
  byId("unit-effects").replaceChildren(...bars(rows, Math.max(...rows.map((row) => Math.abs(row[1]))), measured.length ? signed : percent));
  byId("unit-effect-note").textContent = measured.length
    ? "What the score would lose without it, as a first-order estimate: for a class on average, and for the samples that it decides."
    : `No circuit in this report gives its effect.${rows.length ? " It carries these shares of single samples' paths." : ""}`;
  markCurrent(byId("unit-list"), (link) => link.dataset.unit === number);
}

watch(["unit-layer", "unit-class"], listUnits);
watch(["unit-layer", "unit-class", "unit"], showUnit);
