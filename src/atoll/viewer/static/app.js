// The page's frame: the list of runs, the tabs, and the polling that keeps them live.

const TABS = {
  overview: ["Overview", overviewView],
  changes: ["What changed", changesView],
  failing: ["What still fails", failingView],
  episodes: ["Episodes", episodesView],
  tasks: ["Before and after", tasksView],
  compare: ["Compare", compareView],
};
const POLL_MS = 1500;

const menu = pane("nav"),
  heading = pane("header.top"),
  body = h("div"),
  trouble = h("div");
let runs = [],
  view = {};

// Says what a run is. For one island, it leads to the whole run.
function subtitle(run) {
  const whole = runs.find(({ islands }) => islands?.includes(run.name));
  const written = new Date(run.time * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
  const parts = [
    text(run.model),
    text(run.algorithm ?? ""),
    run.state === "finished" ? run.steps && count(run.steps, "step") : run.time && `last written ${written}`,
    run.islands.length && `all ${count(run.islands.length, "island")}`,
    run.island && `only island ${text(run.island.index)}, one of ${text(run.island.count)}`,
    whole && linked(link({ run: whole.name }), "see the whole run"),
  ];
  return note(parts.filter(Boolean).flatMap((part, n) => (n ? [" · ", part] : [part])));
}

function menuItem(run, current, tab) {
  const { title, kind } = statusOf(run),
    isIsland = runs.some(({ islands }) => islands?.includes(run.name));
  const figure = onlyEvaluated(run) ? fixed(run.before, 2) : run.gain != null && signed(run.gain, 2);
  return h(
    isIsland ? "a.island" : "a",
    { href: tabLink(run.name, tab), "aria-current": String(run.name === current), "data-kind": kind },
    h("b", run.name),
    h("small", h("i"), title.toLowerCase(), run.state === "finished" && figure && ` ${figure}`),
    run.check && h("small", CHECKS[run.check][0]),
  );
}

function render() {
  const now = state(),
    tab = Object.hasOwn(TABS, now.tab ?? "") ? now.tab : "overview";
  // If no run is chosen, show the latest. It then stays chosen, even once another run is written to.
  const name = now.run ?? view.name ?? (runs.find((run) => !isInsideARun(run.name)) ?? runs[0])?.name;
  if (name == null)
    return fill(body, card("No runs here yet", note("Start one with `atoll train quickstart`, and it will appear.")));
  const place = { run: name, tab, ...now };
  return visit(place, () => drawPage(place, tab));
}

function drawPage(place, tab) {
  const name = place.run,
    run = runs.find((each) => each.name === name) ?? {};
  document.title = `${name} · atoll`;
  menu.show(runs, () => byName(runs).map((each) => menuItem(each, name, tab)), name + tab);
  heading.show(
    run,
    () => [
      h("div", h(".title", h("h1", name), (run.state || run.error) && statusBadges(run)), run.state && subtitle(run)),
      h(
        ".tabs",
        Object.entries(TABS).map(([key, [label]]) =>
          // The tab that is open leads back to how it starts.
          h("a", label, { href: key === tab ? link({ run: name, tab }) : tabLink(name, key), "aria-current": String(key === tab) }),
        ),
      ),
    ],
    name + tab,
  );
  const error = tab === "compare" ? undefined : run.error; // other runs can still be compared
  if (view.name !== name || view.tab !== tab || view.error !== error) {
    view = { name, tab, error, ...(error ? { node: problem(error), update() {} } : TABS[tab][1]()) };
    fill(body, view.node);
  }
  return view.update(place, runs);
}

async function poll(last) {
  try {
    runs = await ask("runs");
    trouble.replaceChildren();
    if (JSON.stringify(runs) !== last) render();
    last = JSON.stringify(runs);
  } catch (error) {
    fill(trouble, problem(error.message));
    last = null;
  }
  if (!SHARED) setTimeout(poll, last && runs.some((run) => run.stamp == null) ? 100 : POLL_MS, last);
}

const logo = svg(
  "svg",
  { viewBox: "0 0 24 24" },
  svg("circle", { cx: 12, cy: 12, r: 9, "stroke-dasharray": "24 5 12 5 5.5 5" }),
);
document.body.append(h("aside", h(".brand", logo, "atoll"), menu), h("main", heading, trouble, body));
addEventListener("hashchange", render);
poll();
