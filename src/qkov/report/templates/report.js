"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const picker = document.getElementById("head-picker");
const options = { responsive: true, displayModeBar: false };

// Strings become text nodes, so a token is never read as markup.
function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function row(...cells) {
  return element("tr", ...cells.map((children) => element("td", ...children)));
}

function chip([token, value]) {
  const node = element("span", token, element("small", value.toFixed(1)));
  node.className = "token";
  return node;
}

function showHead(name) {
  const head = report.heads[name];
  picker.value = name;
  document.getElementById("head-scores").replaceChildren(
    ...head.scores.map(([title, value]) => row([title], [value.toFixed(3)])),
  );
  document.getElementById("head-trigrams").replaceChildren(
    ...head.sources.map((source, i) =>
      row([chip(source)], head.destinations[i].map(chip), head.outs[i].map(chip)),
    ),
  );
  const { data, layout } = structuredClone(report.figures.spectrum);
  Object.assign(data[0], head.spectrum);
  layout.title.text = `OV spectrum of ${name}`;
  Plotly.react(document.querySelector("[data-figure=spectrum]"), data, layout, options);
}

function openClickedHead({ points: [point] }) {
  const name = point.data.type === "heatmap" ? `${point.y}.${point.x}` : point.customdata;
  if (name in report.heads) {
    showHead(name);
    document.getElementById("head").scrollIntoView();
  }
}

for (const plot of document.querySelectorAll(".plot:not([data-figure=spectrum])")) {
  const { data, layout } = report.figures[plot.dataset.figure];
  Plotly.newPlot(plot, data, layout, options).then(() => plot.on("plotly_click", openClickedHead));
}

if (picker) {
  picker.addEventListener("change", () => showHead(picker.value));
  showHead(report.first);
}
