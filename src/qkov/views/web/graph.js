// Composition: heads on a grid of layers, joined where the score passes a threshold.

function mountGraph({ layers, heads, baseline, edges, complete, own }) {
  const [LEFT, TOP, ROW, FIRST_SHOWN] = [44, 24, heads > 20 ? 22 : 38, 40];
  const [holder, slider, onlyOpen] = ["graph", "threshold", "only-open"].map(byId);
  const nameOf = (node) => `${Math.floor(node / heads)}.${node % heads}`;
  const touches = (edge, head) => nameOf(edge[0]) === head || nameOf(edge[1]) === head;
  const floor = (score) => Math.floor(1000 * score) / 1000;

  function setRange() {
    const scores = edges[state.kind].map((edge) => edge[2]);
    const least = Math.max(baseline, scores[complete - 1] ?? 0); // the page lacks some weaker ones
    slider.max = floor(scores[0] ?? 0);
    slider.min = Math.min(slider.max, floor(least) + 0.001).toFixed(3);
    slider.value = floor(scores[FIRST_SHOWN - 1] ?? 0);
  }

  function draw() {
    const step = Math.max(layers > 10 ? 36 : 60, (holder.clientWidth - LEFT) / layers);
    const place = (node) => [LEFT + step * (Math.floor(node / heads) + 0.5), TOP + ROW * ((node % heads) + 0.7)];
    const passes = (edge) => edge[2] >= slider.value;
    const ofOpen = edges[state.kind].filter((edge) => touches(edge, state.head));
    const passing = (onlyOpen.checked ? ofOpen : edges[state.kind]).filter(passes);
    const shown = [...passing, ...ofOpen.slice(0, own).filter((edge) => !passes(edge) && edge[2] > baseline)];
    const strongest = edges[state.kind][0]?.[2];
    const curves = shown.map((edge) => {
      const [[x1, y1], [x2, y2]] = edge.slice(0, 2).map(place);
      const share = Math.max(0, (edge[2] - baseline) / (strongest - baseline) || 0);
      const [isOpen, middle] = [touches(edge, state.head), (x1 + x2) / 2];
      const bow = y1 === y2 && x2 - x1 > 1.5 * step ? 0.8 * ROW : 0; // to clear the heads between
      return svg("path", {
        class: "edge",
        d: `M${x1},${y1}C${middle},${y1 - bow} ${middle},${y2 - bow} ${x2},${y2}`,
        stroke: `var(--${isOpen ? "orange" : "blue"})`,
        "stroke-width": 0.6 + 3 * share ** (isOpen ? 1 : 2),
        "stroke-dasharray": passes(edge) ? "none" : "5 4",
        "stroke-opacity": isOpen ? 0.9 : 0.25 + 0.4 * share,
      });
    });

    function highlight(head) {
      const its = shown.filter((edge) => touches(edge, head));
      curves.forEach((curve, i) => curve.classList.toggle("dimmed", Boolean(head) && !its.includes(shown[i])));
      const listed = its.slice(0, 6).map(([w, r, score]) => `${nameOf(w)} → ${nameOf(r)}: ${fixed(score, 3)}`);
      byId("graph-status").textContent = its.length
        ? listed.join(" · ") + (its.length > 6 ? ` · ${its.length - 6} more` : "")
        : `Edges of ${fixed(Number(slider.value), 3)} or more: ${passing.length}. Random matrices give ${fixed(baseline, 3)}.`;
    }

    const joined = new Set(shown.flatMap((edge) => edge.slice(0, 2)));
    const nodes = Array.from({ length: layers * heads }, (_, node) => {
      const [[x, y], head] = [place(node), nameOf(node)];
      if (!joined.has(node) && head !== state.head) return svg("circle", { cx: x, cy: y, r: 2, fill: "var(--line)" });
      const pill = headNode(head, x, y, () => {
        choose({ head });
        holder.querySelector(".open").focus({ preventScroll: true });
      });
      for (const event of ["mouseenter", "focus"]) pill.addEventListener(event, () => highlight(head));
      for (const event of ["mouseleave", "blur"]) pill.addEventListener(event, () => highlight(null));
      return pill;
    });
    const label = (text, x, anchor) => svg("text", { class: "faint", x, y: 14, "text-anchor": anchor }, text);
    const labels = Array.from({ length: layers }, (_, layer) => label(layer, place(layer * heads)[0], "middle"));
    const size = [Math.floor(LEFT + step * layers), TOP + ROW * (heads + 0.3)];
    holder.replaceChildren(drawing(...size, label("layer", 0, "start"), labels, curves, nodes));
    highlight(null);
  }

  slider.oninput = onlyOpen.onchange = draw;
  watch(["kind"], setRange);
  watch(["kind", "head", "width"], draw);
}
