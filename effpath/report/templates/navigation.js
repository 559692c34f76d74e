// Every choice lives in the address, as #section?control=value&..., so reload, Back and a shared link work.
// A control is a <select> or <details> with an id. Names enter the page through textContent only.
const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const controls = all("select[id], details[id]");
const valueOf = (control) => (control.tagName === "SELECT" ? control.value : control.open ? "open" : "");
const watchers = [];
let shown = new URLSearchParams();

// Calls `update` at the start, and whenever one of the controls changes. It may fill the controls after them.
function watch(ids, update) {
  watchers.push({ ids, update });
}

function setValue(control, value) {
  if (control.tagName === "DETAILS") return void (control.open = value === "open");
  const options = [...control.options];
  const chosen = options.find((option) => option.value === value) ?? options.find((option) => option.defaultSelected);
  control.selectedIndex = chosen?.index ?? 0;
}

function apply(choices) {
  shown = choices;
  for (const control of controls) setValue(control, choices.get(control.id));
  for (const watcher of watchers) {
    const state = () => watcher.ids.map((id) => valueOf(byId(id))).join("|");
    if (state() !== watcher.state) watcher.update((watcher.state = state()));
  }
  const missing = [...choices].filter(([id, value]) => controls.includes(byId(id)) && valueOf(byId(id)) !== value);
  for (const [id] of missing) shown.delete(id);
  const named = missing.map(([id, value]) => `${id} ${value}`).join(", ");
  byId("missing").textContent = named && `The address asks for ${named}, which this report does not have.`;
}

function parsed(hash) {
  const [section, query] = hash.slice(1).split("?");
  return { section: byId(section)?.closest("section"), choices: new URLSearchParams(query) };
}

function address(section, changes) {
  const choices = new URLSearchParams(shown);
  for (const [id, value] of changes) value ? choices.set(id, value) : choices.delete(id);
  return `#${section.id}${choices.size ? "?" : ""}${choices}`;
}

// Shows what an address asks for. If that removes the element in focus, its section's heading takes the focus.
function follow(hash, { scroll }) {
  const { section, choices } = parsed(hash), focused = document.activeElement;
  apply(choices);
  if (scroll) section?.scrollIntoView();
  if (scroll || !focused.isConnected || focused.closest("[hidden]")) section?.querySelector("h1, h2").focus({ preventScroll: true });
}

function go(section, changes, options) {
  const hash = address(section, changes);
  notePosition();
  if (hash !== location.hash && window === top) history.pushState(null, "", hash); // a notebook's history is not ours
  follow(hash, options);
  notePosition();
}

function choose(control, changes = {}) {
  const cleared = control.dataset.clears ? { [control.dataset.clears]: "" } : {};
  const entries = Object.entries({ [control.id]: valueOf(control), ...cleared, ...changes });
  go(control.closest("section"), entries, { scroll: false });
}

for (const control of controls) {
  control.addEventListener("change", () => choose(control));
  control.addEventListener("toggle", () => valueOf(control) !== (shown.get(control.id) ?? "") && choose(control));
}

// A link names only what it changes. Just before it is used or copied, it takes on the other choices too.
// A finding's link resets those of its section, so that the view is the one that it speaks of.
function completed(event) {
  const link = event.target.closest?.('a[href^="#"]');
  if (!link) return null;
  const { section, choices } = parsed((link.dataset.to ??= link.getAttribute("href")));
  if (!section) return void event.preventDefault(); // a unit, in a page with no unit browser
  for (const { id } of link.closest("#findings") ? all("select[id]", section) : []) if (!choices.has(id)) choices.set(id, "");
  link.setAttribute("href", address(section, choices));
  return { link, section, choices };
}
for (const type of ["contextmenu", "auxclick"]) document.addEventListener(type, completed);

