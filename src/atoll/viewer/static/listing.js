// In a shared file, these answer the episode list's requests as viewer/episodes.py does on the server.

const PAGE = 50;
const MAX_DOTS = 16;

function matches(row, query) {
  const inRange = (value, low, high) =>
    (!low || (value != null && value >= +low)) && (!high || (value != null && value <= +high));
  const answer = (isSo) => (isSo ? "yes" : "no");
  const tests = {
    split: (split) => row.split === split,
    file: (file) => row.file === file,
    env: (env) => row.env === env,
    counted: () => row.counted,
    unseen: () => row.unseen,
    task: (task) => row.task === task || row.prompt.toLowerCase().includes(task.toLowerCase()),
    tasks: (list) => JSON.parse(list).includes(row.task),
    ids: (list) => tests.own() && JSON.parse(list).includes(row.id),
    own: () => !row.file.startsWith("islands/"),
    figure: (name) => tests.own() && SHARED.figures[name]?.includes(row.id),
    group: (group) => row.group === group,
    outcome: (outcome) => [...row.outcomes, ...row.limits].includes(outcome),
    hinted: (wanted) => answer(row.hinted) === wanted,
    delegated: (wanted) => answer(row.children) === wanted,
    judged: (wanted) => row.judged === wanted,
    text: () => row.match,
  };
  return (
    inRange(row.step, query.first, query.last) &&
    inRange(row.reward, query.least, query.most) &&
    Object.entries(tests).every(([name, passes]) => !query[name] || passes(query[name]))
  );
}

function meanOf(values) {
  const known = values.filter((value) => value != null);
  return known.length ? known.reduce((sum, value) => sum + value, 0) / known.length : null;
}

function meansOf(rows, byStep) {
  const parts = byStep ? [...Map.groupBy(rows, (row) => row.file).values()] : [rows];
  const mean = (read) => meanOf(parts.map((part) => meanOf(part.map(read))));
  return {
    reward: mean((row) => row.reward),
    verified: mean((row) => row.verified),
    score: mean((row) => row.score),
    taste: mean((row) => row.taste),
    solved: mean((row) => row.outcomes[0] === "solved"),
  };
}

const groupKey = (row) => JSON.stringify([row.file, row.group]);

function withMatches(rows, query) {
  const search = searchOf(query);
  return rows.map(({ passages, ...row }) => ({ ...row, match: search && firstMatch(search, passages) }));
}

function listFromFile(sample, query) {
  const rows = withMatches(sample, query).filter((row) => matches(row, query));
  const page = (entries) => entries.slice(PAGE * (query.page ?? 0)).slice(0, PAGE);
  const answer = { count: rows.length, unread: 0, means: meansOf(rows, query.counted) };
  if (!query.by) return { ...answer, rows: page(rows) };
  const members = Map.groupBy(sample, groupKey);
  const groups = [...Map.groupBy(rows, groupKey)].map(([key, matching]) => ({
    ...matching[0],
    matching: matching.length,
    dots: members.get(key).slice(0, MAX_DOTS).map((row) => row.outcomes[0]),
    reward: meanOf(members.get(key).map((row) => row.reward)),
  }));
  return { ...answer, rows: page(groups), groups: groups.length };
}

function groupFromFile(sample, query) {
  const chosen = sample.find((row) => row.at === query.at);
  if (!chosen) throw new Error("That episode is not in this file.");
  const members = sample.filter((row) => groupKey(row) === groupKey(chosen));
  return {
    size: chosen.size,
    means: meansOf(members),
    rollouts: withMatches(members, query).map((row) => ({ ...row, matches: matches(row, query) })),
  };
}
