import copy
import json
import threading
from concurrent.futures import wait
from functools import partial

import pytest
import torch

from atoll.core.errors import RunError, UserError
from atoll.islands import rounds, syncer
from atoll.islands.diloco import GaveUp
from tests.support.islands import Ended, Toy, until

STEPS = 12
AT_ONCE = {"delay": 0, "mix": 0}


class Marker:
    """Each step adds 1 to an entry of its own, so the weights show how often it was counted."""

    def __init__(self, sea, index, steps=STEPS, saved=None, folder="first"):
        self.index, blank = index, torch.zeros(8, 40)
        self.models = {"actor": Toy(a=blank, b=blank), "critic": Toy(c=blank)}
        self.sync = sea.join(index, self.models, steps, folder_id=folder, has_trained=bool(saved))
        self.step, weights, self._saved = saved or (0, {}, None)
        for name, part in weights.items():
            self.models[name].write(part)
        self._started, self.landed = False, []

    def go(self, end=99):
        if not self._started:
            self._started = True
            self.sync.start(self.step, self._saved)
        while self.step < min(end, self.sync.steps) and not self.sync.should_stop(self.step):
            for model in self.models.values():
                for tensor in model.weights.values():
                    tensor[self.index, self.step] += 1
            self.step += 1
            self.landed += self.sync.after_step(self.step, 10)["landed"]

    def finish(self):
        self.go()
        self.facts = self.sync.finish(self.step)
        self.sync.close()
        return self.weights

    @property
    def weights(self):
        return torch.stack([tensor for model in self.models.values() for tensor in model.weights.values()])

    def save(self, folder):
        self.sync.save(folder)
        return self.step, copy.deepcopy({name: model.weights for name, model in self.models.items()}), folder


def each_once(weights, count=2, steps=STEPS):
    return (weights[:, :count, :steps] == 1 / count).all() and weights.count_nonzero() == 3 * count * steps


def one_round(sea, ends, tokens):
    def island(index):
        sync = sea.join(index, {"actor": (model := Toy(w=[1, 2]))}, 1)
        sync.start(0, None)
        model.write({"w": torch.tensor(ends[index])})
        sync.after_step(1, tokens[index])
        sync.finish(1)
        return model.weights["w"].tolist()

    return sea.together(*(partial(island, index) for index in range(len(ends))))


def test_the_outer_step_and_its_weights(seas):
    ends = [0.8, 2.2], [0.6, 2.0]
    first, second = one_round(seas(outer_lr=0.7, outer_momentum=0.9), ends, [5, 5])
    assert first == second == pytest.approx([0.601, 2.133])
    assert one_round(seas(), ends, [1, 3])[0] == pytest.approx([0.62, 2.02])  # by tokens² / steps
    assert one_round(seas(), ends, [0, 0])[0] == pytest.approx([0.7, 2.1])


def test_training_goes_on_while_a_fragment_travels_and_the_next_delta_is_from_the_unmixed_weights(seas):
    sea = seas(interval=2, delay=1, mix=0.25)
    models = [Toy(w=[0.0]), Toy(w=[0.0])]
    syncs = [sea.join(index, {"actor": model}, 4) for index, model in enumerate(models)]

    def step(index, number):
        models[index].weights["w"] += 1 + 2 * index
        return syncs[index].after_step(number, 1)

    for index, sync in enumerate(syncs):  # one after the other, so sending cannot have waited for the round
        sync.start(0, None)
        assert not step(index, 1)["landed"] and not step(index, 2)["landed"]
    sea.together(partial(step, 0, 3), partial(step, 1, 3))
    assert [model.weights["w"].item() for model in models] == [0.25 * 3 + 0.75 * 4, 0.25 * 9 + 0.75 * 4]
    step(0, 4), step(1, 4)
    sea.together(*(partial(sync.finish, 4) for sync in syncs))
    assert [model.weights["w"].item() for model in models] == [6.5, 6.5]


@pytest.mark.parametrize("transport", ["bf16", "int4"])
def test_rounding_is_fed_back_both_ways(seas, transport):
    sea, drift = seas(count=1, interval=1, transport=transport, **AT_ONCE), torch.tensor([1.0, 0.02, 0.3, 1.003])
    sync = sea.join(0, {"actor": (model := Toy(w=torch.zeros(4)))}, 40)
    sync.start(0, None)
    for step in range(1, 41):
        model.weights["w"] += drift
        sync.after_step(step, 1)
    sync.finish(40)
    # Alone, a round would take 0.02 for 0 in four bits, and 1.003 for 1 in bf16.
    assert (model.weights["w"] - 40 * drift).abs().max() < (0.16 if transport == "int4" else 0.01)
    stored = sea.syncer.rounds["actor-0"]._load_tensors()
    assert len({name.split("/")[0] for name in stored if "/" in name}) == rounds.KEPT_UPDATES