document.addEventListener("click", (event) => {
  const step = event.target.closest("[data-step]"), found = completed(event);
  if (step) {
    const list = byId(step.dataset.of);
    list.selectedIndex = (list.selectedIndex + Number(step.dataset.step) + list.length) % list.length;
    choose(list);
  }
  if (!found || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(found.section, found.choices, { scroll: !found.section.contains(found.link) });
});

// Back, Forward and reload return to where the reader was. An address that is new lands on its section.
function arrive() {
  const { scrolled, focus } = history.state ?? {};
  follow(location.hash, { scroll: scrolled === undefined });
  if (scrolled === undefined) return;
  const left = focus && focusable(byId(focus[0]))[focus[1]];
  const target = left ?? parsed(location.hash).section?.querySelector("h1, h2") ?? document.querySelector("h1");
  if (target.closest("[data-roving]")) rove(target.closest("[data-roving]"), target);
  target.focus({ preventScroll: true });
  scrollTo(0, scrolled);
}
const focusable = (section) => all("h1, h2, a, select, button, summary", section);
function notePosition() {
  const section = document.activeElement.closest("section");
  const focus = section && [section.id, focusable(section).indexOf(document.activeElement)];
  if (window === top) history.replaceState({ scrolled: scrollY, focus }, "");
}
history.scrollRestoration = "manual";
addEventListener("popstate", arrive);
addEventListener("scrollend", notePosition);

// A group of many links is one stop for the Tab key, and the arrow keys move within it.
function rove(group, current = group.querySelector("[aria-current]") ?? group.querySelector("a[href]")) {
  for (const link of all("a", group)) link.setAttribute("tabindex", link === current ? 0 : -1);
}
function nearest(from, links, key, step) {
  const centre = (link) => {
    const { left, top, width, height } = link.getBoundingClientRect();
    return /Up|Down/.test(key) ? [top + height / 2, left + width / 2, height] : [left + width / 2, top + height / 2, width];
  };
  const [along, across, size] = centre(from);
  const ahead = links.map((link) => [link, step * (centre(link)[0] - along), Math.abs(centre(link)[1] - across)]).filter(([, gap]) => gap > size / 2);
  return ahead.sort(([, a, b], [, c, d]) => a + b - c - d)[0]?.[0];
}
document.addEventListener("keydown", (event) => {
  const group = event.target.closest("[data-roving]");
  const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
  if (!group || !step || event.altKey) return;
  const links = all("a[href]", group), bySight = /Up|Down/.test(event.key) || group.dataset.roving === "plane";
  const next = bySight ? nearest(event.target, links, event.key, step) : links[links.indexOf(event.target) + step];
  event.preventDefault();
  if (next) rove(group, next), next.focus();
});

function markCurrent(group, isCurrent) {
  for (const link of all("a", group)) {
    if (!isCurrent(link)) link.removeAttribute("aria-current");
    else {
      link.setAttribute("aria-current", "true");
      group.scrollLeft += link.getBoundingClientRect().left - group.getBoundingClientRect().left - group.clientWidth / 2;
    }
  }
  rove(group);
}

// A slot shows the <template> that its controls choose, or else the last that fits the first control.
function fill(slot, key) {
  const templates = all(`template[data-for="${slot.dataset.slot}"]`), first = (text) => text.split("|")[0];
  const template = templates.find((each) => each.dataset.key === key) ?? templates.findLast((each) => first(each.dataset.key) === first(key));
  slot.replaceChildren(template?.content.cloneNode(true) ?? "");
  for (const graph of all(".attribution", slot)) {
    const frame = graph.parentElement; // on a narrow screen, start where the score is
    frame.scrollLeft = graph.querySelector(".score").getBoundingClientRect().right - frame.getBoundingClientRect().right;
  }
  slot.dataset.about = template?.dataset.about ?? "";
  all("[data-roving]", slot).forEach((group) => rove(group));
}
for (const slot of all("[data-slot]")) watch(slot.dataset.by.split(" "), (key) => fill(slot, key));

if (byId("neuron")) {
  watch(["sample", "neuron"], () => {
    const story = byId("story"), number = byId("neuron").value;
    for (const panel of all("[data-panel]", story)) panel.hidden = panel.dataset.panel !== number;
    for (const link of all("[data-neuron]", story)) link.classList.toggle("chosen", link.dataset.neuron === number);
    for (const line of all("[data-ends]", story)) line.classList.toggle("chosen", line.dataset.ends.split(" ").includes(number));
  });
  byId("story").addEventListener("click", ({ target }) => {
    if (target.closest('.neurons a, [data-neuron]')) setTimeout(() => byId("story").querySelector("[data-panel]:not([hidden]) h3").scrollIntoView({ block: "nearest" }));
  });
}
if (byId("sample")) watch(["sample"], (key) => markCurrent(byId("strip"), (link) => link.dataset.sample === key));
all("[data-roving]").forEach((group) => rove(group));
