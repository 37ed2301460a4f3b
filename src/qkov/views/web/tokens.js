// Tokens, with every character visible. Marks are styled apart from text that looks like them.

const MARKS = { " ": "␣", "\n": "↵", "\t": "→" };

function pieces(token) {
  return token.split(/([\p{C}\p{Z}])/u).filter(Boolean).map((piece) => {
    if (Object.hasOwn(MARKS, piece)) return { text: MARKS[piece], kind: "mark" };
    if (!/[\p{C}\p{Z}]/u.test(piece)) return { text: piece, kind: "" };
    const code = piece.codePointAt(0);
    if (code >= 0xdc80 && code <= 0xdcff) return { text: `‹${(code - 0xdc00).toString(16)}›`, kind: "byte" };
    return { text: `U+${code.toString(16).toUpperCase().padStart(4, "0")}`, kind: "mark" };
  });
}

const spelled = (token) => pieces(token).map((piece) => piece.text).join("");

function chip(token, value) {
  const parts = pieces(token).map(({ text, kind }) => html("span", { class: kind }, text));
  const aside = typeof value === "number" ? fixed(value, 1) : value;
  return html("span", { class: "token" }, parts, aside === undefined ? [] : html("small", {}, aside));
}

function tokenText(token, attributes) {
  const parts = pieces(token).map(({ text, kind }) => svg("tspan", { class: kind }, text));
  return svg("text", { class: "mono", ...attributes }, parts);
}

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = "14px monospace";
const tokenWidth = (token) => Math.ceil(ruler.measureText(spelled(token)).width);
