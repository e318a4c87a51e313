// One episode: its grade, its turns, and the episodes that it delegated to.

function transcript(run, { tree: nodes, outcomes, signature }, asked) {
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
  const details = {
    step: root.step,
    environment: root.env,
    reward: root.reward,
    "verifier's reward": root.verifier_reward,
    taste: root.taste,
    "judge's score": root.judgement?.score,
    "judge's reasons": root.judgement?.reasons,
    advantage: root.advantage,
    "ran out of": outcomes.includes("limit") ? root.stop : null,
    rejected: root.rejected,
  };
  return h(
    "article.transcript",
    h(
      "header",
      h("h2", text(root.task_id)),
      outcomes.map((kind) => badge(kind)),
      root.hint && badge("hinted"),
      h("span.id", text(root.id)),
    ),
    h(
      "dl.facts",
      Object.entries(details).map(
        ([name, value]) =>
          value != null &&
          h("div", h("dt", name), h("dd", typeof value === "number" && name !== "step" ? short(value) : text(value))),
      ),
    ),
    (root.failure || root.crash) && problem(`${root.failure || root.crash}: ${root.detail}`),
    root.traceback && block("crashed", "Traceback", h("pre", text(root.traceback))),
    root.hint && block("hint", "Hint, seen when sampling and not trained on", h("pre", text(root.hint))),
    tree.length > 1 && block("tree", "Delegation tree", outline(root, view)),
    readable
      ? colourControl(usable, view)
      : root.turns.length > 0 && note("Tokens are not coloured: this model's tokenizer was not found."),
    turns(root, view),
    evidence(root, signature),
  );
}

const block = (kind, label, ...parts) => h(".block", { "data-kind": kind }, h(".label", label), parts);

const scores = (node) =>
  [
    count(node.turns.length, "turn"),
    ...["reward", "advantage"].filter((name) => node[name] != null).map((name) => `${name} ${short(node[name])}`),
  ].join(" · ");

function outline(node, view, path = []) {
  const reveal = () => {
    for (const each of [...path, node]) view.opens.get(each.id)?.();
  };
  const children = view.under(node);
  return h(
    "ul.outline",
    h(
      "li",
      h("button", { click: reveal }, text(node.prompt).slice(-90) || text(node.id)),
      h("small", scores(node)),
      children.map((child) => outline(child, view, [...path, node])),
    ),
  );
}

function turns(node, view) {
  const children = Map.groupBy(view.under(node), (child) => (node.turns[child.parent_turn] ? child.parent_turn : null));
  const delegated = (index) =>
    (children.get(index) ?? []).map((child) => {
      const label = [h("b", "Delegated: "), text(child.prompt).slice(-120), " ", h("small", scores(child))];
      const fold = folded(label, () => [
        child.failure && problem(`${child.failure}: ${child.detail}`),
        turns(child, view),
        evidence(child),
      ]);
      view.opens.set(child.id, () => {
        fold.open = true;
        fold.dispatchEvent(new Event("toggle")); // now, so that its own children exist
        fold.scrollIntoView({ block: "nearest" });
      });
      return h(".child", fold);
    });
  return [
    !node.turns.length && block("user", "Task", h("pre", text(node.prompt))),
    node.turns.map((turn, index) => [
      branchNote(node, index),
      promptBlocks(turn, node, index, view),
      replyBlock(turn, node, index, view),
      delegated(index),
    ]),
    delegated(null),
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
  const label = ({ role }) =>
    role === "tool"
      ? "Tool result"
      : role === "user" && turn.follows != null && turn.kind === "act"
        ? "Observation"
        : text(role);
  const shown = (message) =>
    block(
      label(message) === "Observation" ? "tool" : text(message.role),
      label(message),
      content(message, view),
      calls(message),
    );
  // Instructions and examples are the same in every episode.
  const start =
    turn.follows == null ? turn.messages.findLastIndex(({ role }) => role === "system" || role === "assistant") + 1 : 0;
  return [
    turn.tools.length > 0 && note(`Tools: ${turn.tools.map(text).join(", ")}`),
    start > 0 &&
      folded(h("small", `${count(start, "message")} of instructions and history`), () =>
        turn.messages.slice(0, start).map(shown),
      ),
    turn.messages.slice(start).map(shown),
  ];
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
  const values = view.mode !== "none" && turn.pieces && MEASURES[view.mode](turn, node);
  const details = [
    `turn ${index + 1}`,
    count(turn.sampled, "token"),
    turn.versions.length && `version ${turn.versions.join(", ")}`,
    turn.reward && `reward ${short(turn.reward)}`,
  ];
  const label = [
    turn.kind === "summary" ? "Summary, for compaction" : "Model",
    h("small", details.filter(Boolean).join(" · ")),
    turn.finish === "length" && badge("limit", "cut off"),
    !turn.used && badge("aborted", "not used"),
  ];
  const body = values ? tokens(turn, node, values, view) : content(turn.reply ?? { content: turn.text }, view);
  return block(turn.kind === "summary" ? "summary" : "model", label, body, calls(turn.reply));
}

function evidence({ info, metadata }, signature) {
  const entries = (values) =>
    Object.entries(values).map(([name, value]) => h("div", h("span", words(name)), h("pre", text(value))));
  const { evidence: sealed, ...rest } = info ?? {},
    proof = sealed?.signature ? { ...rest, ...sealed } : (info ?? {});
  const seal =
    signature && badge(signature.ok ? "solved" : signature.ok === false ? "failed" : "limit", signature.detail);
  return [
    (seal || Object.keys(proof).length > 0) && block("evidence", ["Verifier", seal], h(".call", entries(proof))),
    Object.keys(metadata ?? {}).length > 0 && block("evidence", "Attached by the agent", h(".call", entries(metadata))),
  ];
}
