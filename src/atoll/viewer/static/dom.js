// Helpers that build elements and format numbers. Text enters the page only as text nodes: nothing here parses HTML.

function build(node, classes, parts) {
  if (classes.length) node.setAttribute("class", classes.join(" "));
  for (const part of parts.flat(Infinity)) {
    if (part == null || part === false) continue;
    if (part instanceof Node || typeof part !== "object") node.append(part);
    else
      for (const [key, value] of Object.entries(part)) {
        if (key === "style") for (const [name, each] of Object.entries(value)) node.style.setProperty(name, each);
        else if (typeof value === "function") node.addEventListener(key, value);
        else if (value != null && value !== false) node.setAttribute(key, value);
      }
  }
  return node;
}

// h("p.note", {title: "an attribute", click: listener}, "text", child). Pass a run's values through `text` first.
function h(spec, ...parts) {
  const [tag, ...classes] = spec.split(".");
  return build(document.createElement(tag || "div"), classes, parts);
}

function svg(spec, ...parts) {
  const [tag, ...classes] = spec.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, parts);
}

function fill(node, ...parts) {
  node.replaceChildren();
  return build(node, [], parts);
}

const text = (value) => (typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? ""));
const words = (name) => text(name).replaceAll("_", " ");
const fixed = (value, digits = 3) => (typeof value === "number" ? value.toFixed(digits) : "–");
const signed = (value, digits = 3) => (value > 0 ? "+" : "") + fixed(value, digits).replace("-", "−");
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const badge = (kind, label = words(kind)) => h("span.badge", { "data-kind": kind }, label);
const note = (...parts) => h("p.note", parts);
const problem = (message) => h("p.problem", { role: "alert" }, text(message));
const card = (title, ...parts) => h("section.card", title && h("h2", title), parts);
const hue = (index) => `var(--c${index % 8})`;

function short(value) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) return value.toExponential(1);
  return String(size >= 100 ? Math.round(value) : +value.toPrecision(3));
}

function duration(seconds) {
  const [size, unit] =
    seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : seconds < 172800 ? [3600, "h"] : [86400, "days"];
  return `${+(seconds / size).toPrecision(3)} ${unit}`;
}

function table(heads, rows) {
  const line = (tag, cells) =>
    h(
      "tr",
      cells.map((cell) => h(tag, cell)),
    );
  return h(
    ".scroll",
    h(
      "table",
      h("thead", line("th", heads)),
      h(
        "tbody",
        rows.map((row) => line("td", row)),
      ),
    ),
  );
}

// A collapsed section, whose content is built when it is first opened.
function folded(label, make, open = false) {
  const body = h("div", open && make());
  return h(
    "details",
    { open: open && "", toggle: () => body.firstChild || fill(body, make()) },
    h("summary", label),
    body,
  );
}

// What is shown is kept in the address, so that it can be linked to and Back works.
const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const params = (values) =>
  new URLSearchParams(Object.entries(values).filter(([, value]) => value != null && value !== ""));
const link = (values) => `#${params(values)}`;
const go = (changes) => (location.hash = link({ ...state(), ...changes }));
