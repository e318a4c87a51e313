// Charts, as SVG. A line is {name, colour, points}, and a point is {x, y, label, href}. Only some have an `href`.

const W = 380,
  H = 200,
  LEFT = 52,
  RIGHT = 12,
  TOP = 8,
  BOTTOM = 34;
const MOST_DOTS = 12; // a line with more points than this has no dots

function ticks(low, high, whole) {
  const rough = (high - low) / 4,
    power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(whole ? 1 : 0, power * [1, 2, 5, 10].find((times) => times * power >= rough * 0.999));
  const first = Math.floor(low / step + 1e-9),
    last = Math.ceil(high / step - 1e-9);
  return Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step);
}

// Ticks that are close together need more digits than other numbers do.
function tickLabels(marks) {
  const labels = marks.map(short);
  if (new Set(labels).size === marks.length) return labels;
  return marks.map((at) => (Math.abs(at) < 1e-3 ? (+at.toPrecision(5)).toExponential() : String(+at.toPrecision(7))));
}

function axes(xs, ys, unit) {
  const range = (values) => [Math.min(...values), Math.max(...values)];
  let [x0, x1] = range(xs),
    [low, high] = range(ys);
  if (x0 === x1) [x0, x1] = [Math.max(0, x0 - 1), x1 + 1];
  if (high - low <= 1e-6 * Math.abs(high)) [low, high] = [Math.min(0, low), Math.max(0, high) || +!low];
  const marks = ticks(low, high),
    [y0, y1] = [marks[0], marks.at(-1)];
  const x = (value) => LEFT + ((value - x0) / (x1 - x0)) * (W - LEFT - RIGHT);
  const y = (value) => H - BOTTOM - ((value - y0) / (y1 - y0)) * (H - TOP - BOTTOM);
  const labels = tickLabels(marks);
  const grid = [
    marks.map((at, n) => [
      svg("line.grid", { x1: LEFT, x2: W - RIGHT, y1: y(at), y2: y(at) }),
      svg("text", { x: LEFT - 6, y: y(at) + 3.5, "text-anchor": "end" }, labels[n]),
    ]),
    ticks(x0, x1, x1 - x0 >= 1)
      .filter((at) => at >= x0 && at <= x1)
      .map((at) => svg("text", { x: x(at), y: H - BOTTOM + 16, "text-anchor": "middle" }, String(+at.toPrecision(7)))),
    svg("text", { x: (LEFT + W - RIGHT) / 2, y: H - 3, "text-anchor": "middle" }, unit),
  ];
  return { x, y, grid };
}

const swatch = (colour) => h("i.swatch", { style: { background: colour } });
const legend = (lines) =>
  h(
    ".legend",
    lines.map((line) => h("span", swatch(line.colour), line.name)),
  );
const least = (items, cost) => items.reduce((best, item) => (cost(item) < cost(best) ? item : best));

