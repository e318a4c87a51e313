// The episode list: filters, a page of the episodes or groups that match, and the transcript of one episode.

// viewer/episodes.py says what each of the list's parameters means. These have fields in the form.
const FIELD_FILTERS = "text within words first last split env task least most outcome hinted judged delegated".split(" ");
// These come with a link from a figure, so each is described in words beside a button that removes it.
const LINK_FILTERS = {
  counted: () => "Only what the curves count, which leaves out hinted and aborted episodes",
  unseen: ({ counted }) =>
    `Only held-out tasks that were not trained on${counted || SHARED ? "" : ", with copies of a task averaged as one"}`,
  file: ({ file }) => `Only those stored in ${file}`,
  group: ({ group }) => `Only the group ${group}`,
  tasks: ({ about }) => about ?? "Only some chosen tasks",
  own: () => "Only one island",
  figure: ({ about }) => about ?? "Only what one figure of the report counted",
  ids: ({ about }) => about ?? "Only some chosen episodes",
};
const FILTERS = [...FIELD_FILTERS, ...Object.keys(LINK_FILTERS)];
const LIMIT_LABELS = {
  turns: "out of turns",
  tokens: "out of tokens",
  context: "out of context",
  time: "out of time",
  reply: "reply cut off",
};
const OUTCOMES = {
  solved: "solved",
  unsolved: "unsolved",
  limit: "cut short, by any limit",
  ...Object.fromEntries(Object.entries(LIMIT_LABELS).map(([limit, label]) => [limit, `cut short: ${label}`])),
  child_limit: "a sub-task was cut short",
  task_turns: "used all the turns that its task allows",
  crashed: "crashed its agent, grader or environment",
  filtered: "filtered out of training",
  stale: "too stale to train on",
  failed: "failed, in any way",
  ...Object.fromEntries(
    ["sandbox", "environment", "grader", "agent", "sampler", "worker", "timeout"].map((kind) => [
      kind,
      `failed: ${kind}`,
    ]),
  ),
};

const refilter = (changes) => go({ ...changes, page: null, at: null });

