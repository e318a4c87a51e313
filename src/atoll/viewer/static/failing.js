// What still fails: the held-out results by a column of the tasks, and the tasks that were never solved.

const UNSOLVED_SHOWN = 20; // at first

function failingView() {
  const byColumn = pane("section.card.breakdown"),
    unsolved = pane(".stack.unsolved");
  unsolved.append(note("Reading the episodes…"));
  async function update({ run: name, column, all }, runs) {
    const run = runNamed(name, runs);
    await byColumn.show(ask("breakdown", { run: name, column }), (answer) => drawBreakdown(run, answer));
    await unsolved.show(askSeldom("unsolved", run), (answer) => drawUnsolved(run, answer, all), all ?? "");
  }
  return { node: h(".stack", byColumn, unsolved), update };
}

function drawBreakdown(run, { columns, steps, breakdown, why_not: whyNot }) {
  const option = (name) => h("option", { value: name, selected: name === breakdown?.column && "" }, text(name));
  const picker = h(
    "select",
    { change: ({ target }) => go({ column: target.value }) },
    !breakdown && h("option", { value: "" }, "choose one"),
    columns.map(option),
  );
  return [
    h("header", h("h2", "Held-out success, by a column of the tasks"), columns.length > 0 && h("label", "Column ", picker)),
    whyNot && note(text(whyNot).replace(/^./, (first) => first.toUpperCase())),
    !whyNot && !breakdown && note("No column looks like a kind of task, with a few tasks for each of its values."),
    breakdown && breakdownTable(run.name, breakdown, steps),
  ];
}

function breakdownTable(run, { column, parts, left_out: leftOut }, steps) {
  const sides = Object.keys(steps),
    reach = reachOf(parts),
    [{ gain_ci95: hasGain, reward_gain_ci95: hasReward }] = parts;
  const success = (part, side) => {
    const [low, high] = part.success_ci95[side],
      figure = [h("b", fixed(part.success[side], 2)), h("small", `${fixed(low, 2)} to ${fixed(high, 2)}`)];
    return part.links[side] ? h("a.tallied", { href: figureLink(run, part.links[side]) }, figure) : h("span.tallied", figure);
  };
  const gain = (value, [low, high]) =>
    h("span.tallied", h("b", signed(value, 2)), h("small", `${signed(low, 2)} to ${signed(high, 2)}`));
  const heads = [
    text(column),
    "Tasks",
    ...sides.map((side) => (steps[side] ? `After step ${steps[side]}` : "Base model")),
    ...(hasGain ? ["Gain", ""] : []),
    ...(hasReward ? ["Gain in reward"] : []),
  ];
  const row = (part) => [
    text(part.value),
    text(part.tasks),
    ...sides.map((side) => success(part, side)),
    ...(hasGain ? [gain(part.gain, part.gain_ci95), interval(part, reach)] : []),
    ...(hasReward ? [gain(part.reward_gain, part.reward_gain_ci95)] : []),
  ];
  return [
    table(heads, parts.map(row)),
    note(
      "Beside each figure is its 95% interval, which is wide when there are few tasks. Each interval holds by itself, ",
      "so about 1 in 20 may miss, and the lowest row is partly so by chance. Click a figure to open its episodes.",
      leftOut > 0 && ` ${count(leftOut, "more value")}, with no more tasks than these, are not listed.`,
    ),
  ];
}

function drawUnsolved(run, { lists, problems }, all) {
  const unsolvedCard = ([split, { count: total, of, steps, tasks }]) => {
    const shown = all === split ? tasks : tasks.slice(0, UNSOLVED_SHOWN),
      severalEnvs = run.envs?.length > 1;
    const row = (task) => [
      text(severalEnvs ? `${task.env} · ${task.task_id}` : task.task_id),
      text(task.prompt),
      h("a", { href: figureLink(run.name, task.link) }, count(task.episodes, "episode"), task.failed > 0 && `, ${task.failed} failed`),
    ];
    const [kind, where] =
      split === "eval" ? ["held-out task", "in any evaluation"] : ["training task", `in ${stepsLabel(steps)}, without a hint`];
    return h(
      "section.card",
      { "data-split": split },
      h("h2", `Never solved: ${total.toLocaleString("en")} of ${count(of, kind)}`),
      note(
        total ? `No episode solved these ${where}.` : `Each was solved at least once ${where}.`,
        total > 0 && split === "train" && " A task that was drawn only early may be within reach by now.",
      ),
      total > 0 && table(["Task", "Prompt", "Tried in"], shown.map(row)),
      shown.length < tasks.length && h("button.action", `Show ${tasks.length - shown.length} more`, { click: () => go({ all: split }) }),
      all === split && tasks.length < total && note(`These are the ${tasks.length} that were tried most often.`),
    );
  };
  return [problems.map(problem), Object.entries(lists).map(unsolvedCard), islandNote(run)];
}
