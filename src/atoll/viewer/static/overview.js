// The overview of one run: the verdict, the findings, the curves, and where the time went.

const VERDICTS = {
  improved: ["Improved", "The held-out score rose, and the interval of the gain is clear of zero."],
  worse: ["Worse", "The held-out score fell, and the interval of the gain is clear of zero."],
  no_change: ["No change", "The interval of the gain lies within ±0.05."],
  inconclusive: ["Inconclusive", "The evaluation cannot tell whether the policy changed for the better."],
  not_evaluated: ["Not evaluated", "A verdict needs a finished run, with evaluations before and after training."],
};

function overviewView() {
  const node = pane(".stack");
  const draw = (run) => [verdictCard(run), withEpisodeFindings(run, findingsCard), environmentsCard(run), curves(run), timeSection(run)];
  return { node, update: ({ run }) => node.show(ask("run", { run }), draw) };
}

const onlyEvaluated = (run) => run.state === "finished" && !run.steps && run.before != null;
const change = (from, to) => (from == null || to == null ? fixed(from ?? to) : `${fixed(from)} → ${fixed(to)}`);

function verdictCard(run) {
  const { name, report, unchecked } = run;
  const [title, meaning] = onlyEvaluated(run)
    ? ["Evaluation only", "One policy was measured, and nothing was trained."]
    : run.state === "unfinished" && report.verdict === "not_evaluated"
      ? ["No verdict yet", "The run is under way, or was killed. A verdict comes when it has finished."]
      : VERDICTS[report.verdict];
  const figure = (label, value, ...more) => h(".figure", h("span", label), h("strong", value), h("small", more));
  const moved = (show) => [
    ", ",
    h("a", { href: link({ run: name, tab: "tasks", show }) }, `${report[show].length} ${show}`),
  ];
  return h(
    "section.card.verdict",
    { "data-kind": report.verdict },
    h(
      "div",
      h("span.label", "Verdict"),
      h("h2", title),
      h("p", meaning),
      unchecked && problem("This run is keyed, and its event log is not checked without ATOLL_SECRET."),
    ),
    (report.before ?? report.after) != null &&
      figure(
        report.after == null && report.steps ? "Held-out pass@1, before" : "Held-out pass@1",
        change(report.before, report.after),
        count(report.tasks, "task"),
        report.gain != null && Object.keys(report.envs).length > 0 && ["gained", "lost"].map(moved),
      ),
    report.gain != null &&
      figure(
        "Gain",
        signed(report.gain),
        `95%: ${span(report.gain_ci95)}`,
        interval(report, reachOf([report]), report.reward_gain == null ? report.verdict : "inconclusive"),
      ),
    report.reward_gain != null &&
      figure("Gain in reward", signed(report.reward_gain), `95%: ${span(report.reward_gain_ci95)}. It decides the verdict`),
    report.train_reward_first != null &&
      figure("Training reward", change(report.train_reward_first, report.train_reward_last), "first and last tenth"),
  );
}

function findingsCard({ name, report, state }) {
  // The heading already says so, and it is not a problem.
  const findings = report.findings.filter(({ code }) => code !== "unfinished" || state !== "unfinished");
  return (
    findings.length > 0 &&
    card(
      "Findings",
      h(
        "ul.findings",
        findings.map((finding) => findingItem(name, finding)),
      ),
    )
  );
}

function environmentsCard({ report }) {
  const envs = Object.entries(report.envs),
    reach = reachOf(envs.map(([, env]) => env));
  const failures = (env) =>
    Object.entries(env.failed)
      .flatMap(([side, kinds]) => Object.entries(kinds).map(([kind, n]) => `${n} ${kind} ${side}`))
      .join(", ") || "none";
  const best = ({ pass_at_k: { before, after } }) =>
    `${change(before?.at(-1), after?.at(-1))} at ${(after ?? before).length}`;
  return (
    envs.length > 1 &&
    card(
      "Held out, by environment",
      table(
        ["Environment", "Tasks", "Before", "After", "Gain", "95% interval", "", "pass@k", "Gained", "Lost", "Failed"],
        envs.map(([name, env]) => [
          name,
          text(env.tasks),
          fixed(env.before),
          fixed(env.after),
          signed(env.gain),
          span(env.gain_ci95),
          interval(env, reach),
          best(env),
          env.gained.length,
          env.lost.length,
          failures(env),
        ]),
      ),
    )
  );
}

function curves({ name, curves, envs, report }) {
  const several = envs.length > 1;
  const names = [
    { name: "all", key: "", colour: several ? "var(--ink)" : hue(0) },
    ...(several ? envs : []).map((env, n) => ({ name: env, key: env, colour: hue(n) })),
  ];
  const same = JSON.stringify(curves["Training success"]) === JSON.stringify(curves["Training reward"]);
  const charts = Object.entries(curves)
    .filter(([title, lines]) => worthCharting(title, [lines]) && !(same && title === "Training success"))
    .map(([title, lines]) => {
      const split = title.startsWith("Held-out") ? "eval" : "train";
      return lineChart(
        title,
        names.filter(({ key }) => Object.hasOwn(lines, key)).map((line) => ({ ...line, points: lines[line.key] })),
        { pick: (step) => (location.hash = link({ run: name, tab: "episodes", first: step, last: step, split })) },
      );
    });
  const passes = Object.entries(report.pass_at_k)
    .filter(([, values]) => values.length > 1)
    .map(([side, values]) => ({
      name: side,
      colour: side === "after" ? hue(0) : "var(--faint)",
      points: values.map((value, k) => [k + 1, value]),
    }));
  if (passes.length)
    charts.splice(
      same ? 2 : 3,
      0,
      lineChart(`pass@k, ${passes.map((line) => line.name).join(" and ")}`, passes, { unit: "k =" }),
    );
  return (
    charts.length > 0 &&
    h("section", h("header", h("h2", "Curves, by step"), several && legend(names)), h(".charts", charts))
  );
}

// A share or a count that was always 0 needs no chart.
const worthCharting = (title, runs) =>
  !/^(Share|Sampled)/.test(title) || runs.some((lines) => lines?.[""].some(([, value]) => value));

const timeParts = ({ total }) => Object.entries(total).map(([name, seconds], n) => ({ name, seconds, colour: hue(n) }));
const timeBar = (parts) =>
  h(
    ".bar",
    parts.map(({ name, seconds, colour }) =>
      h("i", { title: `${name}: ${duration(seconds)}`, style: { flex: `${seconds * 1000} 0 0`, background: colour } }),
    ),
  );

function timeSection({ seconds }) {
  const parts = timeParts(seconds),
    whole = parts.reduce((sum, part) => sum + part.seconds, 0);
  return (
    whole > 0 &&
    h(
      "section",
      h("header", h("h2", "Where the time goes")),
      h(
        ".charts",
        h(
          "figure.card",
          h("figcaption", h("h3", "The whole run"), h("span.readout", duration(whole))),
          timeBar(parts),
          table(
            [],
            parts
              .filter((part) => part.seconds)
              .map((part) => [
                [swatch(part.colour), part.name],
                duration(part.seconds),
                `${Math.round((100 * part.seconds) / whole)}%`,
              ]),
          ),
        ),
        seconds.steps.length > 0 && stackedChart("Seconds of each step", seconds.steps, parts),
      ),
    )
  );
}