// The pointer or the arrow keys choose a point, and a click or Enter opens it. Its values are shown over the plot,
// where they take no room, so that nothing moves.
function lineChart(title, about, lines, unit = "step") {
  const all = lines.flatMap((line) => line.points.map((point) => ({ ...point, line })));
  const { x, y, grid } = axes(
    all.map((point) => point.x),
    all.map((point) => point.y),
    unit,
  );
  const tip = h(".tip", { role: "status" }),
    ring = svg("circle.ring", { r: 5.5 });
  let chosen = null;

  function choose(point) {
    chosen = point;
    figure.classList.toggle("pointed", Boolean(point));
    if (!point) return fill(tip);
    build(ring, [], [{ cx: x(point.x), cy: y(point.y) }]);
    tip.classList.toggle("left", x(point.x) > W / 2);
    const row = (each) =>
      h(
        each === point ? "b" : "span",
        swatch(each.line.colour),
        lines.length > 1 && `${each.line.name}: `,
        short(each.y),
      );
    fill(
      tip,
      h("small", point.label),
      all.filter((each) => each.x === point.x).map(row),
      point.href && h("small", "Click for its episodes"),
    );
  }
  // The nearest step comes first, so that a steep line is as easy to follow as a flat one.
  function nearest({ clientX, clientY }) {
    const place = new DOMPoint(clientX, clientY).matrixTransform(plot.getScreenCTM().inverse());
    const ofEachLine = lines.map((line) =>
      least(
        all.filter((point) => point.line === line),
        (point) => Math.abs(x(point.x) - place.x),
      ),
    );
    return least(ofEachLine, (point) => Math.hypot(x(point.x) - place.x, y(point.y) - place.y));
  }
  const open = (point) => point?.href && (location.hash = point.href);
  function keydown(event) {
    if (event.key === "Enter") return open(chosen);
    const move = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!move || !chosen || event.altKey || event.metaKey) return;
    event.preventDefault();
    const isSideways = ["ArrowLeft", "ArrowRight"].includes(event.key);
    const among = all.filter((point) => (isSideways ? point.line === chosen.line : point.x === chosen.x));
    choose(among[among.indexOf(chosen) + move] ?? chosen);
  }
  const plot = svg(
    all[0].href ? "svg.pickable" : "svg",
    { viewBox: `0 0 ${W} ${H}`, role: "img", "aria-label": title, tabindex: 0 },
    {
      pointermove: (event) => choose(nearest(event)),
      pointerleave: () => choose(null),
      click: (event) => open(nearest(event)),
      focus: () => choose(chosen ?? all[lines[0].points.length - 1]),
      blur: () => choose(null),
      keydown,
    },
    grid,
    lines.map(({ name, colour, points }) =>
      svg(
        "g",
        { "data-line": name, style: { color: colour } },
        svg("polyline", { points: points.map((point) => `${x(point.x)},${y(point.y)}`).join(" ") }),
        points.length <= MOST_DOTS && points.map((point) => svg("circle", { cx: x(point.x), cy: y(point.y), r: 3 })),
      ),
    ),
    ring,
  );
  const latest = lines.length === 1 && h("span.readout", "last ", h("b", short(lines[0].points.at(-1).y)));
  const figure = h("figure.card", h("figcaption", h("h3", title), latest), note(about), h(".plot", plot, tip));
  return figure;
}

// Rows are [step, seconds of each part…].
function stackedChart(title, about, rows, parts) {
  const steps = rows.map(([step]) => step),
    totals = rows.map(([, ...values]) => values.reduce((a, b) => a + b));
  const gap = (steps.at(-1) - steps[0]) / (rows.length - 1) || 1;
  const { x, y, grid } = axes([steps[0] - gap / 2, steps.at(-1) + gap / 2], [0, ...totals], "step");
  const width = Math.min(28, (x(gap) - x(0)) * 0.8);
  const bars = rows.map(([step, ...values]) => {
    let top = 0;
    return values.map((value, n) =>
      svg(
        "rect",
        {
          x: x(step) - width / 2,
          y: y((top += value)),
          width,
          height: y(0) - y(value),
          style: { fill: parts[n].colour },
        },
        svg("title", `step ${step}: ${parts[n].name}, ${duration(value)}`),
      ),
    );
  });
  return h(
    "figure.card",
    h("figcaption", h("h3", title)),
    note(about),
    h(".plot", svg("svg", { viewBox: `0 0 ${W} ${H}`, role: "img", "aria-label": title }, grid, bars)),
  );
}

// Draws a gain and its 95% interval beside zero, on a scale of ±`reach`.
function interval({ gain, gain_ci95: range }, reach, kind) {
  if (!range) return null;
  const x = (value) => 100 + (value / reach) * 94;
  return svg(
    "svg.interval",
    { viewBox: "0 0 200 24", "data-kind": kind, role: "img", "aria-label": span(range) },
    svg("line.grid", { x1: 0, x2: 200, y1: 12, y2: 12 }),
    svg("line.zero", { x1: 100, x2: 100, y1: 1, y2: 23 }),
    svg("line.range", { x1: x(range[0]), x2: x(range[1]), y1: 12, y2: 12 }),
    svg("circle", { cx: x(gain), cy: 12, r: 4 }),
  );
}

const span = (range) => (range ? `${signed(range[0])} to ${signed(range[1])}` : "–");
const reachOf = (results) => Math.max(0.1, ...results.flatMap((each) => each.gain_ci95 ?? []).map(Math.abs));