def test_weights_that_do_not_move_keep_every_bit(seas):
    sea, start = seas(count=1, interval=2, transport="int4", outer_momentum=0.5), torch.tensor([-0.0, 0.0, 1 / 3])
    sync = sea.join(0, {"actor": (model := Toy(w=start))}, 6)
    sync.start(0, None)
    for step in range(1, 7):
        sync.after_step(step, 1)
    sync.finish(6)
    assert model.weights["w"].numpy().tobytes() == start.numpy().tobytes()


@pytest.mark.parametrize(("saved_at", "killed_at"), [(0, 5), (2, 8), (3, 4), (4, 5)])
def test_each_step_counts_once_when_an_island_goes_back_to_an_old_checkpoint(seas, tmp_path, saved_at, killed_at):
    sea = seas(interval=4, **AT_ONCE)
    steady, doomed = sea.pool.submit(Marker(sea, 0).finish), Marker(sea, 1)
    doomed.go(saved_at)
    saved = doomed.save(tmp_path / "saved") if saved_at else None
    doomed.go(killed_at)
    doomed.sync.close()
    assert each_once(Marker(sea, 1, saved=saved).finish()) and each_once(steady.result())


def test_each_step_counts_once_when_the_syncer_dies_with_a_round_open_or_just_stored(seas):
    sea = seas(interval=4, **AT_ONCE)
    ahead, behind = sea.pool.submit(Marker(sea, 0).finish), Marker(sea, 1)
    for step in (3, 7):
        behind.go(step)
        until(lambda: sea.syncer.pending["critic-0"])
        sea.kill()
        sea.start()
    behind.go(8)
    sea.kill()
    sea.start()
    assert each_once(behind.finish()) and each_once(ahead.result())
    assert behind.facts["rounds"] == {"actor-0": 3, "actor-1": 4, "critic-0": 3}


@pytest.mark.parametrize("counted", [True, False])
def test_a_checkpoint_with_a_fragment_in_flight_loses_nothing(seas, tmp_path, counted):
    sea = seas(interval=4, outer_momentum=0.5)
    unbroken, _ = sea.together(Marker(sea, 0).finish, Marker(sea, 1).finish)
    sea = seas(interval=4, outer_momentum=0.5)
    other, first = Marker(sea, 0), Marker(sea, 1)
    sea.together(partial(other.go, 4 if counted else 3), partial(first.go, 4))
    if counted:
        until(lambda: all(sea.syncer.rounds[name].counted(1) == 4 for name in ("actor-0", "critic-0")))
    saved = first.save(tmp_path / "saved")
    first.sync.close()
    assert all(map(unbroken.equal, sea.together(other.finish, Marker(sea, 1, saved=saved).finish)))


def test_a_wait_can_be_interrupted_and_a_missing_island_is_named(seas):
    sea = seas(count=3, interval=1, **AT_ONCE)
    waiting, hasty = Marker(sea, 0), Marker(sea, 1)
    future = sea.pool.submit(waiting.go)
    hasty.go(0)
    hasty.sync.settings = hasty.sync.settings.model_copy(update={"timeout": 0.2})
    with pytest.raises(RunError, match="round 1 of actor-0 has no quorum: nothing was heard from island 2"):
        hasty.go()
    waiting.sync.interrupted = True
    with pytest.raises(Ended):
        future.result()


def test_a_syncer_that_is_gone_is_named(seas):
    sea = seas()
    sea.kill()
    sea.listener.close()
    with pytest.raises(RunError, match=f"the syncer at {sea.url} gave no answer"):
        sea.join(0, {"actor": Toy(w=[1])}, 1, timeout=0.2)


def test_a_stale_contribution_is_refused_and_a_late_island_catches_up(seas):
    sea = seas(count=3, quorum=1, grace=0, interval=1, transport="int4", **AT_ONCE)
    fast, slow = Marker(sea, 0), Marker(sea, 1)
    slow.go(0)
    fast.go(rounds.MAX_STALENESS + 1)
    slow.go(1)
    assert {each["outcome"] for each in slow.landed} == {"refused"} and slow.weights.equal(fast.weights)
    fast.go(fast.step + rounds.MAX_STALENESS)
    slow.go(2)
    assert slow.landed[-1]["outcome"] == "counted" and slow.weights[:, 1, 1].all() and not slow.weights[:, 1, 0].any()
    (late := Marker(sea, 2)).go(0)
    assert late.weights.equal(slow.weights)


