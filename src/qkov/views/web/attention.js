// Attention on a text: point at a token to see where one head looks from there.

const ATTENTION_CAPTIONS = {
  raw: "Point at a token, or use the arrow keys: the stronger the blue, the more attention it pays there.",
  weighted: "The stronger the blue, the larger attention × value norm, which hides where a head only rests.",
  effect: "Blue tokens are those whose logit this head raised directly, and orange ones those that it lowered.",
};

function mountAttention(currentText) {
  const holder = byId("attention");
  let text, boxes, frame, query, pinned;

  function weightsFrom(head, at) {
    head.bytes ??= new DataView(Uint8Array.from(atob(head.weights), (c) => c.charCodeAt(0)).buffer);
    const first = (at * (at + 1)) / 2;
    return Array.from({ length: at + 1 }, (_, key) => head.bytes.getUint16(2 * (first + key), true) / 65535);
  }

  function layOut() {
    if (text !== currentText()) pinned = query = (text = currentText()).tokens.length - 1;
    let [x, y] = [2, 2];
    boxes = [];
    const cells = text.tokens.map((token, at) => {
      const width = tokenWidth(token) + 6;
      if (x > 2 && (x + width > holder.clientWidth - 2 || text.tokens[at - 1].endsWith("\n"))) [x, y] = [2, y + 28];
      boxes.push(svg("rect", { x, y, width, height: 24, rx: 3 }));
      const events = { onmouseenter: () => paint(at), onclick: () => paint((pinned = at)) };
      const cell = svg("g", { "data-position": at, ...events }, boxes[at], tokenText(token, { x: x + 3, y: y + 17 }));
      x += width + 2;
      return cell;
    });
    frame = svg("rect", { fill: "none", stroke: "var(--ink)", "stroke-width": 2, "pointer-events": "none" });
    holder.replaceChildren(drawing(holder.clientWidth, y + 26, cells, frame));
    paint(query);
  }

  function paint(at) {
    query = at;
    const head = text.heads[state.head];
    const weights = weightsFrom(head, at).map((w, key) => (state.mode === "weighted" ? w * head.norms[key] : w));
    const values = state.mode === "effect" ? [0, ...head.effects.slice(0, -1)] : weights;
    const least = { raw: 1, weighted: 1e-9, effect: 0.5 }[state.mode]; // so that noise stays pale
    const full = Math.max(least, ...values.map(Math.abs));
    boxes.forEach((box, key) => {
      const share = Math.sqrt(Math.abs(values[key] ?? 0) / full);
      const hue = values[key] < 0 ? "orange" : "blue";
      box.style.fill = share < 0.1 ? "var(--panel)" : `var(--${hue})`;
      box.style.fillOpacity = share < 0.1 ? 1 : 0.65 * share;
    });
    for (const name of ["x", "y", "width", "height", "rx"]) frame.setAttribute(name, boxes[at].getAttribute(name));
    describe(weights, values);
  }

  function describe(weights, values) {
    const placed = (at) => chip(text.tokens[at], `at ${at}`);
    const keys = [...weights.keys()].sort((a, b) => weights[b] - weights[a]).slice(0, 3);
    const looks = keys.flatMap((key, i) => [i ? ", " : "", placed(key), fixed(weights[key])]);
    const said = state.mode === "effect"
      ? [`${state.head} adds ${signed(values[query])} to the logit of `, placed(query)]
      : ["From ", placed(query), `${state.head} looks at `, ...looks];
    byId("attention-status").replaceChildren(...said);

    const predicted = state.mode === "effect" ? query : query + 1;
    const effect = (head) => text.heads[head].effects[predicted - 1];
    const heads = Object.keys(text.heads).sort((a, b) => Math.abs(effect(b)) - Math.abs(effect(a)));
    const listed = heads.slice(0, 4).flatMap((head, i) =>
      [i ? ", " : "", headLink(head, () => choose({ head })), ` ${signed(effect(head))}`]);
    const isPredicted = predicted > 0 && predicted < text.tokens.length;
    byId("attention-heads").replaceChildren(
      ...(isPredicted ? ["Largest effects on ", placed(predicted), ...listed] : []),
    );
    const isCut = text.tokens.length < text.length;
    const cut = isCut ? ` These are the first ${text.tokens.length} of ${text.length} tokens.` : "";
    holder.closest("figure").querySelector("figcaption span").textContent = ATTENTION_CAPTIONS[state.mode] + cut;
  }

  holder.onmouseleave = () => paint(pinned);
  holder.onkeydown = (event) => {
    const last = text.tokens.length - 1;
    const next = { ArrowLeft: query - 1, ArrowRight: query + 1, Home: 0, End: last }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    paint((pinned = Math.min(last, Math.max(0, next))));
  };
  watch(["text", "width"], layOut);
  watch(["head", "mode"], () => paint(query));
}
