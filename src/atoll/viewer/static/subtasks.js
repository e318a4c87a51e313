// The episodes that an episode delegated to: their labels, the outline of their tree, and their folded transcripts.

const LABEL_LENGTH = 90; // characters of a sub-task
const LABEL_LEAD = 30; // of those come before the place where it differs from its siblings

// An episode's `prompt` is only the end of its sub-task, so the whole is taken from its first turn.
function subtaskOf({ prompt, turns }) {
  const asked = turns[0]?.messages?.findLast(({ role }) => role === "user")?.content,
    whole = Array.isArray(asked) ? asked.map((part) => part?.text ?? "").join(" ") : text(asked);
  return [...(whole.includes(prompt) ? whole : text(prompt)).replace(/\s+/g, " ").trim()];
}

// Returns a label for each of the siblings: the part of its sub-task where that differs from the one most like it.
function siblingLabels(siblings) {
  const tasks = siblings.map(subtaskOf);
  const firstDifference = (one, other) => {
    const found = one.findIndex((character, index) => character !== other[index]);
    return found < 0 && other.length > one.length ? one.length : found;
  };
  return tasks.map((task) => {
    const differs = Math.max(...tasks.map((other) => firstDifference(task, other))),
      isNearStart = task.length <= LABEL_LENGTH || differs < LABEL_LENGTH - LABEL_LEAD,
      start = isNearStart ? 0 : Math.min(differs - LABEL_LEAD, task.length - LABEL_LENGTH),
      end = start + LABEL_LENGTH;
    return `${start ? "…" : ""}${task.slice(start, end).join("")}${end < task.length ? "…" : ""}`;
  });
}

// Gives each episode below `node` a `label`, and a `number` such as "2.1" that no other has.
function nameSubtasks(node, under) {
  const children = under(node),
    labels = siblingLabels(children);
  children.forEach((child, index) => {
    Object.assign(child, { label: labels[index], number: `${node.number ? `${node.number}.` : ""}${index + 1}` });
    nameSubtasks(child, under);
  });
}

function scoresOf(node) {
  const advantage = node.not_trained ? null : node.advantage;
  const parts = [
    count(node.turns.length, "turn"),
    node.reward != null && `reward ${short(node.reward)}`,
    advantage != null && `advantage ${short(advantage)}`,
  ];
  return [h("small", parts.filter(Boolean).join(" · ")), node.limits.map((limit) => badge("limit", LIMIT_LABELS[limit]))];
}

function outline(node, view, path = []) {
  const reveal = () => {
    for (const each of [...path, node]) view.opens.get(each.id)?.();
  };
  return h(
    "ul.outline",
    h(
      "li",
      node.number ? h("button", { click: reveal }, h("b", node.number), " ", node.label) : h("b", "The whole task "),
      scoresOf(node),
      view.under(node).map((child) => outline(child, view, [...path, node])),
    ),
  );
}

function subtask(child, view) {
  const label = [h("b", `Sub-task ${child.number}: `), child.label, " ", scoresOf(child)];
  const fold = folded(label, () => [
    child.failure && problem(`${child.failure}: ${child.detail}`),
    turns(child, view),
    explanation(child),
  ]);
  view.opens.set(child.id, () => {
    fold.open = true;
    fold.dispatchEvent(new Event("toggle")); // now, so that its own children exist
    fold.scrollIntoView({ block: "nearest" });
  });
  return h(".child", fold);
}