def test_a_round_with_its_quorum_waits_for_live_islands_only(seas):
    sea = seas(count=3, quorum=1, grace=600, interval=1, **AT_ONCE)
    first, second = Marker(sea, 0), Marker(sea, 1)
    second.go(0)
    future = sea.pool.submit(first.finish)
    until(lambda: sea.syncer.pending["actor-0"])
    assert each_once(second.finish()) and each_once(future.result()) and first.facts["finished"] == [0, 1]


def test_a_stop_takes_each_islands_last_steps_and_the_run_can_go_on(seas, tmp_path):
    sea = seas(interval=4)
    islands = Marker(sea, 0), Marker(sea, 1)
    sea.together(partial(islands[0].go, 4), partial(islands[1].go, 3))
    assert sea.ask("stop")["stop"]
    until(lambda: all(island.sync.should_stop(island.step) for island in islands))
    first, second = sea.together(*(island.finish for island in islands))
    assert first.equal(second) and first[:, 0, :4].all() and first[:, 1, :3].all() and first.count_nonzero() == 3 * 7
    assert sea.syncer.done
    # They stopped at different steps, so they are out of phase now.
    again = [Marker(sea, each.index, saved=each.save(tmp_path / str(each.index))) for each in islands]
    first, second = sea.together(*(island.finish for island in again))
    assert first.equal(second) and first[:, :2, STEPS - 1].all()


def test_a_finished_run_stays_as_it_is_unless_it_gets_more_steps(seas, tmp_path):
    sea = seas(interval=4, **AT_ONCE)
    islands = [Marker(sea, index, 6) for index in range(2)]
    sea.together(*(island.finish for island in islands))
    saved = [island.save(tmp_path / str(island.index)) for island in islands]
    sea.kill()
    sea.start()
    assert each_once(Marker(sea, 0, 6, saved[0]).finish(), steps=6)
    assert each_once(Marker(sea, 1, 6, folder="new").finish(), steps=6)  # it has lost its disk
    longer = Marker(sea, 0, STEPS, saved[0]), Marker(sea, 1, STEPS, saved[1], folder="new")
    assert all(map(each_once, sea.together(*(island.finish for island in longer))))
    sea.kill()
    sea.start("elsewhere")
    with pytest.raises(UserError, match="has lost rounds"):
        Marker(sea, 0, STEPS, saved[0]).go()


def earlier_run(sea, folder, end):
    """Leave the syncer with a run that has finished, or was killed at step `end`. Returns its checkpoints."""
    islands = [Marker(sea, index) for index in range(2)]
    sea.together(*(island.finish if end == STEPS else partial(island.go, end) for island in islands))
    for island in islands:
        island.sync.close()
        island.sync._heartbeat.result()
    return [island.save(folder / str(island.index)) for island in islands]


def restart_without_folder_ids(sea):
    sea.kill()
    state = json.loads((file := sea.folder / "syncer/state.json").read_text())
    del state["folder_ids"]
    file.write_text(json.dumps(state))
    sea.start()


def restart(sea):
    sea.kill()
    sea.start()


@pytest.mark.parametrize("then", [lambda sea: None, restart, restart_without_folder_ids])
@pytest.mark.parametrize(("end", "steps"), [(5, STEPS), (STEPS, STEPS), (STEPS, 2 * STEPS)])
def test_a_new_run_is_refused_the_rounds_of_an_earlier_one_which_still_resumes(seas, tmp_path, then, end, steps):
    sea = seas(interval=4, **AT_ONCE)
    saved = earlier_run(sea, tmp_path, end)
    then(sea)
    for future in [sea.pool.submit(Marker, sea, index, steps, folder="new") for index in range(2)]:
        with pytest.raises(UserError, match=r"syncer has the rounds of an earlier run.*new --folder"):
            future.result(60)
    assert all(map(each_once, sea.together(*(Marker(sea, index, saved=saved[index]).finish for index in range(2)))))


def test_a_new_island_is_refused_if_none_of_the_earlier_run_comes(seas, tmp_path):
    sea = seas(count=3, quorum=2, grace=0, interval=4, timeout=0.5, **AT_ONCE)
    earlier_run(sea, tmp_path, 5)
    for index in (0, 2):  # the earlier run had no island 2
        with pytest.raises(UserError, match="rounds of an earlier run"):
            Marker(sea, index, folder="new")


@pytest.mark.parametrize("then", [restart, restart_without_folder_ids])
def test_an_island_that_lost_its_folder_joins_once_another_is_back(seas, tmp_path, then):
    sea = seas(interval=4, **AT_ONCE)
    saved = earlier_run(sea, tmp_path, 5)
    then(sea)
    lost = sea.pool.submit(lambda: Marker(sea, 1, folder="new").finish())
    until(lambda: sea.syncer._newcomers)
    assert each_once(Marker(sea, 0, saved=saved[0]).finish()) and each_once(lost.result())


