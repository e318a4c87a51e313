// A run's figures and points, each with a link to exactly the episodes that it counted.

const episodesLink = (run, filters) => link({ run: run.name, tab: "episodes", ...filters });
const linked = (href, ...parts) => (href ? h("a.counted", { href }, parts) : parts);
const stepsOf = ({ first, last }) => (first === last ? `step ${last}` : `steps ${first}–${last}`);
const arrowed = (parts) => parts.filter(Boolean).flatMap((part, n) => (n ? [" → ", part] : [part]));

// `side` is "before" or "after". The report leaves out the held-out tasks that were also trained on.
function heldOutLink(run, side, filters = { unseen: "yes" }) {
  const file = run.evaluations[side];
  return file && episodesLink(run, { split: "eval", file, ...filters });
}

const heldOutFigure = (run, side, value, env) =>
  value != null && linked(heldOutLink(run, side, { unseen: "yes", env }), fixed(value));

const trainingReward = (run) =>
  arrowed(
    run.reward.map(({ episodes, first, last, value }) =>
      linked(episodesLink(run, { ...episodes, first, last }), fixed(value)),
    ),
  );

// Returns the points of one line of a chart. `env` is "" for all environments, and `xOf` places a point.
function pointsOf(run, title, env = "", xOf = (point) => point.last) {
  const { episodes, lines } = run.curves[title];
  return lines[env].map((point) => ({
    x: xOf(point),
    y: point.value,
    label: `${stepsOf(point)}, after ${duration(point.seconds)}`,
    href: episodes && episodesLink(run, { ...episodes, first: point.first, last: point.last, env }),
  }));
}

// Returns the titles of the charts that say something of at least one of these runs.
function chartTitles(runs) {
  const repeatsReward = ({ curves }, title) =>
    title === "Training success" &&
    JSON.stringify(curves[title].lines) === JSON.stringify(curves["Training reward"]?.lines);
  const titles = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))];
  return titles.filter((title) =>
    runs.some((run) => Object.hasOwn(run.curves, title) && !run.curves[title].hidden && !repeatsReward(run, title)),
  );
}
