// Sampled tokens, coloured by their advantage, value or probability.

// Each measure returns a turn's value for every sampled token, or nothing if the turn lacks it.
const MEASURES = {
  advantage: (turn, node) =>
    turn.advantages ??
    (node.advantage != null && !node.varies && turn.used && Array(turn.sampled).fill(node.advantage)),
  value: (turn) => turn.values,
  probability: (turn) => turn.logprobs?.length && turn.logprobs.map((logprob) => Math.exp(logprob ?? -Infinity)),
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
  );
}

// Tokens that make one character together are shown as one, with the mean of their values.
function tokens(turn, node, values, view) {
  const all = Object.entries(MEASURES)
    .map(([name, read]) => [name, read(turn, node)])
    .filter(([, each]) => each);
  let start = 0;
  return h(
    "pre.tokens",
    turn.pieces.map((piece, index) => {
      if (!piece) return null;
      const from = start,
        own = (each) => each.slice(from, index + 1);
      start = index + 1;
      const title = all.map(([name, each]) => `${name} ${own(each).map(short).join(", ")}`).join("\n");
      return h(
        "span",
        { title, style: { background: shade(own(values).reduce((a, b) => a + b, 0) / (start - from), view) } },
        piece,
      );
    }),
  );
}
