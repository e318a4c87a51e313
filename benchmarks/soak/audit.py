"""What the record of a run must show, whatever happened to it."""

from collections import Counter

from benchmarks.soak.watch import Broken


def audit(run):
    """For a finished run that drew no task twice. Returns the ids of the tasks that it trained."""
    events, roots = run.log.live(), [episode for episode in run.episodes() if episode.split == "train"]
    steps, state = [event for event in events if event["type"] == "step"], run.latest_checkpoint().state["tasks"]
    if [event["step"] for event in steps] != [*range(1, run.latest_checkpoint().step + 1)]:
        raise Broken("a step is missing from the event log, or is there twice")

    trained = {(e.step, e.group, e.task_id) for e in roots if e.status == "ok" and not e.dropped}
    tasks = Counter(task for _, _, task in trained)
    if twice := [task for task, count in tasks.items() if count > 1]:
        raise Broken(f"trained twice: {twice[:5]}")

    # A task that went stale is drawn again, so any other end is its last.
    ended = {episode.task_id for episode in roots if episode.dropped != "stale"}
    waiting = {cursor for cursor, _ in state["pending"] + state["again"]}
    drawn = sum(state["cursors"])
    if len(ended) + len(waiting) != drawn or len(tasks) != steps[-1]["account"]["trained"]:
        raise Broken(f"lost: of {drawn} tasks, {len(ended)} ended, {len(tasks)} were trained, {len(waiting)} wait")

    if wrong := [e.id for e in roots if e.status == "ok" and e.verified != e.metadata.get("earns")]:
        raise Broken(f"a fault became a reward: {wrong[:5]}")

    hashes = {(event["step"], event["hash"]) for event in events if event["type"] == "publish"}
    if len(hashes) != len(dict(hashes)) and "islands" not in events[0]["identity"]:  # a rejoin brings the others' work
        raise Broken("a resume did not bring back the weights of its step")
    return set(tasks)
