// One held-out task before and after training, side by side.

const MOST_TASKS = 300; // listed at once

function tasksView() {
  const list = pane(".rows"),
    sides = pane(".sides"),
    limit = h("small"),
    tally = h(".choices");
  const search = h("input", {
    type: "search",
    placeholder: "Find a task",
    "aria-label": "Find a task",
    change: () => go({ find: search.value }),
  });
  const solved = (episodes) => episodes.filter(({ outcome }) => outcome === "solved").length;
  const kinds = {
    all: () => true,
    gained: (task) => task.gained,
    lost: (task) => task.lost,
  };
  const dots = (episodes) =>
    h(
      "span.dots",
      episodes.slice(0, 8).map(({ outcome }) => h("i", { "data-kind": outcome, title: outcome })),
    );
  const row = (task) =>
    h(
      "button.row",
      { click: () => go({ env: task.env, task: task.task, before: null, after: null }) },
      h("small", `${task.env} · ${task.task}`),
      h("span.marks", dots(task.before), "→", dots(task.after)),
      h("span.line.double", text(task.prompt)),
    );
  let paired;

  async function update({ run, colour, find = "", show = "all", in: env, ...now }, runs) {
    const stamp = runs.find(({ name }) => name === run)?.stamp;
    if (!paired || paired.stamp !== stamp) paired = { stamp, answer: ask("pairs", { run }) };
    if (document.activeElement !== search) search.value = find;
    const request = paired.answer.then((all) => ({ ...all, tasks: all.tasks.filter((task) => matches(task, { env })) })),
      found = request.then(({ tasks }) =>
        tasks.filter((task) => (kinds[show] ?? kinds.all)(task) && matches(task, { task: find })),
      );
    const shown = await list.show(
      found.then((tasks) => tasks.slice(0, MOST_TASKS)),
      (tasks) => tasks.map(row),
    );
    if (!shown) return request.catch(() => (paired = null));
    const { tasks, step, elsewhere } = await request;
    fill(
      tally,
      Object.entries(kinds).map(([name, keep]) =>
        h("button", `${name} ${tasks.filter(keep).length}`, {
          "aria-pressed": String(name === show),
          click: () => go({ show: name, task: null, before: null, after: null }),
        }),
      ),
    );
    fill(
      limit,
      env && [`Only ${env}. `, h("button.action", "Show all environments", { click: () => go({ in: null }) }), " "],
      SHARED ? "Those in this file's sample." : shown.length === MOST_TASKS && `The first ${MOST_TASKS} are listed.`,
    );
    const task = tasks.find((each) => each.task === now.task && each.env === now.env) ?? shown[0];
    shown.forEach((each, n) => list.children[n].setAttribute("aria-current", each === task));
    if (!task)
      return sides.show(null, () =>
        note(
          tasks.length
            ? "No task matches."
            : elsewhere
              ? "The base policy's episodes are in the run that this checkpoint is from."
              : "This needs held-out tasks, evaluated before training and after some.",
        ),
      );
    // Rollouts with the same number have the same seed. At first, show a pair that differs.
    const differs = Math.max(
      0,
      task.before.findIndex(({ outcome }, n) => outcome !== task.after[n]?.outcome),
    );
    const chosen = ["before", "after"].map((side) => ({
      side,
      episodes: task[side],
      sample: task[side][now[side]] ? +now[side] : differs,
    }));
    const column = ({ side, episodes, sample }, episode) =>
      h(
        "section.card",
        { "data-side": side },
        h(
          "header",
          h("h2", side === "before" ? "Before training" : `After step ${step}`),
          h("span.note", `${solved(episodes)} of ${episodes.length} solved`),
          h(
            ".choices",
            episodes.map(({ outcome }, n) =>
              h(
                "button",
                { "data-kind": outcome, "aria-pressed": String(n === sample), click: () => go({ [side]: n }) },
                { title: `Sample ${n + 1}: ${outcome}` },
                n + 1,
              ),
            ),
          ),
        ),
        transcript(run, episode, colour),
      );
    return sides.show(
      Promise.all(chosen.map(({ episodes, sample }) => ask("episode", { run, at: episodes[sample].at }))),
      (episodes) => chosen.map((each, n) => column(each, episodes[n])),
      colour,
    );
  }
  return { node: h(".split.narrow", h(".list.card", h(".tally", tally, search, limit), list), sides), update };
}
