// The report's own parts: the findings, the map and scatter of all heads, and the direct path.

const headNames = Object.keys(data.heads);
const placeOf = (head) => head.split(".").map(Number);
const scoreOf = (name, head) => data.scores[name].values[placeOf(head)[0]][placeOf(head)[1]];
const tokenAt = (index) => data.tokens[index];
const chips = (indices, values = []) => indices.map((index, i) => chip(tokenAt(index), values[i]));

// A sentence comes split, with a head's name as every second part.
const linked = (parts) => parts.map((part, i) => (i % 2 ? headLink(part) : part));

function mountFindings() {
  for (const list of all("#findings ul")) {
    list.append(...data.findings[list.dataset.topic].map((parts) => html("li", {}, linked(parts))));
  }
}

function mountOverview() {
  const isInside = (head) => Object.hasOwn(data.heads, head);
  adjustPlot("map", ["map", "head"], ({ data: [trace], layout }) => {
    const { title, values, limits } = data.scores[state.map];
    const [layer, index] = placeOf(state.head);
    Object.assign(trace, { z: values, zmin: limits[0], zmax: limits[1] });
    layout.title.text = title;
    const box = { x0: index - 0.5, x1: index + 0.5, y0: layer - 0.5, y1: layer + 0.5 };
    layout.shapes = [{ type: "rect", ...box, line: { color: colour("ink"), width: 2 } }];
  });
  watch(["map"], () => {
    document.querySelector("[data-name=map] figcaption span").textContent = data.scores[state.map].caption;
  });
  byId("map").onkeydown = (event) => {
    const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (event.key === "Enter") openHead(state.head);
    if (!move) return;
    event.preventDefault();
    const head = placeOf(state.head).map((at, axis) => at + move[axis]).join(".");
    if (isInside(head)) choose({ head });
  };
  mountScatter("scatter", ["x", "y"], () => [state.x, state.y]);
}

function mountScatter(name, names, axes) {
  adjustPlot(name, [...names, "head"], ({ data: [trace, open], layout }) => {
    axes().forEach((score, i) => {
      const axis = "xy"[i];
      trace[axis] = headNames.map((head) => scoreOf(score, head));
      open[axis] = [scoreOf(score, state.head)];
      layout[`${axis}axis`].title = { text: data.scores[score].title };
    });
    open.customdata = [state.head];
    const label = { text: state.head, showarrow: false, yshift: 17, bgcolor: colour("page") };
    layout.annotations = [{ x: open.x[0], y: open.y[0], ...label }];
  });
}

function mountDirectPath() {
  const rows = data.direct.map(([token, next, logits]) => row(chips([token]), chips(next, logits)));
  byId("direct-rows").append(...rows);
}

function mountTexts() {
  const text = () => data.texts[state.text];
  all("[data-state=text] option").forEach((option, i) => (option.text = spelled(data.texts[i].name).replaceAll("␣", " ")));
  if (byId("attention")) mountAttention(() => text().attention);
  mountPaths(() => text().paths);
}

const mounts = {
  findings: mountFindings,
  heads: mountOverview,
  head: mountHead,
  composition: () => mountGraph(data.graph),
  texts: mountTexts,
  induction() {
    mountScatter("predicted-induction", [], () => ["predicted_induction", "prefix_matching"]);
    mountScatter("predicted-previous", [], () => ["predicted_previous", "previous_token"]);
  },
  direct: mountDirectPath,
};
for (const [section, mount] of Object.entries(mounts)) if (byId(section)) mount();
start(data.initial, headNames);
if (state.head !== data.initial.head) byId("head")?.scrollIntoView();
