// Charts, as SVG. A line is {name, colour, points: [[x, y], …]}.

const W = 380,
  H = 190,
  LEFT = 46,
  RIGHT = 10,
  TOP = 8,
  BOTTOM = 24;

function ticks(low, high, whole) {
  const rough = (high - low) / 4,
    power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(whole ? 1 : 0, power * [1, 2, 5, 10].find((times) => times * power >= rough * 0.999));
  const first = Math.floor(low / step + 1e-9),
    last = Math.ceil(high / step - 1e-9);
  return Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step);
}

function axes(xs, ys) {
  const range = (values) => [Math.min(...values), Math.max(...values)];
  let [x0, x1] = range(xs),
    [low, high] = range(ys);
  if (x0 === x1) [x0, x1] = [Math.max(0, x0 - 1), x1 + 1];
  if (high - low <= 1e-6 * Math.abs(high)) [low, high] = [Math.min(0, low), Math.max(0, high) || +!low];
  const marks = ticks(low, high),
    [y0, y1] = [marks[0], marks.at(-1)];
  const x = (value) => LEFT + ((value - x0) / (x1 - x0)) * (W - LEFT - RIGHT);
  const y = (value) => H - BOTTOM - ((value - y0) / (y1 - y0)) * (H - TOP - BOTTOM);
  const grid = [
    marks.map((at) => [
      svg("line.grid", { x1: LEFT, x2: W - RIGHT, y1: y(at), y2: y(at) }),
      svg("text", { x: LEFT - 6, y: y(at) + 3.5, "text-anchor": "end" }, short(at)),
    ]),
    ticks(x0, x1, true)
      .filter((at) => at >= x0 && at <= x1)
      .map((at) => svg("text", { x: x(at), y: H - 7, "text-anchor": "middle" }, String(at))),
  ];
  return { x, y, grid };
}

const swatch = (colour) => h("i.swatch", { style: { background: colour } });
const legend = (lines) =>
  h(
    ".legend",
    lines.map((line) => h("span", swatch(line.colour), line.name)),
  );

// The caption gives the last values, or those under the pointer. `pick` is called with a step that is clicked.
function lineChart(title, lines, { unit = "step", pick } = {}) {
  const all = lines.flatMap((line) => line.points),
    xs = [...new Set(all.map(([at]) => at))];
  const { x, y, grid } = axes(
    xs,
    all.map(([, value]) => value),
  );
  const readout = h("span.readout"),
    rule = svg("line.rule", { y1: TOP, y2: H - BOTTOM });
  const read = (at) => {
    const values = lines.map((line) => [
      line,
      at == null ? line.points.at(-1) : line.points.find(([step]) => step === at),
    ]);
    fill(
      readout,
      at != null && `${unit} ${at}`,
      values.map(
        ([line, point]) => point && h("b", { title: line.name, style: { color: line.colour } }, short(point[1])),
      ),
    );
    if (at != null) build(rule, [], [{ x1: x(at), x2: x(at) }]);
  };
  const nearest = (event) => {
    const box = plot.getBoundingClientRect(),
      place = ((event.clientX - box.left) / box.width) * W;
    return xs.reduce((best, at) => (Math.abs(x(at) - place) < Math.abs(x(best) - place) ? at : best));
  };
  const plot = svg(
    pick ? "svg.pickable" : "svg",
    { viewBox: `0 0 ${W} ${H}`, role: "img", "aria-label": title },
    {
      pointermove: (event) => read(nearest(event)),
      pointerleave: () => read(),
      click: (event) => pick?.(nearest(event)),
    },
    grid,
    rule,
    lines.map(({ colour, points }) =>
      svg(
        "g",
        { style: { color: colour } },
        svg("polyline", { points: points.map(([at, value]) => `${x(at)},${y(value)}`).join(" ") }),
        points.length < 13 && points.map(([at, value]) => svg("circle", { cx: x(at), cy: y(value), r: 3 })),
      ),
    ),
  );
  read();
  return h("figure.card", h("figcaption", h("h3", title), readout), plot);
}

// Rows are [step, seconds of each part…].
function stackedChart(title, rows, parts) {
  const steps = rows.map(([step]) => step),
    totals = rows.map(([, ...values]) => values.reduce((a, b) => a + b));
  const gap = (steps.at(-1) - steps[0]) / (rows.length - 1) || 1;
  const { x, y, grid } = axes([steps[0] - gap / 2, steps.at(-1) + gap / 2], [0, ...totals]);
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
    svg("svg", { viewBox: `0 0 ${W} ${H}`, role: "img", "aria-label": title }, grid, bars),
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
