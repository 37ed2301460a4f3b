// What every page shares: building elements, the state that the address keeps, and the theme.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const fixed = (value, digits = 2) => value.toFixed(digits).replace("-", "−");
const signed = (value, digits = 2) => (value >= 0 ? "+" : "") + fixed(value, digits);

// Strings become text nodes, so a token is never read as markup.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  node.append(...children.flat());
  return node;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const drawing = (width, height, ...children) =>
  svg("svg", { class: "drawing", width, height, viewBox: `0 0 ${width} ${height}` }, ...children);
const row = (...cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)));

const state = { theme: preferredTheme() };
const watchers = [];
const isFramed = location.protocol === "about:";
let defaults = {};

// Calls `draw` whenever one of the named parts of the state changes.
function watch(names, draw) {
  watchers.push({ names, draw });
}

function show(changes) {
  const changed = Object.keys(changes).filter((name) => state[name] !== changes[name]);
  Object.assign(state, changes);
  document.documentElement.dataset.theme = state.theme;
  for (const control of all("[data-state]")) {
    if (control.type === "radio") control.checked = control.value === state[control.dataset.state];
    else control.value = state[control.dataset.state];
  }
  for (const { names, draw } of watchers) if (names.some((name) => changed.includes(name))) draw();
}

// A choice by the reader, which the address keeps and the Back button undoes.
function choose(changes) {
  show(changes);
  const chosen = Object.keys(defaults).filter((name) => name === "head" || state[name] !== defaults[name]);
  const address = "#" + new URLSearchParams(chosen.map((name) => [name, state[name]]));
  if (!isFramed && address !== location.hash) history.pushState(null, "", address);
}

function addressed() {
  const offers = (name, value) =>
    all(`[data-state=${name}]`).some((c) => [...(c.options ?? [c])].some((o) => o.value === value));
  const given = [...new URLSearchParams(location.hash.slice(1))];
  const known = given.filter(([name, value]) => Object.hasOwn(defaults, name) && offers(name, value));
  return { ...defaults, ...Object.fromEntries(known) };
}

function openHead(head) {
  choose({ head });
  byId("head")?.scrollIntoView();
}

const headLink = (head, onclick = () => openHead(head)) => html("button", { class: "link", onclick }, head);

function headNode(head, x, y, onclick = () => openHead(head)) {
  const width = 8 + 6 * head.length;
  const onkeydown = (event) => {
    if (!["Enter", " "].includes(event.key)) return;
    event.preventDefault();
    onclick();
  };
  const kind = head === state.head ? "node open" : "node";
  return svg(
    "g",
    { class: kind, "data-head": head, role: "button", tabindex: 0, onclick, onkeydown },
    svg("rect", { x: x - width / 2, y: y - 9, width, height: 18, rx: 9 }),
    svg("text", { x, y }, head),
  );
}

function preferredTheme() {
  const notebook = window.frameElement?.ownerDocument.body.dataset.jpThemeLight;
  const isDark = notebook ? notebook === "false" : matchMedia("(prefers-color-scheme: dark)").matches;
  return isDark ? "dark" : "light";
}

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// A file has no style sheet, so each element takes its style with it.
function standalone(original) {
  const copy = original.cloneNode(true);
  const properties = ["fill", "fill-opacity", "stroke", "stroke-width", "opacity", "font-family", "font-size",
    "font-style", "text-anchor", "text-decoration-line", "dominant-baseline"];
  const copies = [copy, ...all("*", copy)];
  [original, ...all("*", original)].forEach((node, i) => {
    const style = getComputedStyle(node);
    for (const name of properties) copies[i].style.setProperty(name, style.getPropertyValue(name));
  });
  copy.prepend(svg("rect", { width: "100%", height: "100%", fill: colour("page") }));
  return "data:image/svg+xml," + encodeURIComponent(new XMLSerializer().serializeToString(copy));
}

async function download(figure) {
  const plot = figure.querySelector(".plot");
  const href = plot ? await plotAsSvg(plot) : standalone(figure.querySelector(".drawing"));
  html("a", { href, download: `${figure.dataset.name}.svg` }).click();
}

function start(initial, heads = []) {
  defaults = initial;
  for (const picker of all("select.heads")) picker.append(...heads.map((head) => new Option(head)));
  for (const control of all("[data-state]")) {
    control.onchange = () => choose({ [control.dataset.state]: control.value });
  }
  for (const button of all(".download")) button.onclick = () => download(button.closest("figure"));
  for (const link of all(".places a")) {
    link.onclick = () => (document.querySelector(link.getAttribute("href")).scrollIntoView(), false);
  }
  if (byId("theme")) byId("theme").onclick = () => show({ theme: state.theme === "dark" ? "light" : "dark" });
  matchMedia("(prefers-color-scheme: dark)").onchange = () => show({ theme: preferredTheme() });
  addEventListener("popstate", () => show(addressed()));
  show({ ...addressed(), width: document.body.clientWidth });
  mountPlots();
  new ResizeObserver(() =>
    requestAnimationFrame(() => {
      show({ width: document.body.clientWidth });
      const height = Math.min(900, Math.ceil(document.body.getBoundingClientRect().height));
      if (window.frameElement) window.frameElement.style.height = `${height}px`;
    }),
  ).observe(document.body);
}