def test_islands_that_were_all_killed_before_a_checkpoint_resume(seas, tmp_path):
    sea = seas(interval=4, **AT_ONCE)
    earlier_run(sea, tmp_path, 5)
    restart(sea)
    assert all(map(each_once, sea.together(*(Marker(sea, index).finish for index in range(2)))))


def test_a_hung_island_is_named_and_counts_again_once_it_moves(seas, tmp_path):
    sea = seas(interval=1, timeout=0.5, **AT_ONCE)
    waiting, hung = Marker(sea, 0), Marker(sea, 1)
    with pytest.raises(GaveUp, match="round 1 of actor-0 has no quorum: island 1 is hung, with no progress for"):
        sea.pool.submit(waiting.go).result(60)
    assert 1 in sea.ask("status")["hung"]
    saved = waiting.save(tmp_path / "saved")
    waiting.sync.close()
    hung.sync.longest_update = 600
    until(lambda: 1 in sea.ask("status")["live"])
    assert all(map(each_once, sea.together(Marker(sea, 0, saved=saved).finish, hung.finish)))


def test_a_quorum_finishes_without_a_hung_island_and_the_syncer_ends(seas):
    sea = seas(quorum=1, grace=0, interval=4, timeout=0.5, **AT_ONCE)
    working, _ = Marker(sea, 0), Marker(sea, 1)
    assert each_once(sea.pool.submit(working.finish).result(60), count=1) and working.facts["finished"] == [0]
    until(lambda: sea.syncer.done)


@pytest.mark.parametrize("why", ["it makes progress", "updates are long"])
def test_a_slow_island_is_waited_for(seas, why):
    sea = seas(interval=1, timeout=0.5, **AT_ONCE)
    fast, slow = Marker(sea, 0), Marker(sea, 1)
    if why == "updates are long":
        fast.sync.longest_update = 600
    future = sea.pool.submit(fast.finish)
    for _ in range(50):  # five times the timeout
        assert not wait([future], 0.05).done
        if why == "it makes progress":
            slow.sync.progressed()
    assert each_once(slow.finish()) and each_once(future.result())


def test_eight_islands_agree_through_a_dead_island_a_partition_and_a_dead_syncer(seas, monkeypatch):
    monkeypatch.setattr(syncer, "SILENT_SECONDS", 1)
    sea = seas(count=8, quorum=5, grace=0.05, interval=4, transport="int4")
    islands = [Marker(sea, index) for index in range(8)]
    cut = threading.Event()

    def dies():
        islands[7].go(4)
        islands[7].sync.close()

    def is_cut_off():
        islands[6].go(4)
        islands[6].sync.client.url = "http://127.0.0.1:0"
        cut.set()
        return islands[6].finish()

    def sees_the_syncer_die():
        islands[5].go(8)
        cut.wait()
        sea.kill()
        sea.start()
        islands[6].sync.client.url = sea.url
        return islands[5].finish()

    *ends, _ = sea.together(*(island.finish for island in islands[:5]), sees_the_syncer_die, is_cut_off, dies)
    ends.append(Marker(sea, 7, folder="new").finish())
    assert len(ends) == 8 and all(map(ends[0].equal, ends)) and ends[0].any()


def test_another_model_or_recipe_is_refused_by_name(seas):
    sea = seas()
    first = sea.join(0, {"actor": Toy(w=[1])}, 1, {"algorithm.lr": 0.1})
    for weights, identity, settings, told in [
        ([1], {"algorithm.lr": 0.2}, {}, "algorithm.lr is 0.2, not 0.1"),
        ([1], {"algorithm.lr": 0.1, "lora.rank": 4}, {}, "lora.rank is 4, not None"),
        ([2], {"algorithm.lr": 0.1}, {}, "the hash of the initial actor-0"),
        ([1], {"algorithm.lr": 0.1}, {"transport": "bf16"}, "islands.transport is 'bf16', not 'fp32'"),
    ]:
        with pytest.raises(UserError, match=told):
            sea.join(1, {"actor": Toy(w=weights)}, 1, identity, **settings)
    sea.join(0, {"actor": Toy(w=[1])}, 1, {"algorithm.lr": 0.1})
    with pytest.raises(UserError, match="another process has joined as island 0"):
        first.start(0, None)


def test_weights_that_are_not_finite_stay_on_their_island(seas):
    sea = seas(count=1, interval=1, transport="int4", **AT_ONCE)
    (island := Marker(sea, 0)).go(0)
    island.models["actor"].weights["a"][0, 0] = torch.nan
    with pytest.raises(RunError, match="actor-0 are not finite"):
        island.go()
    assert sea.ask("status")["rounds"]["actor-0"] == 0
