// The overview of one run: the verdict, the findings, the curves, where the time went, and the recipe.

function overviewView() {
  const node = pane(".stack");
  const draw = (run) => [
    verdictCard(run),
    withEpisodeFindings(run, findingsCard),
    islandsCard(run),
    environmentsCard(run),
    curvesSection(run),
    timeSection(run),
    run.by_island.length > 0 && timesCompared("The time of each island", run.by_island, islandName),
    recipeCard(run),
  ];
  return { node, update: ({ run }, runs) => node.show(overviewOf(run, runs), draw) };
}

function verdictCard(run) {
  const { name, report } = run,
    { title, meaning, kind } = statusOf(run);
  const figure = (label, value, ...more) => h(".figure", h("span", label), h("strong", value), h("small", more));
  const moved = (show) => [", ", linked(link({ run: name, tab: "tasks", show }), `${report[show].length} ${show}`)];
  return h(
    "section.card.verdict",
    { "data-kind": kind },
    h(
      "div",
      h("span.label", run.state === "finished" ? "Verdict" : "No verdict yet"),
      h("h2", title),
      h("p", meaning),
      run.check && h("p.checked", checkBadge(run), " ", CHECKS[run.check][1]),
    ),
    (report.before ?? report.after) != null &&
      figure(
        report.after == null && !onlyEvaluated(run) ? "Held-out success before training" : "Held-out success (pass@1)",
        arrowed(["before", "after"].map((side) => heldOutFigure(run, side, report[side]))),
        count(report.tasks, "task"),
        report.gain != null && Object.keys(report.envs).length > 0 && ["gained", "lost"].map(moved),
      ),
    report.gain != null &&
      figure(
        "Gain",
        signed(report.gain),
        `95% interval: ${span(report.gain_ci95)}`,
        interval(report, reachOf([report]), report.reward_gain == null ? kind : "inconclusive"),
      ),
    report.reward_gain != null &&
      figure(
        "Gain in reward, which decides the verdict",
        signed(report.reward_gain),
        `95% interval: ${span(report.reward_gain_ci95)}`,
      ),
    run.reward.length > 0 &&
      figure(
        run.islands.length ? "Training reward, all islands" : "Training reward",
        trainingReward(run),
        arrowed(run.reward.map(stepsOf)),
      ),
  );
}

function findingsCard({ name, report, state, before_failure: last }) {
  // The verdict's card already says that the run has not finished. Only a failure's finding adds its cause.
  const findings = report.findings.filter(({ code }) => code !== "unfinished" || state === "failed");
  return (
    findings.length > 0 &&
    card(
      "Findings",
      h(
        "ul.findings",
        findings.map((finding) => findingItem(name, finding)),
      ),
      last && note(linked(link({ run: name, tab: "episodes", file: last.file }), `Read the ${count(last.count, "episode")} before the failure`)),
    )
  );
}

const islandName = ({ name }) => `Island ${name.split("/").at(-1)}`;

function islandsCard(run) {
  const row = (island) => [
    linked(link({ run: island.name }), islandName(island)),
    statusBadges(island),
    text(island.steps),
    trainingReward(island),
    duration(island.seconds.total["Waiting for other islands"]),
  ];
  return (
    run.by_island.length > 0 &&
    h(
      "section.card.islands",
      h("h2", "Islands"),
      note(
        "Each island trains its own copy of the model, and they merge their weights. ",
        "The curves and episodes here are those of all islands. The verdict and findings are from island 0, which evaluates. ",
        linked(link({ run: run.name, tab: "compare" }), "Compare the islands"),
      ),
      table(["Island", "State", "Steps", "Training reward", "Waited for others"], run.by_island.map(row)),
    )
  );
}

function environmentsCard(run) {
  const envs = Object.entries(run.report.envs),
    reach = reachOf(envs.map(([, env]) => env)),
    sides = Object.keys(run.evaluations);
  if (envs.length < 2) return null;
  const samples = envs[0][1].pass_at_k[sides[0]].length;
  const failures = (name, env) =>
    Object.entries(env.failed).flatMap(([side, kinds]) =>
      Object.entries(kinds).map(([outcome, n]) =>
        h("div", linked(heldOutLink(run, side, { env: name, outcome }), `${n} ${side} (${outcome})`)),
      ),
    );
  const moved = (name, env, show) => linked(link({ run: run.name, tab: "tasks", show, in: name }), env[show].length);
  const row = ([name, env]) => [
    linked(heldOutLink(run, sides.at(-1), { unseen: "yes", env: name }), name),
    text(env.tasks),
    heldOutFigure(run, "before", env.before, name) || "–",
    heldOutFigure(run, "after", env.after, name) || "–",
    signed(env.gain),
    span(env.gain_ci95),
    interval(env, reach),
    arrowed(sides.map((side) => heldOutFigure(run, side, env.pass_at_k[side].at(-1), name))),
    env.gain == null ? "–" : moved(name, env, "gained"),
    env.gain == null ? "–" : moved(name, env, "lost"),
    failures(name, env).length ? failures(name, env) : "none",
  ];
  const heads = ["Environment", "Tasks", "Before", "After", "Gain", "95% interval", ""];
  return card(
    "Held-out success, by environment",
    table([...heads, `pass@${samples}`, "Tasks gained", "Tasks lost", "Failed episodes"], envs.map(row)),
  );
}

function curvesSection(run) {
  const several = run.envs.length > 1;
  const names = [
    { name: "all", env: "", colour: several ? "var(--ink)" : hue(0) },
    ...(several ? run.envs : []).map((env, n) => ({ name: env, env, colour: hue(n) })),
  ];
  const titles = chartTitles([run]);
  const charts = titles.map((title) => {
    const lines = names.filter(({ env }) => Object.hasOwn(run.curves[title].lines, env));
    const withPoints = lines.map((line) => ({ ...line, points: pointsOf(run, title, line.env) }));
    return lineChart(title, run.curves[title].about, withPoints);
  });
  charts.splice(titles.includes("Training success") ? 3 : 2, 0, passChart(run));
  return (
    titles.length > 0 && h("section", h("header", h("h2", "Curves"), several && legend(names)), h(".charts", charts))
  );
}

function passChart(run) {
  const lines = Object.entries(run.report.pass_at_k)
    .filter(([, values]) => values.length > 1)
    .map(([side, values]) => ({
      name: side,
      colour: side === "after" ? hue(0) : "var(--faint)",
      points: values.map((y, n) => ({ x: n + 1, y, label: `k = ${n + 1}`, href: heldOutLink(run, side) })),
    }));
  const about = ["The share of held-out tasks solved in at least one of k attempts.", legend(lines)];
  return lines.length > 0 && lineChart("pass@k", about, lines, "k");
}
