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

function fromFile(what, query) {
  const own = query.run === SHARED.runs[0].name;
  if (what === "runs") return SHARED.runs;
  if (what === "pairs") return own ? SHARED.pairs : { tasks: [] };
  if (what === "episodes") return { ...listFromFile(own ? SHARED.rows : [], query), problems: own ? SHARED.problems : [] };
  if (what === "group") return groupFromFile(SHARED.rows, query);
  const found = SHARED[what][what === "run" ? query.run : query.at];
  if (!found) throw new Error(`That ${what} is not in this file.`);
  return found;
}

const imageAddress = (run, hash) => (SHARED ? SHARED.images[hash] : `image?${params({ run, hash })}`);

// A pane shows the answer to a request. Only the latest request's answer is drawn, and only if it has changed.
function pane(spec) {
  const node = h(spec);
  let latest = 0,
    shown;
  node.show = async (request, draw, key = "") => {
    const mine = ++latest;
    try {
      const answer = await request,
        now = key + JSON.stringify(answer);
      if (mine !== latest) return;
      if (now !== shown) fill(node, draw(answer));
      shown = now;
      return answer;
    } catch (error) {
      if (mine === latest) (fill(node, problem(error.message)), (shown = null));
    }
  };
  return node;
}
