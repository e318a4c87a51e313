// The page gets its data from the server. A shared file has the data embedded instead.

const SHARED = JSON.parse(document.getElementById("shared").textContent);

async function ask(what, query = {}) {
  if (SHARED) return fromFile(what, query);
  const response = await fetch(`${what}?${params(query)}`).catch(() => {
    throw new Error("The viewer is not answering. Is `atoll view` still running?");
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

// A run's overview is asked for again only when the run has changed.
const overviews = new Map();
function overviewOf(run, runs) {
  const stamp = runs.find(({ name }) => name === run)?.stamp;
  if (stamp == null || overviews.get(run)?.stamp !== stamp) {
    const answer = ask("run", { run });
    answer.catch(() => overviews.delete(run));
    overviews.set(run, { stamp, answer });
  }
  return overviews.get(run).answer;
}

function fromFile(what, query) {
  const own = query.run === SHARED.runs[0].name;
  if (what === "runs") return SHARED.runs;
  if (what === "pairs") return own || query.run === SHARED.runs[0].islands[0] ? SHARED.pairs : { tasks: [] };
  if (what === "episodes") return { ...listFromFile(rowsInFile(query.run), query), problems: SHARED.problems };
  if (own && (what === "changes" || what === "unsolved")) return SHARED[what];
  if (own && what === "breakdown")
    return SHARED.breakdowns.find(({ breakdown }) => breakdown?.column === query.column) ?? SHARED.breakdowns[0];
  if (["changes", "unsolved", "breakdown"].includes(what)) throw new Error("This file has this only for the whole run.");
  if (what === "group") return groupFromFile(SHARED.rows, query);
  const found = SHARED[what][what === "run" ? query.run : query.at];
  if (!found) throw new Error(`That ${what} is not in this file.`);
  return found;
}

// The file has a sample of the whole run. Island 0 wrote the episodes that are not under `islands/`.
function rowsInFile(run) {
  const whole = SHARED.runs[0].name,
    writer = ({ file }) => `${whole}/${file.match(/^islands\/[^/]+/)?.[0] ?? "islands/0"}`;
  return SHARED.rows.filter((row) => run === whole || run === writer(row));
}

const imageAddress = (run, hash) => (SHARED ? SHARED.images[hash] : `image?${params({ run, hash })}`);

// A pane shows the answer to a request. Only the latest request's answer is drawn, and only if it has changed.
// `key` is whatever else decides how it is drawn, such as the colouring.
function pane(spec) {
  const node = h(spec, { "data-pane": "" });
  let latest = 0,
    shown = {};
  node.show = async (request, draw, key = "") => {
    const mine = ++latest;
    try {
      const answer = await request,
        now = { answer: JSON.stringify(answer), key, address };
      if (mine !== latest) return;
      // A new answer at the same address is only a later look at the same thing.
      const isNewSubject = Boolean(shown.address) && now.address !== shown.address && now.answer !== shown.answer;
      if (!shown.address || now.answer !== shown.answer || key !== shown.key) redraw(node, draw(answer), isNewSubject);
      shown = now;
      return answer;
    } catch (error) {
      if (mine === latest) (fill(node, problem(error.message)), (shown = {}));
    }
  };
  return node;
}
