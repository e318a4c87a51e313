// One episode: its turns, the episodes that it delegated to, and then what explains its reward.

const SHORT_FACT = 60; // characters of what a grader wanted or found that fit at the top

function transcript(run, { tree: nodes, outcomes, judged, signature }, asked) {
  const tree = nodes.map((node) => ({ ...node, varies: node.turns.some((turn) => turn.advantages) })),
    [root] = tree;
  const values = (name) => tree.flatMap((node) => node.turns.flatMap((turn) => MEASURES[name](turn, node) || []));
  const readable = tree.some((node) => node.turns.some((turn) => turn.pieces));
  const usable = readable ? Object.keys(MEASURES).filter((name) => values(name).length) : [];
  const mode =
    asked === "none" || usable.includes(asked) ? asked : usable.includes("probability") ? "probability" : "none";
  const reach = mode === "none" ? 1 : values(mode).reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1;
  const children = Map.groupBy(tree, (node) => node.parent);
  const view = { run, mode, reach, under: (node) => children.get(node.id) ?? [], opens: new Map() };
  nameSubtasks(root, view.under);
  const why = explanation(root, signature);
  return h(
    "article.transcript",
    h(
      "header",
      h("h2", text(root.task_id)),
      badges({ outcomes, judged, limits: root.limits, hinted: root.hint != null }),
      h("span.id", text(root.id)),
    ),
    mainFacts(root, why),
    (root.failure || root.crash) && problem(`${root.failure || root.crash}: ${root.detail}`),
    root.traceback && block("crashed", "Traceback", h("pre", text(root.traceback))),
    root.not_trained && block("untrained", "Not trained on", h("p", text(root.not_trained))),
    followupProblems(root),
    root.hint && block("hint", "Hint, seen when sampling and not trained on", h("pre", text(root.hint))),
    tree.length > 1 && block("tree", "Sub-tasks that it delegated", outline(root, view)),
    readable
      ? colourControl(usable, view)
      : root.turns.length > 0 && note("Tokens are not coloured: this model's tokenizer was not found."),
    turns(root, view),
    why,
  );
}

const block = (kind, label, ...parts) => h(".block", { "data-kind": kind }, h(".label", label), parts);

function mainFacts(root, why) {
  const { expected, found } = root.info ?? {},
    fits = [expected, found].every((each) => each != null && text(each).length <= SHORT_FACT);
  const number = (value) => (value == null ? null : short(value));
  const facts = {
    step: text(root.step),
    environment: text(root.env),
    "the grader wanted": fits ? h("code", text(expected)) : null,
    "and found": fits ? h("code", text(found) || "nothing") : null,
    "reward before taste": number(root.verifier_reward),
    "taste, from 0 to 1": number(root.taste),
    reward: number(root.reward),
    advantage: root.not_trained ? null : number(root.advantage),
  };
  const showWhy = () => (why.scrollIntoView(), why.focus({ preventScroll: true }));
  return h(
    "dl.facts",
    Object.entries(facts).map(([name, value]) => value != null && h("div", h("dt", name), h("dd", value))),
    root.reward != null && why.firstChild && h("div.why", h("button.action", { click: showWhy }, "Why this reward?")),
  );
}

function turns(node, view) {
  const children = Map.groupBy(view.under(node), (child) => (node.turns[child.parent_turn] ? child.parent_turn : null));
  const delegated = (index) => (children.get(index) ?? []).map((child) => subtask(child, view));
  const unseen = (message) => [
    message.role === "tool" ? "Tool result" : "Observation",
    h("small", "The episode ended here, so the model never saw this."),
  ];
  return [
    !node.turns.length && block("user", "Task", h("pre", text(node.prompt))),
    node.turns.map((turn, index) => [
      branchNote(node, index),
      promptBlocks(turn, node, index, view),
      replyBlock(turn, node, index, view),
      delegated(index),
    ]),
    delegated(null),
    (node.last_observations ?? []).map((message) => block("tool", unseen(message), content(message, view))),
  ];
}

// Marks a turn whose context does not simply continue from the turn above.
function branchNote({ turns }, index) {
  const turn = turns[index],
    before = turns[index - 1];
  if (before?.kind === "summary")
    return h(
      ".seam",
      `Compacted: the context goes from ${before.read + before.sampled} to ${count(turn.read, "token")}`,
    );
  if (!before || !turn.reply || turn.follows === index - 1) return null;
  return h(".seam", turn.follows == null ? "A new conversation" : `Goes on from turn ${turn.follows + 1}`);
}

