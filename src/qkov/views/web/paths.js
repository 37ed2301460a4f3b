// A logit as paths: a row for each, with its heads placed by layer and a bar for its value.

function mountPaths(currentPaths) {
  const [ROW, TOP, STEP] = [26, 24, 44];
  const layerOf = (head) => Number(head.split(".")[0]);
  const shortened = (token) => ([...token].length > 16 ? [...token].slice(0, 15).join("") + "…" : token);

  function draw() {
    const { title, total, paths } = currentPaths();
    const layers = [...new Set(paths.flatMap((path) => path.heads.map(layerOf)))].sort((a, b) => a - b);
    const labelled = (path) => path.source + (path.token === null ? "" : ` at ${path.position}`);
    const tokens = paths.map((path) => (path.token === null ? 0 : tokenWidth(shortened(path.token))));
    const left = 110 + Math.max(...tokens) + 12;
    const room = byId("paths").clientWidth - left;
    const bars = Math.max(100, Math.min(260, room - STEP * layers.length));
    const step = Math.max(STEP, Math.min(90, (room - bars) / (layers.length || 1)));
    const right = left + step * (layers.length || 1);
    const [low, high] = [Math.min, Math.max].map((extreme) => extreme(0, ...paths.map((path) => path.value)));
    const along = (value) => right + 60 + ((value - low) / (high - low || 1)) * (bars - 64);
    const across = (head) => left + step * (layers.indexOf(layerOf(head)) + 0.5);

    const rows = paths.map((path, i) => {
      const [y, hue] = [TOP + ROW * (i + 0.5), `var(--${path.value < 0 ? "orange" : "blue"})`];
      const [from, to] = [Math.min(0, path.value), Math.max(0, path.value)].map(along);
      const line = { x1: 116 + tokens[i], x2: right, y1: y, y2: y, stroke: hue, opacity: 0.6 };
      return svg(
        "g",
        { class: "path" },
        svg("text", { x: 0, y: y + 4 }, labelled(path)),
        path.token === null ? [] : tokenText(shortened(path.token), { x: 110, y: y + 4 }),
        i === paths.length - 1 ? [] : svg("line", { ...line, "stroke-width": 1 + (4 * Math.abs(path.value)) / (Math.max(high, -low) || 1) }),
        path.heads.map((head) => headNode(head, across(head), y)),
        svg("text", { x: right + 52, y: y + 4, "text-anchor": "end" }, signed(path.value)),
        svg("rect", { x: from, y: y - 7, width: to - from, height: 14, fill: hue }),
      );
    });
    const height = TOP + ROW * paths.length;
    const headings = [["source", 0], [layers.length > 1 ? "heads, by layer" : "", left], [`total ${signed(total)}`, right + 12]];
    const labels = headings.map(([text, x]) => svg("text", { class: "faint", x, y: 14 }, text));
    const axis = svg("line", { x1: along(0), x2: along(0), y1: TOP, y2: height, stroke: "var(--faint)" });
    byId("paths").replaceChildren(drawing(Math.floor(right + bars), height, labels, rows, axis));
    byId("paths-title").replaceChildren(...title.map((part, i) => (i % 2 ? chip(part) : part)));
  }

  watch(["text", "width", "head"], draw);
}
