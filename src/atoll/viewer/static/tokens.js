// Sampled tokens, coloured by their advantage, value or probability.

// Each measure returns a turn's value for every sampled token, or nothing if the turn lacks it.
const MEASURES = {
  advantage: (turn, node) =>
    !turn.not_trained &&
    !node.not_trained &&
    (turn.advantages ?? (node.advantage != null && !node.varies && Array(turn.sampled).fill(node.advantage))),
  value: (turn) => turn.values,
  probability: (turn) => turn.logprobs?.length && turn.logprobs.map((logprob) => Math.exp(logprob ?? -Infinity)),
};

const MEANINGS = {
  advantage: "Training makes tokens above 0 more likely.",
  value: "This is the reward that the critic expected at each token.",
  probability: "This is the chance that each token had of being sampled.",
};
// Each key gives the place of the token to go to, from that of the chosen one and of the last.
const TOKEN_KEYS = {
  ArrowLeft: (now) => now - 1,
  ArrowRight: (now) => now + 1,
  Home: () => 0,
  End: (_, last) => last,
};

function shade(value, { mode, reach }) {
  const strength = mode === "probability" ? 1 - value : Math.abs(value) / reach;
  const colour = mode === "probability" ? "--unsure" : value < 0 ? "--down" : "--up";
  return `color-mix(in srgb, var(${colour}) ${Math.round(55 * strength)}%, transparent)`;
}

function colourControl(usable, view) {
  const { mode, reach } = view,
    ends = mode === "probability" ? [1, 0.5, 0] : [-reach, 0, reach];
  return h(
    ".colours",
    "Colour by",
    h(
      ".choices",
      [...Object.keys(MEASURES), "none"].map((name) =>
        h("button", name, {
          "aria-pressed": String(name === mode),
          disabled: name !== "none" && !usable.includes(name) && "",
          click: () => go({ colour: name }),
        }),
      ),
    ),
    mode !== "none" &&
      h(
        "span.scale",
        short(ends[0]),
        h("i", { style: { background: `linear-gradient(90deg, ${ends.map((end) => shade(end, view))})` } }),
        short(ends[2]),
      ),
    mode !== "none" && h("span", `${MEANINGS[mode]} For a token's numbers, click it, or use the arrow keys in a reply.`),
  );
}

// Tokens that make one character together are shown as one, with the mean of their values.
function tokens(turn, node, view) {
  const measured = Object.entries(MEASURES)
    .map(([name, read]) => [name, read(turn, node)])
    .filter(([, each]) => each);
  const values = MEASURES[view.mode](turn, node),
    isUntrained = turn.not_trained || node.not_trained;
  let start = 0;
  const spans = turn.pieces.flatMap((piece, index) => {
    if (!piece) return [];
    const from = start,
      own = (each) => each.slice(from, index + 1);
    start = index + 1;
    const numbers = measured.map(([name, each]) => `${name} ${own(each).map(short).join(", ")}`),
      style = values ? { background: shade(own(values).reduce((a, b) => a + b, 0) / (start - from), view) } : {};
    return h("span", { title: [...numbers, ...(isUntrained ? ["not trained"] : [])].join("\n"), style }, piece);
  });
  return withChoice(h(isUntrained && view.mode === "advantage" ? "pre.tokens.untrained" : "pre.tokens", spans), spans);
}

// Lets a click or the keyboard choose one of a reply's tokens. Returns the reply, and a line with that token's numbers.
function withChoice(reply, spans) {
  const numbers = h("output.token-numbers");
  let chosen = -1;
  function choose(place) {
    if (!spans[place]) return;
    spans[chosen]?.classList.remove("chosen");
    const token = spans[(chosen = place)];
    token.classList.add("chosen");
    fill(numbers, h("code", JSON.stringify(token.textContent)), token.title.split("\n").map((line) => ` · ${line}`));
  }
  function keydown(event) {
    if (!Object.hasOwn(TOKEN_KEYS, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    choose(TOKEN_KEYS[event.key](chosen, spans.length - 1));
    spans[chosen]?.scrollIntoView({ block: "nearest" });
  }
  const click = ({ target }) => choose(spans.indexOf(target)),
    focus = () => chosen < 0 && reply.matches(":focus-visible") && choose(0);
  const label = "A reply. The arrow keys go through its tokens";
  return [build(reply, [], [{ tabindex: 0, role: "group", "aria-label": label, click, keydown, focus }]), numbers];
}