function stepLabel({ split, step, file }) {
  const island = file.match(/^islands\/([^/]+)\//)?.[1];
  return [island && `island ${island}`, split === "eval" && "held out", `step ${step}`].filter(Boolean).join(", ");
}

function episodesView() {
  const form = filterForm(),
    tally = h(".tally"),
    list = pane(".rows"),
    group = pane(".group-pane"),
    reader = pane(".reader.card"),
    finder = matchFinder(reader);
  const compare = h("button.action", "Compare with the rest of its group", {
    click: () => go({ by: "group", at: opened.at, page: null }),
  });
  let opened,
    shownGroup,
    updates = 0;

  function markChosen() {
    const [rollout] = shownGroup?.rollouts ?? [];
    const isChosen = ({ at, group }) => (group ? Boolean(rollout) && group === groupKey(rollout) : at === opened.at);
    for (const row of [...list.children, ...group.querySelectorAll("[data-at]")])
      row.setAttribute("aria-current", isChosen(row.dataset));
  }

  async function open({ run, colour, by }, query, at, mine) {
    const rollouts = await group.show(at && by ? ask("group", { run, ...query, at }) : null, (it) => it && groupCard(it));
    if (mine !== updates) return;
    shownGroup = rollouts;
    markChosen();
    compare.hidden = Boolean(!at || by);
    const draw = (each) => (each ? transcript(run, each, colour) : note("No episode passes these filters."));
    await reader.show(at ? ask("episode", { run, at }) : null, draw, colour);
  }

  async function update(now, runs) {
    const query = Object.fromEntries([...FILTERS, "by", "page"].map((name) => [name, now[name]])),
      asked = JSON.stringify(query),
      mine = ++updates;
    form.show(now, runs.find(({ name }) => name === now.run)?.envs ?? []);
    for (let first = true; ; first = false) {
      const found = ask("episodes", { run: now.run, ...query });
      const rows = await list.show(
        found.then((answer) => answer.rows),
        (rows) => rows.map(now.by ? groupRow : episodeRow),
      );
      if (mine !== updates || !form.isConnected) return;
      if (!rows) return tally.replaceChildren();
      const answer = await found;
      showTally(tally, answer, now);
      // The episode that is being read stays open as newer ones arrive.
      const at = now.at ?? (opened?.asked === asked && opened.at ? opened.at : rows[0]?.at),
        isAnother = at !== opened?.at;
      if (isAnother || asked !== opened?.asked) finder.search(at ? query : {});
      opened = { at, asked };
      markChosen();
      if (isAnother || first) await open(now, query, at, mine);
      if (!answer.unread || mine !== updates) return;
    }
  }
  const reading = h(".reading", group, h(".actions", compare, finder), reader);
  return { node: h(".stack", form, h(".split", h(".list.card", tally, list), reading)), update };
}

function filterForm() {
  const isTicked = (input) => (input.checked ? "yes" : null);
  const change = ({ target }) => refilter({ [target.name]: target.type === "checkbox" ? isTicked(target) : target.value });
  const number = (name, placeholder, label, step = 1) =>
    h("input", { name, placeholder, step, type: "number", "aria-label": label });
  const options = (labels, any = "any") =>
    [["", any], ...Object.entries(labels)].map(([value, label]) => h("option", { value }, label));
  const select = (name, labels, any) => h("select", { name }, options(labels, any));
  const field = (label, ...inputs) => h("label", h("span", label), h("div", inputs));
  const yesOrNo = { yes: "yes", no: "no" },
    envs = select("env", {}),
    fromLinks = h(".linked");
  const parts = { policy: "replies and tool calls", calls: "tool calls only", observations: "observations only" };
  const form = h(
    "form.filters.card",
    { change, search: change, submit: (event) => event.preventDefault() },
    h(
      ".search",
      field(
        "Search what the model wrote, and what answered it",
        h("input", { name: "text", type: "search", maxlength: 500, placeholder: "text, in any letter case" }),
      ),
      field("Search in", select("within", parts, "replies, tool calls and observations")),
      h("label.tick", h("input", { name: "words", type: "checkbox" }), "Whole words"),
    ),
    field("Step", number("first", "from", "First step"), number("last", "to", "Last step")),
    field("Split", select("split", { train: "training", eval: "held out" })),
    field("Environment", envs),
    field("Task", h("input", { name: "task", type: "search", placeholder: "id or prompt words" })),
    field("Reward", number("least", "at least", "Lowest reward", "any"), number("most", "at most", "Highest reward", "any")),
    field("Outcome", select("outcome", OUTCOMES)),
    field("Hinted", select("hinted", yesOrNo)),
    field("Judged", select("judged", { ...yesOrNo, failed: "judge failed" })),
    field("Delegated", select("delegated", yesOrNo)),
    fromLinks,
  );
  const remover = (label, names) =>
    h("button.action", label, { type: "button", click: () => refilter(Object.fromEntries(names.map((name) => [name, null]))) });
  let filled = {};

  form.show = (now, envNames) => {
    if (envNames.length !== envs.length - 1)
      fill(envs, options(Object.fromEntries(envNames.map((name) => [name, name])))).value = now.env ?? "";
    // Update only the fields that changed, since another may be half typed.
    for (const name of FIELD_FILTERS.filter((name) => now[name] !== filled[name])) {
      const input = form.elements[name];
      if (input.type === "checkbox") input.checked = Boolean(now[name]);
      else input.value = now[name] ?? "";
    }
    if (FILTERS.some((name) => now[name] !== filled[name]))
      fill(
        fromLinks,
        Object.entries(LINK_FILTERS).map(
          ([name, describe]) => now[name] && h("p", describe(now), remover("Remove", [name, "about"])),
        ),
        FILTERS.some((name) => now[name]) && remover("Clear all filters", [...FILTERS, "about"]),
      );
    filled = now;
  };
  return form;
}

function describeMeans({ reward, verified, score, taste, solved }) {
  if (reward == null) return "no rewards";
  const scaled = short(reward) === short(verified) ? "" : ` (${short(reward)} after the taste judge)`;
  return [
    `mean reward ${short(verified)}${scaled}`,
    `${+(100 * solved).toFixed(1)}% solved`,
    score != null && `judge's score ${short(score)}`,
    taste != null && `taste score ${short(taste)}`,
  ]
    .filter(Boolean)
    .join(", ");
}

function showTally(tally, { count: total, groups, means, unread, files, problems }, now) {
  const page = +(now.page ?? 0),
    focused = tally.contains(document.activeElement) && document.activeElement.textContent;
  const turn = (label, to, disabled) =>
    h("button", { disabled: disabled && "", click: () => go({ page: to || null }) }, label);
  const mode = (label, by) =>
    h("button", { "aria-pressed": String(now.by === by), click: () => go({ by, page: null }) }, label);
  fill(
    tally,
    h(
      "p",
      h("b", count(total, "episode")),
      groups > 0 && ` in ${count(groups, "group")}`,
      unread > 0 && ` so far (${Math.floor(100 - (100 * unread) / files)}% read)`,
      SHARED && " in this file's sample",
      page > 0 && `, page ${page + 1}`,
      total > 0 &&
        means &&
        h("span.means", describeMeans(means), now.counted && now.first !== now.last && ", with every step weighted equally"),
    ),
    h(".choices", mode("Episodes"), mode("Groups", "group")),
    h(".choices", turn("Newer", page - 1, !page), turn("Older", page + 1, (page + 1) * PAGE >= (groups ?? total))),
    problems.map(problem),
  );
  [...tally.querySelectorAll("button")].find((button) => button.textContent === focused)?.focus({ preventScroll: true });
}

function badges({ hinted, judged, outcomes, limits }) {
  const outcome = (kind) => {
    if (kind === "limit") return limits.map((limit) => LIMIT_LABELS[limit] && badge("limit", LIMIT_LABELS[limit]));
    return kind === "child_limit" ? badge("limit", "sub-task cut short") : badge(kind);
  };
  return [
    outcomes.map(outcome),
    hinted && badge("hinted"),
    judged === "failed" && badge("failed", "judge failed"),
  ];
}

function episodeRow(row) {
  const where = [
    stepLabel(row),
    row.task,
    row.turns > 1 && count(row.turns, "turn"),
    row.children && `${row.children} delegated`,
  ];
  return h(
    "button.row",
    { "data-at": row.at, click: () => go({ at: row.at }) },
    h("small", where.filter(Boolean).join(" · ")),
    h("span.marks", badges(row), h("b", short(row.reward))),
    h("span.line", text(row.prompt)),
    row.match ? matchLine(row.match) : h("code.line", text(row.replies.at(-1))),
  );
}
