// What explains an episode's reward and its advantage: the grader's view of it, its task's row, and the arithmetic.

const SHORT_ROW = 400; // characters; a longer row is folded
const SIGNS = { "+": "+", "-": "−", "*": "×", "/": "÷" };
const CHILD_GRADERS = {
  environment: "Graded by the environment",
  agent: "Graded by the agent",
  root: "Not graded by itself, so it has the reward of the whole task",
};
// These say what became of a group whose follow-up could not be applied, before the cause.
const UNREVISED = {
  taste: "The taste judge failed for this group, so its rewards are the grader's alone",
  hints: "This group needed a hint, and got none",
};

const isObject = (value) => value != null && typeof value === "object" && !Array.isArray(value);
const withMinus = (number) => short(number).replace(/^-/, "−");

// Lists named values, and leaves out those that are missing.
const namedValues = (entries) =>
  h(
    ".call",
    entries.map(
      ([name, value]) => value != null && h("div", h("span", text(name)), h("pre", text(value) || h("i", "empty"))),
    ),
  );

function explanation(node, signature) {
  const hasMetadata = Object.keys(node.metadata ?? {}).length > 0;
  return h(
    ".explanation",
    { tabindex: !node.depth && "-1" },
    node.answer != null && block("evidence", "The answer that the agent handed in", h("pre", text(node.answer))),
    gradeBlock(node, signature),
    judgeBlock(node.judgement ?? {}),
    arithmeticBlock(node),
    rowBlock(node.row ?? {}),
    hasMetadata && block("evidence", "Attached by the agent", namedValues(Object.entries(node.metadata))),
  );
}

const followupProblems = ({ unrevised }) =>
  Object.entries(unrevised ?? {}).map(([name, cause]) => block("finding", UNREVISED[name], h("pre", text(cause))));

function gradeBlock({ info, grader, threshold, depth, reward, crash }, signature) {
  if (depth) return Object.hasOwn(CHILD_GRADERS, info?.judge) && !crash && block("evidence", CHILD_GRADERS[info.judge]);
  const { evidence: sealed, ...unsealed } = info ?? {},
    kept = sealed?.signature ? { ...unsealed, ...sealed } : (info ?? {}),
    isGraded = reward != null && !crash;
  const seal =
    signature && badge(signature.ok ? "solved" : signature.ok === false ? "failed" : "limit", signature.detail);
  if (!grader && !seal && !Object.keys(kept).length) return null;
  const title = !grader ? "Grader" : `${isGraded ? "Graded" : "To be graded"} by ${text(grader)}`,
    isList = isObject(kept.graders) && isObject(kept.details ?? {}),
    { graders, details, ...shared } = kept;
  const ofOneGrader = ([name, score]) => {
    const { feedback, ...own } = details?.[name] ?? {}; // the graders' feedback is shown together
    return h(".grader", h("b", `${name}: ${withMinus(score)}`), namedValues(graderEntries(own)));
  };
  return block(
    "evidence",
    [title, seal],
    isList && Object.entries(graders).map(ofOneGrader),
    namedValues([
      ...graderEntries(isList ? shared : kept),
      ["success needs", isGraded && threshold != null ? `a score of ${withMinus(threshold)} or more` : null],
    ]),
  );
}

// Orders what a grader kept, and leaves out what would be said twice.
function graderEntries({ expected, found, feedback, ...rest }) {
  const repeats = ([name, value]) =>
    (name === "output" && text(value).trim() === feedback) || `${words(name)} ${text(value)}` === found;
  const others = Object.entries(rest).filter((entry) => !repeats(entry));
  return [["wanted", expected], ["found", found], ["feedback", feedback], ...others.map(([name, value]) => [words(name), value])];
}

function judgeBlock({ score, reasons, model, ranked }) {
  const title = ranked ? "The judge, which compared it with the rest of its group" : "The judge";
  const entries = { score: `${short(score)} out of 1`, reasons, model };
  return score != null && block("evidence", title, namedValues(Object.entries(entries)));
}

function rowBlock(row) {
  const size = JSON.stringify(row).length,
    label = h("small", "The task's other columns");
  return size > 2 && folded(label, () => h(".block", { "data-kind": "row" }, namedValues(Object.entries(row))), size <= SHORT_ROW);
}

// Shows an operation, with "− 1" in place of "+ −1". One that replaces the number so far has only its result.
function operationText(op, value) {
  const opposite = value < 0 && { "+": "-", "-": "+" }[op];
  return op === "=" ? "" : `${SIGNS[opposite || op]} ${withMinus(opposite ? -value : value)}`;
}

// The run stored each operation as it made it, so nothing here knows how any method works.
function arithmeticBlock(node) {
  const { reward, advantage, reward_from: toReward, advantage_from: toAdvantage, not_trained: why } = node;
  const line = ({ op, value, label, result }) =>
    h("tr", h("td", text(label)), h("td", operationText(op, value)), h("td", withMinus(result)));
  const total = (name, value) => h("tr.total", h("td", name), h("td"), h("td", withMinus(value)));
  const varies = node.turns.some((turn) => turn.advantages),
    // The way to an advantage starts at the reward, which has its line already.
    operations = toAdvantage.slice(reward == null ? 0 : 1);
  const lines = [
    toReward.map(line),
    reward != null && total("Reward", reward),
    operations.map(line),
    advantage != null && total(varies ? "Advantage, as a mean over its tokens" : "Advantage", advantage),
  ];
  if (!toReward.length && advantage == null) return null;
  return block(
    "arithmetic",
    advantage == null ? "How the reward came about" : "From reward to advantage",
    h("table", h("tbody", lines)),
    advantage != null && !toAdvantage.length && note("The run did not store how this advantage came about."),
    advantage != null && note(why ? "This advantage was not trained on." : meaningOf(node)),
  );
}

function meaningOf({ advantage, turns, has_teacher: hasTeacher }) {
  if (hasTeacher) return "The teacher's log-probabilities then change each token's advantage. That part is not stored.";
  if (turns.some((turn) => turn.advantages))
    return "Training makes tokens with a positive advantage more likely, and those with a negative one less likely.";
  if (!advantage) return "With an advantage of 0, the reward teaches the policy nothing here.";
  return `Training makes these replies ${advantage > 0 ? "more" : "less"} likely.`;
}
