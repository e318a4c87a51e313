// A group is the rollouts of one task that were sampled together. Here are its entry in a list, and its table.

function groupRow(group) {
  const some = group.matching < group.size;
  return h(
    "button.row",
    { "data-group": groupKey(group), click: () => go({ at: group.at }) },
    h("small", `${stepLabel(group)} · ${text(group.task)}`),
    h("span.marks", h("small", "mean"), h("b", short(group.reward))),
    h("span.line", text(group.prompt)),
    h(
      "span.line",
      h("span.dots", { "aria-hidden": "true" }, group.dots.map((kind) => h("i", { "data-kind": kind }))),
      " ",
      h("small", some ? `${group.matching} of ${count(group.size, "rollout")} listed` : count(group.size, "rollout")),
    ),
  );
}

function groupCard({ size, means, rollouts }) {
  const [first] = rollouts,
    hasAdvantages = rollouts.some(({ advantage }) => advantage != null),
    reach = Math.max(...rollouts.map(({ advantage }) => Math.abs(advantage ?? 0))) || 1;
  const bar = (advantage) =>
    h("span.signed-bar", h(advantage < 0 ? "i.below" : "i", { style: { "--share": advantage / reach } }));
  const advantageCell = ({ advantage, not_trained: notTrained }) => [
    advantage != null && h("span.advantage", signed(advantage, 2)),
    notTrained || advantage == null ? h("small", "not trained") : bar(advantage),
  ];
  const row = (rollout) =>
    h(
      "tr",
      { "data-at": rollout.at, "data-listed": String(Boolean(rollout.matches)), click: () => go({ at: rollout.at }) },
      h("td", h("button", { "aria-label": `Open rollout ${rollout.number}` }, rollout.number)),
      h("td.said", h("div", replyLines(rollout), h("span.marks", badges(rollout)))),
      h("td", h("b", short(rollout.reward))),
      hasAdvantages && h("td", advantageCell(rollout)),
    );
  const where = SHARED ? "are in this file" : "are shown here";
  const heads = ["No.", "Replies", "Reward", ...(hasAdvantages ? ["Advantage"] : [])];
  return h(
    "section.card.group",
    h(
      "header",
      h("h2", `${count(size, "rollout")} of ${text(first.task)}`),
      h("span.note", `${stepLabel(first)} · ${describeMeans(means)}`),
    ),
    h("p.prompt", text(first.prompt)),
    rollouts.length < size && note(`Only ${rollouts.length} of them ${where}.`),
    h(".scroll", h("table", h("thead", h("tr", heads.map((head) => h("th", head)))), h("tbody", rollouts.map(row)))),
    rollouts.some(({ matches }) => !matches) && note("Rollouts with a grey reply do not pass the filters."),
  );
}

function replyLines({ replies, skipped, match }) {
  const lines = replies.map((reply) => h("code", text(reply) || "(an empty reply)"));
  if (skipped) lines.splice(-1, 0, h("small", `… ${skipped} more …`));
  return h(".replies", lines, match && matchLine(match));
}
