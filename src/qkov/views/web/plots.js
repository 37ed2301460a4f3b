// Plotly figures, in the page's theme. Each is drawn when it first comes near the window.

const PLOT_OPTIONS = { responsive: true, displayModeBar: false };
const THEMED = { "#0072b2": "blue", "#d55e00": "orange", "#1d2330": "ink" };
const adjusters = {};
const seen = new Set();

// `adjust` changes a copy of the named figure to suit the state.
function adjustPlot(name, names, adjust) {
  adjusters[name] = adjust;
  watch(names, () => [...seen].filter((plot) => plot.dataset.figure === name).forEach(drawPlot));
}

function colourScale(isSigned) {
  const [low, zero, high] = ["orange", "panel", "blue"].map(colour);
  return isSigned ? [[0, low], [0.5, zero], [1, high]] : [[0, zero], [1, high]];
}

function themed(name) {
  const recoloured = (key, value) =>
    key.endsWith("color") && typeof value === "string" && value in THEMED ? colour(THEMED[value]) : value;
  const figure = JSON.parse(JSON.stringify(data.figures[name]), recoloured);
  adjusters[name]?.(figure);
  for (const trace of figure.data) {
    if (trace.colorscale) trace.colorscale = colourScale(trace.zmin === -trace.zmax);
    if (trace.marker?.colorscale) trace.marker.colorscale = colourScale(false);
  }
  const lines = { gridcolor: colour("line"), linecolor: colour("line") };
  const axis = { ...lines, zerolinecolor: colour("faint"), automargin: true, fixedrange: true };
  const layout = {
    font: { color: colour("ink"), family: "system-ui, sans-serif" },
    paper_bgcolor: colour("page"),
    plot_bgcolor: colour("page"),
    hovermode: "closest",
    dragmode: false,
    title: { x: 0, xref: "container", pad: { l: 4 } },
    xaxis: axis,
    yaxis: axis,
    polar: { bgcolor: colour("panel"), angularaxis: lines, radialaxis: lines },
  };
  return { ...figure, layout: { ...figure.layout, template: { layout } } };
}

function drawPlot(plot) {
  const isNew = !seen.has(plot);
  seen.add(plot);
  Plotly.react(plot, { ...themed(plot.dataset.figure), config: PLOT_OPTIONS });
  if (!isNew || !byId("head-picker")) return;
  plot.on("plotly_click", ({ points: [point] }) => {
    const head = point.data.type === "heatmap" ? `${point.y}.${point.x}` : point.customdata;
    if (head) openHead(head);
  });
}

function plotAsSvg(plot) {
  const size = { width: plot.clientWidth, height: plot.clientHeight };
  return Plotly.toImage(themed(plot.dataset.figure), { format: "svg", ...size });
}

function mountPlots() {
  const observer = new IntersectionObserver(
    (entries) => entries.filter((e) => e.isIntersecting && !seen.has(e.target)).forEach((e) => drawPlot(e.target)),
    { rootMargin: "300px" },
  );
  all(".plot").forEach((plot) => observer.observe(plot));
  watch(["theme"], () => seen.forEach(drawPlot));
  addEventListener("beforeprint", () => all(".plot").forEach(drawPlot));
}
