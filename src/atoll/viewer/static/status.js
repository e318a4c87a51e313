// A run's state, its verdict and the check of its event log, worded in one way wherever they are shown.

const VERDICTS = {
  improved: ["Improved", "The held-out score rose, by more than chance can explain."],
  worse: ["Worse", "The held-out score fell, by more than chance can explain."],
  no_change: ["No change", "The held-out score has moved by less than 5% of its range, with 95% confidence."],
  inconclusive: ["Inconclusive", "The evaluation cannot tell whether the model got better."],
  not_evaluated: ["Not evaluated", "A verdict needs held-out tasks, evaluated before and after training."],
};
const RESUME = "To resume it, run the same command again.";
const UNFINISHED = {
  running: ["Running", "A verdict comes when it has finished."],
  killed: ["Stopped", `No process is writing to this folder, so the run was killed, or this is a copy. ${RESUME}`],
  interrupted: ["Interrupted", `It was asked to stop. ${RESUME}`],
  failed: ["Failed", "It stopped on an error. Once that is fixed, run the same command again."],
  unfinished: ["Unfinished", "It had not finished when this was read, so it has no verdict."],
};
const CHECKS = {
  checked: ["checked", "Its event log is signed, and matches ATOLL_SECRET."],
  no_secret: ["not checked", "Its event log is signed, but an edit cannot be seen without the run's ATOLL_SECRET."],
  wrong_secret: ["not checked: wrong secret", "ATOLL_SECRET is not this run's, so an edit cannot be seen."],
  unsigned: ["not signed", "ATOLL_SECRET is set, but this run was made without it, so anyone could have written it."],
};

const onlyEvaluated = (run) => run.state === "finished" && !run.steps && run.before != null;
const isInDoubt = (run) => run.check != null && run.check !== "checked";
const stepsDone = ({ steps, planned }) => `step ${text(steps)}${planned ? ` of ${text(planned)}` : ""}`;

// Returns what to say of a run, and the `kind` that colours it. A verdict that is in doubt gets no colour.
function statusOf(run) {
  if (run.error) return { title: "Edited or damaged", meaning: run.error, kind: "failed" };
  if (!run.state) return { title: "…", meaning: "" };
  if (run.state !== "finished") {
    const [title, meaning] = UNFINISHED[run.state] ?? UNFINISHED.unfinished;
    return { title: `${title} at ${stepsDone(run)}`, meaning, kind: run.state };
  }
  const [title, meaning] = onlyEvaluated(run)
    ? ["Evaluation only", "One model was measured, and nothing was trained."]
    : run.island?.index && run.verdict === "not_evaluated"
      ? ["Finished", "This island has no held-out tasks of its own."]
      : VERDICTS[run.verdict];
  return { title, meaning, kind: isInDoubt(run) ? "in_doubt" : run.verdict };
}

function checkBadge(run) {
  if (!run.check) return null;
  const [label, title] = CHECKS[run.check];
  return build(badge(isInDoubt(run) ? "finding" : "checked", label), ["badge", "check"], [{ title }]);
}

function statusBadges(run) {
  const { title, kind } = statusOf(run);
  return h("span.marks", badge(kind, title.toLowerCase()), checkBadge(run));
}
