// The episode browser: filters, a page of the episodes that match, and the transcript of one.

const FILTERS = ["first", "last", "split", "env", "task", "least", "most", "outcome", "page"];
const OUTCOMES = {
  solved: "solved",
  unsolved: "unsolved",
  limit: "ran out of a limit",
  crashed: "crashed its agent, grader or environment",
  filtered: "filtered",
  stale: "stale",
  failed: "failed, in any way",
  ...Object.fromEntries(
    ["sandbox", "environment", "grader", "agent", "sampler", "worker", "timeout"].map((kind) => [
      kind,
      `failed: ${kind}`,
    ]),
  ),
};

function episodesView() {
  const tally = h(".tally"),
    list = pane(".rows"),
    reader = pane(".reader.card");
  const change = (event) => go({ [event.target.name]: event.target.value, page: null, at: null });
  const number = (name, placeholder, step = 1) =>
    h("input", { name, placeholder, step, type: "number", "aria-label": placeholder });
  const select = (name, options) =>
    h(
      "select",
      { name },
      Object.entries({ "": "any", ...options }).map(([value, label]) => h("option", { value }, label)),
    );
  const field = (label, ...inputs) => h("label", h("span", label), h("div", inputs));
  const envs = select("env", {});
  const form = h(
    "form.filters.card",
    { change, search: change, submit: (event) => event.preventDefault() },
    field("Step", number("first", "from"), number("last", "to")),
    field("Split", select("split", { train: "training", eval: "held out" })),
    field("Environment", envs),
    field("Task", h("input", { name: "task", type: "search", placeholder: "an id, or words of the prompt" })),
    field("Reward", number("least", "at least", "any"), number("most", "at most", "any")),
    field("Outcome", select("outcome", OUTCOMES)),
  );
  let opened,
    filled = {},
    updates = 0;

  async function update(now, runs) {
    const query = Object.fromEntries(FILTERS.map((name) => [name, now[name]])),
      { run, colour } = now;
    const asked = JSON.stringify(query),
      mine = ++updates;
    const names = runs.find(({ name }) => name === run)?.envs ?? [];
    if (names.length !== envs.length - 1)
      fill(envs, [...select("env", Object.fromEntries(names.map((name) => [name, name]))).options]).value =
        now.env ?? "";
    // Update only the fields that changed, since another may be half typed.
    for (const input of form.elements) if (now[input.name] !== filled[input.name]) input.value = now[input.name] ?? "";
    filled = now;
    for (let first = true; ; first = false) {
      const found = ask("episodes", { run, ...query });
      const rows = await list.show(
        found.then((answer) => answer.rows),
        (rows) => rows.map(episodeRow),
      );
      if (!rows || !form.isConnected) return;
      const answer = await found;
      fill(tally, pager(answer, +(now.page ?? 0)));
      // The episode that is being read stays open as newer ones arrive.
      const at = now.at ?? (opened?.asked === asked && opened.at ? opened.at : rows[0]?.at);
      for (const row of list.children) row.setAttribute("aria-current", row.dataset.at === at);
      const fresh = first || at !== opened.at,
        draw = (each) => (each ? transcript(run, each, colour) : note("No episode to show."));
      opened = { at, asked };
      if (fresh) await reader.show(at ? ask("episode", { run, at }) : null, draw, colour);
      if (!answer.unread || mine !== updates) return;
    }
  }
  return { node: h(".stack", form, h(".split", h(".list.card", tally, list), reader)), update };
}

function pager({ count: total, unread, files, problems }, page) {
  const turn = (label, to, disabled) =>
    h("button", { disabled: disabled && "", click: () => go({ page: to || null }) }, label);
  return [
    h(
      "span",
      h("b", count(total, "episode")),
      unread > 0 && ` so far (${Math.floor(100 - (100 * unread) / files)}% read)`,
      SHARED && " in this file's sample",
      page > 0 && `, page ${page + 1}`,
    ),
    h(".choices", turn("Newer", page - 1, !page), turn("Older", page + 1, (page + 1) * PAGE >= total)),
    problems.map(problem),
  ];
}

function episodeRow(row) {
  const where = [
    row.split === "eval" ? `held out, step ${row.step}` : `step ${row.step}`,
    row.task,
    row.turns > 1 && count(row.turns, "turn"),
    row.children && `${row.children} delegated`,
  ];
  return h(
    "button.row",
    { "data-at": row.at, click: () => go({ at: row.at }) },
    h("small", where.filter(Boolean).join(" · ")),
    h(
      "span.marks",
      row.hinted && badge("hinted"),
      row.outcomes.map((kind) => badge(kind)),
      h("b", short(row.reward)),
    ),
    h("span.line", text(row.prompt)),
    h("code.line", text(row.reply ?? "")),
  );
}
