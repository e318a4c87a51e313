// Compares several runs or islands side by side.

const MOST_COMPARED = 8;
const TIME_UNITS = [
  [3600, "hours"],
  [60, "minutes"],
  [1, "seconds"],
];

function compareView() {
  const list = pane("div"),
    charts = pane(".stack");
  const update = ({ run, with: asked, against = "steps" }, runs) => {
    const names = runs.filter((each) => !each.error).map((each) => each.name);
    const whole = runs.find(({ name, islands }) => islands?.length && (name === run || islands.includes(run)));
    const others = names.filter((name) => !isInsideARun(name));
    const wanted = asked ? asked.split("\n") : (whole?.islands ?? [...new Set([run, ...others])].slice(0, 4));
    const chosen = wanted.filter((name) => names.includes(name)).slice(0, MOST_COMPARED);
    list.show(runs, () => runsTable(runs, chosen), chosen.join("\n"));
    const request = Promise.all(chosen.map((name) => overviewOf(name, runs)));
    return charts.show(request, (answers) => compared(answers, against), against);
  };
  return { node: h(".stack", list, charts), update };
}

function runsTable(runs, chosen) {
  const reach = reachOf(runs);
  const row = (run) => {
    const at = chosen.indexOf(run.name);
    const change = () => go({ with: (at < 0 ? [...chosen, run.name] : chosen.toSpliced(at, 1)).join("\n") || "\n" });
    const disabled = Boolean(run.error) || (at < 0 && chosen.length >= MOST_COMPARED);
    const box = h(
      "input",
      { type: "checkbox", checked: at >= 0 && "", disabled: disabled && "", change },
      { style: { "accent-color": hue(Math.max(at, 0)) } },
    );
    return [
      h("label", box, run.name),
      text(run.algorithm ?? ""),
      text(run.steps ?? ""),
      statusBadges(run),
      ...["before", "after"].map((side) => heldOutFigure(run, side, run[side]) || "–"),
      signed(run.gain),
      span(run.gain_ci95),
      interval(run, reach, statusOf(run).kind),
    ];
  };
  return card(
    null,
    table(
      ["Run", "Algorithm", "Steps", "Verdict", "Held-out before", "After", "Gain", "95% interval", ""],
      byName(runs).map(row),
    ),
  );
}

function compared(runs, against) {
  if (!runs.length) return note(`Tick up to ${MOST_COMPARED} runs to compare.`);
  const lines = runs.map((run, n) => ({ name: run.name, colour: hue(n), run }));
  const longest = Math.max(...runs.map(runningTime)),
    [size, unit] = TIME_UNITS.find(([size]) => longest >= 3 * size) ?? TIME_UNITS.at(-1);
  const [xOf, xUnit] = against === "time" ? [(point) => point.seconds / size, `${unit} of running`] : [];
  const chart = (title) => {
    const having = lines.filter(({ run }) => Object.hasOwn(run.curves, title));
    const withPoints = having.map((line) => ({ ...line, points: pointsOf(line.run, title, "", xOf) }));
    return lineChart(title, having[0].run.curves[title].about, withPoints, xUnit);
  };
  const choice = (name) =>
    h("button", name, { "aria-pressed": String(name === against), click: () => go({ against: name }) });
  return [
    runs.length > 1 && differencesCard(runs),
    h(
      "section",
      h("header", h("h2.against", "Curves, against", h(".choices", ["steps", "time"].map(choice))), legend(lines)),
      h(".charts", chartTitles(runs).map(chart)),
    ),
    timesCompared("Where the time goes", runs),
  ];
}

const byName = (runs) => runs.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
const isInsideARun = (name) => /\/(islands|evals)\/[^/]+$/.test(name);
