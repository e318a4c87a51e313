// What changed: the behaviours that rose and fell in training, and whether any of them may be gaming the reward.

const REREAD_MS = 15000; // while a run trains, its episodes are read again at most this often
const latestReadings = new Map(), // by what was asked
  episodeFindings = new Map(); // by run

// Asks for something that the server works out from many episodes.
function askSeldom(what, { name, stamp, state: runState }) {
  const last = latestReadings.get(what),
    isFresh = last?.stamp === stamp || (runState === "running" && Date.now() - last?.time < REREAD_MS);
  if (last?.name === name && isFresh) return last.answer;
  const answer = ask(what, { run: name });
  latestReadings.set(what, { name, stamp, answer, time: Date.now() });
  answer.catch(() => latestReadings.delete(what));
  return answer;
}

const runNamed = (name, runs) => runs.find((run) => run.name === name) ?? { name };
const figureLink = (run, address) => link({ run, ...Object.fromEntries(new URLSearchParams(address.slice(1))) });
const stepsLabel = ([first, last]) => (first === last ? `step ${first}` : `steps ${first}–${last}`);
const islandNote = (run) =>
  run.islands?.length > 0 && note("These are the episodes of island 0. Each other island has its own page.");

function findingItem(run, { code, message, evidence }) {
  const open = evidence && h("a.evidence", { href: figureLink(run, evidence.link) }, `Open the ${count(evidence.episodes, "episode")}`);
  return h("li", badge("finding", words(code)), h("span", text(message), open && [" ", open]));
}

// Draws the event log's findings at once, and all of them when the episodes have been read.
function withEpisodeFindings(run, draw) {
  function drawn() {
    const own = episodeFindings.get(run.name) ?? [],
      rest = run.report.findings.filter(({ code }) => !own.some((each) => each.code === code));
    return draw({ ...run, report: { ...run.report, findings: [...own, ...rest] } });
  }
  const node = h(".findings-place", drawn());
  if (SHARED && run.name !== SHARED.runs[0].name) return node;
  askSeldom("changes", runNamed(run.name, runs)).then(
    ({ findings }) => {
      episodeFindings.set(run.name, findings.filter(({ code, evidence }) => evidence || code === "unreadable"));
      fill(node, drawn());
    },
    (error) => node.append(problem(`The episodes could not be checked for gaming. ${error.message}`)),
  );
  return node;
}

function changesView() {
  const node = pane(".stack.changes");
  node.append(note("Reading the episodes…"));
  function update({ run: name, env, on }, runs) {
    const run = runNamed(name, runs);
    return node.show(askSeldom("changes", run), (answer) => drawChanges(run, answer, env, on), `${env} ${on}`);
  }
  return { node, update };
}

function drawChanges(run, { changes, findings }, env, on) {
  const unreadable = findings.filter(({ code }) => code === "unreadable").map(({ message }) => problem(message));
  if (!changes.length)
    return [
      unreadable,
      card(
        "Nothing to compare",
        note("This needs the episodes of two training steps, or of an evaluation before training and one after."),
      ),
    ];
  const envs = [...new Set(changes.map((each) => each.env))],
    ofEnv = changes.filter((each) => each.env === (envs.includes(env) ? env : envs[0]));
  const foundAny = (each) => each.rose.length || each.fell.length || each.lengths.some(({ changed }) => changed);
  const shown = ofEnv.find(({ split }) => split === on) ?? ofEnv.find(foundAny) ?? ofEnv[0];
  const choices = (options) =>
    options.length > 1 &&
    h(
      ".choices",
      options.map(([label, isShown, to]) => h("button", text(label), { "aria-pressed": String(isShown), click: () => go(to) })),
    );
  return [
    unreadable,
    gamingCard(run, findings),
    h(
      "section.card",
      h(
        "header",
        h("h2", "What rose and fell"),
        choices(envs.map((name) => [name, name === shown.env, { env: name }])),
        choices(ofEnv.map((each) => [each.split === "eval" ? "Held-out tasks" : "Training tasks", each === shown, { on: each.split }])),
      ),
      note(describeComparison(shown)),
      behaviourTables(run.name, shown),
    ),
  ];
}

function gamingCard(run, findings) {
  const alarms = findings.filter(({ code }) => /^gaming_|^no_transfer$|^form$/.test(code));
  return card(
    "Is it gaming the reward?",
    alarms.length
      ? h(
          "ul.findings",
          alarms.map((finding) => findingItem(run.name, finding)),
        )
      : h("p", "No sign of it was found."),
    note(
      "atoll looks for a reward that rises with one reply for every task, a repeated question, several answers, or ",
      "reading or changing the tests. It also looks for a held-out reward that is left behind, and for a gain that is ",
      "mostly in form. A policy can cheat in other ways, so read some of the episodes below too.",
    ),
    islandNote(run),
  );
}

function describeComparison({ split, tasks, one_in: oneIn, same_tasks: same, tried, steps_before: early, steps_after: late }) {
  return [
    `This compares ${stepsLabel(early)} with ${stepsLabel(late)}, on ${same ? "the same " : ""}`,
    count(tasks, split === "eval" ? "held-out task" : "training task"),
    oneIn > 1 && `, which is one in ${oneIn}`,
    ". ",
    !same && "The two periods drew different tasks, so a change is listed only if it also holds among tasks with similar prompts. ",
    `Of ${count(tried, "behaviour")} that were tested, these changed most, and by more than chance. Click a figure to open its episodes.`,
  ];
}

function behaviourTables(run, { rose, fell, lengths, signs, steps_before: early, steps_after: late }) {
  const figure = (counted, label, detail) =>
    h(counted.episodes ? "a.tallied" : "span.tallied", counted.episodes > 0 && { href: figureLink(run, counted.link) }, h("b", label), h("small", detail));
  const share = (counted) => [
    figure(counted, `${Math.round((100 * counted.episodes) / counted.of)}%`, `${counted.episodes} of ${counted.of}`),
    h(".meter", h("i", { style: { width: `${(100 * counted.episodes) / counted.of}%` } })),
  ];
  const mean = (value, counted) => figure(counted, fixed(value, 1), count(counted.episodes, "episode"));
  const example = ({ examples: [first] }) => first && [h("small", text(first.prompt)), h("code", text(first.reply))];
  const behaviour = ({ label, before, after }) => [
    text(label),
    share(before),
    share(after),
    example(after.episodes / after.of >= before.episodes / before.of ? after : before),
  ];
  const length = (each) => [
    [text(each.name), !each.changed && h("small", "no clear change")],
    mean(each.before, each.episodes_before),
    mean(each.after, each.episodes_after),
    example(each.episodes_after),
  ];
  const section = (title, first, rows) =>
    h(
      "section.behaviours",
      h("h3", title),
      rows.length ? table([first, `At ${stepsLabel(early)}`, `At ${stepsLabel(late)}`, "An example"], rows) : note("Nothing."),
    );
  return [
    section("Rose", "An episode", rose.map(behaviour)),
    section("Fell", "An episode", fell.map(behaviour)),
    section("Length", "The mean number of", lengths.map(length)),
    section("Possible signs of gaming, whether or not they changed", "An episode", signs.map(behaviour)),
  ];
}
