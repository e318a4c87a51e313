// Where a run's time went.

const timeParts = ({ total }) =>
  Object.entries(total).map(([name, seconds], n, all) => ({
    name,
    seconds,
    colour: n < all.length - 1 ? hue(n) : "var(--faint)",
  }));
const runningTime = (run) => Object.values(run.seconds.total).reduce((a, b) => a + b);
const timeBar = (run, width = 1) =>
  h(
    ".bar",
    { style: { width: `${100 * width}%` } },
    timeParts(run.seconds).map(({ name, seconds, colour }) =>
      h("i", { title: `${name}: ${duration(seconds)}`, style: { flex: `${seconds * 1000} 0 0`, background: colour } }),
    ),
  );

function timeSection(run) {
  const parts = timeParts(run.seconds),
    whole = runningTime(run),
    whose = run.islands.length ? ", on island 0" : "";
  if (!whole) return null;
  const row = ({ name, seconds, colour }) => [
    [swatch(colour), name],
    duration(seconds),
    `${Math.round((100 * seconds) / whole)}%`,
  ];
  const total = h(
    "figure.card.time",
    h("figcaption", h("h3", `The whole run${whose}`), h("span.readout", h("b", duration(whole)))),
    note("From when the model had loaded, and without the time for which the run was stopped."),
    timeBar(run),
    table([], parts.filter((part) => part.seconds).map(row)),
  );
  const { steps } = run.seconds,
    about = run.islands.length || run.island ? "The last step includes the islands' final sync." : "Each step waits for its rollouts, and then learns from them.";
  return h(
    "section",
    h("header", h("h2", "Where the time goes")),
    h(".charts.pair", total, steps.length > 0 && stackedChart(`Seconds of each step${whose}`, about, steps, parts)),
  );
}

// Shows a bar for each of several runs, on one scale.
function timesCompared(title, runs, nameOf = (run) => run.name) {
  const longest = Math.max(...runs.map(runningTime));
  const parts = timeParts(runs[0].seconds).filter(({ name }) => runs.some((run) => run.seconds.total[name]));
  return h(
    "section.times",
    h("header", h("h2", title), legend(parts)),
    card(
      null,
      table(
        [],
        runs.map((run) => [nameOf(run), duration(runningTime(run)), timeBar(run, runningTime(run) / longest)]),
      ),
    ),
  );
}