function promptBlocks(turn, node, index, view) {
  if (turn.prompt != null)
    return block(
      "user",
      turn.extends ? "Then, as the model read it" : "Prompt, as the model read it",
      h("pre", turn.prompt),
    );
  if (!turn.reply)
    return index
      ? note(`What it was told is stored as tokens only: ${turn.read} in all.`)
      : block("user", "Task", h("pre", text(node.prompt)));
  const earlier = node.turns.slice(0, index),
    replies = new Set(turn.follows == null ? earlier.map(({ reply }) => sameness(reply)) : []);
  // A rewritten history has the last observation after a reply that was kept.
  const answersAReply = (place) =>
    turn.follows == null ? place > 0 && replies.has(sameness(turn.messages[place - 1])) : turn.kind === "act";
  const shown = (place) => {
    const message = turn.messages[place],
      isObservation = message.role === "tool" || (message.role === "user" && answersAReply(place)),
      label = message.role === "tool" ? "Tool result" : isObservation ? "Observation" : text(message.role);
    return block(isObservation ? "tool" : text(message.role), label, content(message, view), calls(message));
  };
  const what = index ? "from earlier, repeated in this prompt" : "of instructions and examples";
  return [
    turn.tools.length > 0 && note(`Tools: ${turn.tools.map(text).join(", ")}`),
    stretches(familiarMessages(turn, earlier)).map(({ value: isFamiliar, places }) =>
      isFamiliar ? folded(h("small", `${count(places.length, "message")} ${what}`), () => places.map(shown)) : places.map(shown),
    ),
  ];
}

const sameness = (message) =>
  JSON.stringify([message?.role, message?.content || "", message?.tool_calls?.map((call) => call.function)]);

// Returns for each of a turn's messages whether it is folded away. What is new to the reader, as a summary is, is not.
function familiarMessages({ follows, messages }, earlier) {
  if (follows != null) return messages.map(() => false);
  if (!earlier.length) {
    // Instructions and examples are the same in every episode.
    const last = messages.findLastIndex(({ role }) => role === "system" || role === "assistant");
    return messages.map((_, place) => place <= last);
  }
  const seen = new Set(earlier.flatMap((turn) => [...(turn.messages ?? []), turn.reply]).map(sameness));
  return messages.map((message, place) => place < messages.length - 1 && seen.has(sameness(message)));
}

// Groups the places in a list into stretches of equal values.
function stretches(values) {
  const found = [];
  values.forEach((value, place) => {
    if (found.at(-1)?.value !== value) found.push({ value, places: [] });
    found.at(-1).places.push(place);
  });
  return found;
}

function content({ content, reasoning_content: reasoning }, { run }) {
  const part = (each) => (each?.type === "image" ? picture(run, each.image) : h("pre", text(each?.text ?? each)));
  return [
    reasoning ? h("pre.reasoning", text(reasoning)) : null,
    (Array.isArray(content) ? content : content ? [content] : []).map(part),
  ];
}

function picture(run, image) {
  const { hash, width, height } = image ?? {},
    src = imageAddress(run, hash),
    missing = note("An image that is not stored here.");
  return src
    ? h(
        "img",
        { src, width, height, alt: `An image of ${width} × ${height} pixels`, loading: "lazy" },
        {
          error: (event) => event.target.replaceWith(missing),
          click: (event) => event.target.classList.toggle("large"),
        },
      )
    : missing;
}

function calls(message) {
  const entries = (given) => (given && typeof given === "object" ? Object.entries(given) : [["", given]]);
  return (message?.tool_calls ?? []).map(({ function: call }) =>
    h(
      ".call",
      h("b", text(call?.name)),
      entries(call?.arguments).map(([name, value]) => h("div", h("span", name), h("pre", text(value)))),
    ),
  );
}

function replyBlock(turn, node, index, view) {
  const details = [
    `turn ${index + 1}`,
    count(turn.sampled, "token"),
    turn.versions.length && `policy version ${turn.versions.join(", ")}`,
    turn.reward && `reward ${short(turn.reward)}`,
  ];
  const label = [
    turn.kind === "summary" ? "Summary, for compaction" : "Model",
    h("small", details.filter(Boolean).join(" · ")),
    turn.finish === "length" && badge("limit", "cut off"),
    turn.bad_call && badge("failed", "has a tool call that could not be run"),
    (turn.not_trained || node.not_trained) && badge("untrained", "not trained"),
    turn.not_trained && h("small", text(turn.not_trained)),
  ];
  const hasTokens = view.mode !== "none" && turn.pieces;
  const body = hasTokens ? tokens(turn, node, view) : content(turn.reply ?? { content: turn.text }, view);
  return block(turn.kind === "summary" ? "summary" : "model", label, body, calls(turn.reply));
}
