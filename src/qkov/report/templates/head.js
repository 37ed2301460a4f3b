// One head's page.

function mountHead() {
  const search = byId("head-search");
  const page = () => data.heads[state.head];

  function showScores() {
    const roles = page().roles.map(([role, evidence]) =>
      html("li", {}, html("span", { class: "role" }, role), linked(evidence)));
    byId("head-title").textContent = `Head ${state.head}`;
    byId("head-roles").replaceChildren(...roles);
    const rows = Object.entries(data.scores).map(([name, { title, values }]) => {
      const score = scoreOf(name, state.head);
      return row(title, fixed(score, 3), String(1 + values.flat().filter((other) => other > score).length));
    });
    byId("head-scores").replaceChildren(...rows);
  }

  function showNeighbours(id, edges, nobody) {
    const rows = edges.map(([head, kind, score]) => {
      const role = html("span", { class: "note" }, data.heads[head].roles[0][0].replace("No named role", ""));
      return row([headLink(head), " ", role], kind, fixed(score, 3));
    });
    byId(id).replaceChildren(...(rows.length ? rows : [row(nobody, "", "")]));
  }

  function showTrigrams() {
    const wanted = search.value.toLowerCase();
    const matches = (index) => [tokenAt(index), spelled(tokenAt(index))].some((t) => t.toLowerCase().includes(wanted));
    const marked = (indices, values) =>
      chips(indices, values).map((node, i) => (node.classList.toggle("match", wanted !== "" && matches(indices[i])), node));
    const found = page().trigrams.filter(([source, , destinations, , outs]) => [source, ...destinations, ...outs].some(matches));
    const rows = found.map(([source, score, destinations, qk, outs, ov]) =>
      row(marked([source], [score]), marked(destinations, qk), marked(outs, ov)));
    byId("head-trigrams").replaceChildren(...rows);
    const among = `the ${page().trigrams.length} strongest sources`;
    byId("head-count").textContent = wanted ? `Found in ${found.length} of ${among}` : `Rows: ${among}`;
  }

  function showDirections() {
    const rows = page().directions.map(([name, size, reads, writes]) => row(name, fixed(size), chips(reads), chips(writes)));
    byId("head-directions").replaceChildren(...rows);
  }

  adjustPlot("spectrum", ["head"], ({ data: [trace], layout }) => {
    Object.assign(trace, page().spectrum);
    layout.title.text = `OV spectrum of ${state.head}`;
  });
  adjustPlot("offsets", ["head"], ({ data: [trace, start], layout }) => {
    trace.y = page().offsets;
    start.y = [scoreOf("predicted_start", state.head)];
    layout.yaxis.range = [0, 1.05 * Math.max(0.1, ...trace.y, ...start.y)];
    layout.title.text = `Offset preference of ${state.head}`;
  });
  search.oninput = showTrigrams;
  watch(["head"], () => {
    showScores();
    showNeighbours("head-writers", page().writers, "No earlier head, above chance");
    showNeighbours("head-readers", page().readers, "No later head, above chance");
    showTrigrams();
    showDirections();
    for (const note of all("[data-notes]")) note.textContent = page().notes[note.dataset.notes];
  });
}
