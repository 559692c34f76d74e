// Saves a figure as one SVG file: its title, legend, drawings and text, each where the page has it.
const SVG = "http://www.w3.org/2000/svg", MARGIN = 12;

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const placed = ({ left, top, width, height }) => ({ x: left, y: top, width, height });

// Each line keeps its place and its width, whatever font the viewer has.
function* linesOf(node) {
  const style = getComputedStyle(node.parentElement), range = document.createRange();
  const font = { fill: style.color, "font-size": style.fontSize, "font-weight": style.fontWeight };
  const lines = [];
  for (const { 0: letter, 1: space, index } of node.data.matchAll(/(\s*)\S/gu)) {
    range.setStart(node, index + space.length);
    range.setEnd(node, index + letter.length);
    const { left, right, top, height } = range.getBoundingClientRect(), y = top + 0.8 * height, last = lines.at(-1);
    if (last?.y === y) Object.assign(last, { x: Math.min(last.x, left), end: Math.max(last.end, right), text: last.text + letter.replace(/^\s+/, " ") });
    else if (height) lines.push({ x: left, end: right, y, text: letter.trim() });
  }
  for (const { x, end, y, text } of lines) yield svgElement("text", { x, y, textLength: end - x, lengthAdjust: "spacingAndGlyphs", ...font }, text);
}

async function copied(node) {
  if (node.nodeType === Node.TEXT_NODE) return [...linesOf(node)];
  if (node.nodeType !== Node.ELEMENT_NODE || node.matches("button, details") || !node.getClientRects().length) return [];
  const box = placed(node.getBoundingClientRect());
  if (node.matches(".plot")) {
    if (stale.has(node)) await draw(node);
    const url = await Plotly.toImage(node, { format: "svg", width: box.width, height: box.height, imageDataOnly: true });
    return [svgElement("svg", box, new DOMParser().parseFromString(url, "image/svg+xml").documentElement)];
  }
  if (node.matches("svg")) {
    const copy = node.cloneNode(true);
    for (const [name, value] of Object.entries(box)) copy.setAttribute(name, value);
    copy.removeAttribute("style");
    for (const link of all("a", copy)) link.replaceWith(svgElement("g", {}, ...link.childNodes));
    return [copy];
  }
  const { backgroundColor: fill, overflowY } = getComputedStyle(node);
  const grounds = fill === "rgba(0, 0, 0, 0)" ? [] : [...node.getClientRects()];
  let parts = (await Promise.all([...node.childNodes].map(copied))).flat();
  // What the page cuts off is cut off here too. Only a wide table is saved whole.
  if (overflowY !== "visible" && !node.matches(".wide")) parts = [svgElement("svg", { ...box, viewBox: Object.values(box).join(" ") }, ...parts)];
  return [...grounds.map((each) => svgElement("rect", { ...placed(each), rx: 2, fill })), ...parts];
}

async function save(figure) {
  all(".wide", figure).forEach((each) => (each.scrollLeft = 0));
  const about = figure.closest("[data-about]")?.dataset.about, heading = document.createElement("p");
  Object.assign(heading, { className: "legend", textContent: about ?? "" });
  if (about) figure.prepend(heading);
  const { left, top, width, height } = figure.getBoundingClientRect();
  const size = [Math.max(width, ...all(".wide", figure).map((each) => each.scrollWidth)), height];
  const [x, y, w, h] = [left - MARGIN, top - MARGIN, ...size.map((each) => each + 2 * MARGIN)];
  const parts = await copied(figure), pictures = new Set(all("use", figure).map((use) => use.getAttribute("href")));
  heading.remove();
  const defs = svgElement("defs", {}, ...[...pictures].map((href) => byId(href.slice(1)).cloneNode()));
  const frame = { viewBox: [x, y, w, h].join(" "), width: w, height: h, "font-family": getComputedStyle(figure).fontFamily };
  const svg = svgElement("svg", frame, defs, svgElement("rect", { x, y, width: w, height: h, fill: "white" }), ...parts);
  const text = new XMLSerializer().serializeToString(svg).replace(/[\0-\x08\x0b\x0c\x0e-\x1f]/g, "\ufffd");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
  const words = `${figure.dataset.name} ${about || figure.querySelector(".choices, #unit-title").textContent}`.match(/[\p{L}\p{N}]+/gu);
  link.download = `${words.join("-").slice(0, 120)}.svg`;
  link.click();
}

document.addEventListener("click", ({ target }) => target.matches(".save") && save(target.closest("figure")));
