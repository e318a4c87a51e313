// Compares several runs or islands side by side.

const MOST_COMPARED = 8;

function compareView() {
  const list = pane("div"),
    charts = pane(".stack");
  const update = ({ run, with: asked }, runs) => {
    const sound = runs.filter((each) => !each.error),
      names = sound.map((each) => each.name);
    const lead = run.replace(/\/islands\/[^/]+$/, "");
    const islands = names.filter((name) => name === lead || name.startsWith(`${lead}/islands/`)).sort();
    const wanted = asked ? asked.split("\n") : islands.length > 1 ? islands : [...new Set([run, ...names])].slice(0, 4);
    const chosen = wanted.filter((name) => names.includes(name)).slice(0, MOST_COMPARED);
    list.show(sound, () => runsTable(sound, chosen), chosen.join("\n"));
    return charts.show(Promise.all(chosen.map((name) => ask("run", { run: name }))), compared);
  };
  return { node: h(".stack", list, charts), update };
}

function runsTable(runs, chosen) {
  const reach = reachOf(runs);
  const row = (run) => {
    const at = chosen.indexOf(run.name);
    const change = () => go({ with: (at < 0 ? [...chosen, run.name] : chosen.toSpliced(at, 1)).join("\n") || "\n" });
    const box = h(
      "input",
      { type: "checkbox", checked: at >= 0 && "", disabled: at < 0 && chosen.length >= MOST_COMPARED && "", change },
      { style: { "accent-color": hue(Math.max(at, 0)) } },
    );
    return [
      h("label", box, run.name),
      text(run.algorithm ?? ""),
      text(run.steps ?? ""),
      run.verdict && badge(onlyEvaluated(run) ? "evaluation_only" : run.verdict),
      fixed(run.before),
      fixed(run.after),
      signed(run.gain),
      span(run.gain_ci95),
      interval(run, reach, run.verdict),
    ];
  };
  return card(
    null,
    table(
      ["Run", "Algorithm", "Steps", "Verdict", "Before", "After", "Gain", "95% interval", ""],
      byName(runs).map(row),
    ),
  );
}

function compared(runs) {
  if (!runs.length) return note("Tick the runs to compare.");
  const lines = runs.map((run, n) => ({ name: run.name, colour: hue(n), curves: run.curves }));
  const titles = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].filter((title) =>
    worthCharting(
      title,
      runs.map((run) => run.curves[title]),
    ),
  );
  const chart = (title) =>
    lineChart(
      title,
      lines.filter((line) => line.curves[title]).map((line) => ({ ...line, points: line.curves[title][""] })),
    );
  const whole = (run) => Object.values(run.seconds.total).reduce((a, b) => a + b),
    longest = Math.max(...runs.map(whole));
  const bar = (run) =>
    build(timeBar(timeParts(run.seconds)), [], [{ style: { width: `${(100 * whole(run)) / longest}%` } }]);
  return [
    h("section", h("header", h("h2", "Curves, by step"), legend(lines)), h(".charts", titles.map(chart))),
    h(
      "section.times",
      h("header", h("h2", "Where the time goes"), legend(timeParts(runs[0].seconds))),
      card(
        null,
        table(
          [],
          runs.map((run) => [run.name, duration(whole(run)), bar(run)]),
        ),
      ),
    ),
  ];
}

const byName = (runs) => runs.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
