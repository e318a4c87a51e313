import asyncio
import os
import pickle
import threading
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import pytest
import torch

from atoll.core.errors import EpisodeFailure, Lost, RunError, UserError
from atoll.core.sampling import Request, Stops
from atoll.model.hardware import Hardware
from atoll.model.settings import LoraSettings
from atoll.model.weight_probe import PROBE
from atoll.model.weights import Weights
from atoll.sample import external
from atoll.sample.external import client, connect, engine_api
from atoll.sample.server import ReplicaSpec
from atoll.sample.settings import SamplerSettings
from tests.support.models import tokenizer

REQUEST = Request([5, 6, 7], 6, seed=1, temperature=0.7)


class Policy:
    """Versions of a model, each a random step from the last."""

    def __init__(self, engines):
        self.model, self.versions = engines.model, [engines.model.state_dict()]

    @torch.no_grad()
    def logprobs(self, version, ids, temperature=1.0):
        logits = torch.func.functional_call(self.model, self.versions[version], (torch.tensor([ids]),)).logits[0]
        return (logits[:-1] / temperature).log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()

    def step(self, size=0.01):
        noise = torch.Generator().manual_seed(len(self.versions))
        self.versions.append(
            {n: t + size * torch.randn(t.shape, generator=noise) for n, t in self.versions[-1].items()}
        )
        return self

    async def publish(self, server, between=lambda: None):
        receiver, version = pickle.loads(pickle.dumps(await server.begin())), len(self.versions) - 1
        tensors = list(self.versions[-1].items())
        for part in (tensors[:5], tensors[5:]):
            await asyncio.to_thread(receiver, dict(part))
            between()
        assert await server.commit(Weights(version, "hash", self.logprobs(version, PROBE))) == "hash"

    def check(self, request, completion):
        """Each token has the log-probability that the version it names gives it."""
        ids, start = request.prompt_ids + completion.ids, len(request.prompt_ids) - 1
        versions = [version for version, count in completion.versions for _ in range(count)]
        scores = {version: self.logprobs(version, ids, request.temperature or 1) for version in set(versions)}
        assert completion.logprobs == pytest.approx([scores[v][start + n] for n, v in enumerate(versions)], abs=1e-3)


@pytest.fixture
def policy(engines):
    return Policy(engines)


@pytest.fixture
def replica(kind, model, tmp_path):
    def make(engine=None, **keys):
        if engine:
            keys |= {"urls": [engine.url]} | ({} if "transfer" in keys else {"folder": tmp_path / "weights"})
        settings = SamplerSettings(kind=kind, **keys)
        return ReplicaSpec(settings, model, Hardware("cpu", "fp32"), None, 512, tmp_path / "log", engine and engine.url)

    return make


@pytest.fixture
def served(kind, by_url, replica, policy):
    @asynccontextmanager
    async def start(**keys):
        async with connect(replica(engine := by_url(kind), **keys)) as server:
            await policy.publish(server)
            yield server, engine

    return start


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.mark.slow
async def test_ids_seeds_stops_and_limits(command, replica, policy):
    async with connect(replica(command=command)) as server:
        await policy.publish(server)
        first = await server.generate(REQUEST)
        assert (len(first.ids), first.finish, first.versions) == (6, "length", [(0, 6)])
        policy.check(REQUEST, first)
        assert (await server.generate(REQUEST)).ids == first.ids
        assert (await server.generate(replace(REQUEST, seed=2))).ids != first.ids
        stopped = await server.generate(replace(REQUEST, stop_ids=(first.ids[2],)))
        assert (stopped.ids, stopped.finish) == (first.ids[: first.ids.index(first.ids[2]) + 1], "stop")
        narrow = [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}]
        assert len({tuple((await server.generate(replace(REQUEST, **each))).ids) for each in narrow}) == 1
        assert len((await server.generate(replace(REQUEST, prompt_ids=[5] * 511, max_tokens=1))).ids) == 1
        with pytest.raises(EpisodeFailure) as failure:
            await server.generate(replace(REQUEST, prompt_ids=[5] * 600))
        assert not isinstance(failure.value, Lost)

        # Whenever they are cut short, by a publication, a flush or their caller, the rest stay true.
        requests = [replace(REQUEST, max_tokens=60, seed=seed) for seed in range(4)]
        *tasks, unwanted = [asyncio.create_task(server.generate(each)) for each in [*requests, requests[0]]]
        for _ in range(3):
            await asyncio.sleep(0.1)
            unwanted.cancel()
            await policy.step().publish(server)
            await server.forget()
        for request, completion in zip(requests, await asyncio.gather(*tasks), strict=True):
            assert len(completion.ids) == 60
            policy.check(request, completion)


async def test_the_models_own_end_token_ends_nothing(served, policy):
    async with served() as (server, engine):
        engine.model.config.eos_token_id = (await server.generate(REQUEST)).ids[1]
        completion = await server.generate(REQUEST)
    assert (len(completion.ids), completion.finish) == (6, "length")
    policy.check(REQUEST, completion)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"transfer": "collective"}])
async def test_a_reply_spans_versions(served, policy, keys, tmp_path):
    async with served(**keys) as (server, engine):
        engine.tokens = threading.Semaphore(0)
        task = asyncio.create_task(server.generate(REQUEST))
        for _ in range(2):
            engine.tokens.release(2)
            await until(lambda: engine.tokens._value == 0)
            await policy.step().publish(server)
        engine.tokens = None
        assert (await task).versions == [(0, 2), (1, 2), (2, 2)]
        policy.check(REQUEST, await task)
        policy.check(REQUEST, await server.generate(REQUEST))  # whose prefix the first version had cached
        assert len(list(tmp_path.glob("weights/*/*"))) == (0 if keys else 1)
        assert sum("init" in route for route in engine.calls) == (1 if keys else 0)
    assert not list(tmp_path.glob("weights/*")) and not engine.group


async def test_a_request_on_the_wire_is_waited_for(served, policy):
    async with served() as (server, engine):
        engine.tokens, overtaken = threading.Semaphore(0), threading.Semaphore(0)
        held = []

        def before(route):
            if "abort" in route:
                overtaken.release()
            elif "generate" in route and not held:
                held.append(route)
                assert overtaken.acquire(timeout=120) and overtaken.acquire(timeout=120)

        engine.before = before
        task = asyncio.create_task(server.generate(REQUEST))
        await until(lambda: held)
        await policy.step().publish(server)
        engine.tokens = None
        assert (await task).versions == [(1, 6)]
        policy.check(REQUEST, await task)


async def test_cancelling_aborts_that_request_alone(served):
    async with served() as (server, engine):
        engine.tokens = threading.Semaphore(0)
        kept = asyncio.create_task(server.generate(REQUEST))
        await until(lambda: engine.running)
        names, dropped = list(engine.running), asyncio.create_task(server.generate(REQUEST))
        await until(lambda: len(engine.running) == 2)
        dropped.cancel()
        await until(lambda: len(engine.running) < 2)
        assert list(engine.running) == names
        engine.tokens = None
        assert len((await kept).ids) == 6


async def test_requests_outlast_a_sleep(kind, engines, replica, policy):
    async with connect(replica(command=engines.command(kind), shares_gpu=True)) as server:
        await policy.publish(server)
        (engine,) = engines.made
        engine.tokens = threading.Semaphore(2)
        early = asyncio.create_task(server.generate(REQUEST))
        await until(lambda: engine.tokens._value == 0)
        await server.sleep()
        await server.sleep()
        await server.forget()
        engine.tokens, late = None, asyncio.create_task(server.generate(REQUEST))
        assert engine.asleep
        await policy.step().publish(server)
        assert ((await early).versions, (await late).versions) == ([(0, 2), (1, 4)], [(1, 6)])


@pytest.mark.parametrize(("size", "message"), [(0.01, "rounding explains only"), (1e-5, "what it was before")])
async def test_an_ignored_update_is_caught(served, policy, size, message):
    async with served() as (server, engine):
        engine.deaf = True
        with pytest.raises(RunError, match=f"does not serve the weights of step 1.*{message}"):
            await policy.step(size).publish(server)


def without(reply, names):
    if isinstance(reply, dict):
        return {key: without(value, names) for key, value in reply.items() if key not in names}
    return [without(each, names) for each in reply] if isinstance(reply, list) else reply


async def test_a_reply_without_ids_or_logprobs_is_an_error(served):
    async with served() as (server, engine):
        for names in (("token_ids", "output_ids"), ("logprobs", "output_token_logprobs")):
            engine.alter = lambda reply, names=names: without(reply, names)
            with pytest.raises(EpisodeFailure, match="did not give token ids"):
                await server.generate(REQUEST)
        engine.alter = lambda reply: reply
        for sampled, message in [(([], []), "no token ids"), (([4], [-9999.0]), "not finite")]:
            engine.sample = lambda *_, sampled=sampled: sampled
            with pytest.raises(EpisodeFailure, match=message):
                await server.generate(REQUEST)


async def test_a_cache_that_stays_is_an_error(served, monkeypatch):
    async with served() as (server, engine):
        monkeypatch.setattr("atoll.sample.external.vllm.FLUSH_TRIES", 2)
        engine.flush = lambda: False
        with pytest.raises(RunError, match="cache"):
            await server.forget()


async def test_everything_fails_once_it_is_dead(served):
    async with served() as (server, engine):
        engine.tokens = threading.Semaphore(0)
        task = asyncio.create_task(server.generate(REQUEST))
        await until(lambda: engine.running)
        engine.stop()
        calls = server.generate(REQUEST), server.begin(), server.forget(), server.sleep(), server.run()
        for call in (task, *calls, server.commit(Weights(1, ""))):
            with pytest.raises(Lost, match="is gone"):
                await call


async def test_files_for_a_replica_that_has_gone_are_dropped(served, policy, tmp_path):
    async with served() as (server, _):
        receiver = await server.begin()
    receiver(policy.versions[0])
    assert not list(tmp_path.glob("weights/*"))


async def test_death_in_a_broadcast_spares_the_learner(served, policy):
    async with served(transfer="collective") as (server, engine):
        stops = []

        def die():
            stops.append(engine.stop())
            engine.group = None

        with pytest.raises(Lost):
            await policy.step().publish(server, die)
        assert len(stops) == 2  # so the receiver took both parts


@pytest.mark.parametrize("fault", ["silent", "stuck", "restarted"])
async def test_a_hung_or_restarted_server_is_lost(served, monkeypatch, fault):
    async with served() as (server, engine):
        engine.tokens, thawed = threading.Semaphore(0), threading.Event()
        task = asyncio.create_task(server.generate(REQUEST))
        await until(lambda: engine.running)
        monkeypatch.setattr(client, "POLL_SECONDS", 0.01)
        if fault == "silent":
            engine.before = lambda route: thawed.wait(60)
            monkeypatch.setattr(engine_api, "QUICK_SECONDS", 0.05)
        elif fault == "stuck":
            monkeypatch.setattr(client, "STALL_SECONDS", 0.02)
        else:
            engine.version = "default"
        message = {"silent": "did not answer", "stuck": "sampled nothing", "restarted": "other weights"}[fault]
        for call in (server.run(), task):
            with pytest.raises(Lost, match=message):
                await call
        thawed.set()


async def test_a_slow_reply_is_not_a_hang(served, policy, monkeypatch):
    async with served() as (server, engine):
        monkeypatch.setattr(client, "POLL_SECONDS", 0.01)
        monkeypatch.setattr(client, "STALL_SECONDS", 0.02)
        sample = engine.sample

        def two_tokens_until_aborted(name, prompt, adapter, count, *settings):
            aborts = sum("abort" in route for route in engine.calls)
            while count > 2 and not engine.dead and aborts == sum("abort" in route for route in engine.calls):
                threading.Event().wait(0.005)
            return sample(name, prompt, adapter, 2, *settings)

        engine.sample, watch = two_tokens_until_aborted, asyncio.create_task(server.run())
        policy.check(REQUEST, await server.generate(REQUEST))
        assert not watch.done()
        watch.cancel()
        with suppress(asyncio.CancelledError):
            await watch


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("vllm", {"without": ["--logprobs-mode"]}, "--logprobs-mode processed_logprobs"),
        ("vllm", {"without": ["--generation-config"]}, "--generation-config vllm"),
        ("vllm", {"without": ["--enable-scale-out"]}, "--enable-scale-out"),
        ("vllm", {"without": ["VLLM_SERVER_DEV_MODE"]}, "VLLM_SERVER_DEV_MODE=1"),
        ("vllm", {"without": ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ("vllm", "--max-model-len=100", "--max-model-len 512, or sampling.context = 100"),
        ("vllm", "--dtype=bfloat16", "--dtype float32"),
        ("vllm", "--max-lora-rank=1", "--max-lora-rank of 4"),
        ("sglang", {"without": ["SGLANG_ADMIN_API_KEY"]}, "--admin-api-key"),
        ("sglang", {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"}, "without SGLANG_RETURN_ORIGINAL_LOGPROB"),
        ("sglang", {"without": ["--enable-lora"]}, "--enable-lora"),
        ("sglang", "--context-length=512", "--context-length 520"),
    ],
)
async def test_a_server_that_is_set_up_wrongly(kind, by_url, replica, change, message):
    words, keys = ([change], {}) if isinstance(change, str) else ([], change)
    engine = by_url(kind, "--enable-lora", "--max-lora-rank=8", *words, **keys)
    with pytest.raises(UserError, match=message) as error:
        async with connect(replace(replica(engine), lora=LoraSettings(rank=4))):
            pass
    assert "; and" not in str(error.value)


async def test_a_wrong_key_and_no_server(kind, by_url, replica, monkeypatch):
    engine, variable = by_url(kind), external.ENGINE_APIS[kind].admin_key
    monkeypatch.setattr(external, "_found", set())
    monkeypatch.setitem(os.environ, variable, "barley")
    with pytest.raises(UserError, match=f"set {variable}"):
        await connect(replica(engine)).__aenter__()
    engine.stop()
    monkeypatch.setattr(external, "RETURN_SECONDS", 0)
    with pytest.raises(RunError, match="did not come back"):
        await connect(replica(engine)).__aenter__()
    external._found.clear()
    monkeypatch.setattr(external, "FIND_SECONDS", 0)
    with pytest.raises(UserError, match="does not answer"):
        await connect(replica(engine)).__aenter__()


DIGITS = replace(REQUEST, max_tokens=20, stop_ids=(2,), grammar='%llguidance {}\nstart: "n=" /[0-9]{4}/ <[2]>')


@pytest.mark.slow
async def test_a_grammar_is_followed_and_probabilities_are_among_the_allowed_tokens(command, replica, policy):
    async with connect(replica(command=command)) as server:
        await policy.publish(server)
        completion = await server.generate(DIGITS)
    digits = tokenizer().encode("0123456789")
    logits = policy.model(torch.tensor([DIGITS.prompt_ids + completion.ids])).logits[0, 4:8, digits]
    chosen = [digits.index(id) for id in completion.ids[2:6]]
    free = (logits / DIGITS.temperature).log_softmax(-1)[range(4), chosen].tolist()
    assert completion.logprobs == pytest.approx([0, 0, *free, 0], abs=1e-3)


async def test_a_publication_waits_for_a_constrained_reply_and_interrupts_the_others(served, policy):
    async with served() as (server, engine):
        engine.tokens = threading.Semaphore(3)
        constrained = asyncio.create_task(server.generate(DIGITS))
        await until(lambda: not engine.tokens._value)
        free = asyncio.create_task(server.generate(REQUEST))
        await until(lambda: len(engine.running) == 2)
        publication = asyncio.create_task(policy.step().publish(server))
        await until(lambda: len(engine.running) == 1)
        engine.tokens.release(100)
        await publication
        assert ((await constrained).versions, (await free).versions) == ([(0, 7)], [(1, 6)])


async def test_a_server_that_cannot_or_does_not_follow_a_grammar(kind, by_url, replica, policy):
    async with connect(replica(by_url(kind, without=["--structured-outputs-config", "--grammar-backend"]))) as server:
        await policy.publish(server)
        assert (await server.generate(REQUEST)).ids
        with pytest.raises(RunError, match=r"needs --.*guidance"):
            await server.generate(DIGITS)
    async with connect(replica(engine := by_url(kind))) as server:
        await policy.publish(server)
        engine.matcher = lambda grammar: None
        with pytest.raises(EpisodeFailure, match="did not follow"):
            await server.generate(DIGITS)


async def test_a_stop_string_ends_the_servers_own_sampling_but_not_a_thought(served):
    async with served() as (server, engine):
        request = replace(REQUEST, max_tokens=30, temperature=0)
        whole = (await server.generate(request)).ids
        at = next(n for n, id in enumerate(whole) if n > 1 and id not in whole[:n] and tokenizer().decode(id).isascii())
        strings = (tokenizer().decode(whole[at]),)
        engine.tokens = threading.Semaphore(100)
        stopped = await server.generate(replace(request, stops=Stops(strings)))
        assert (stopped.ids, stopped.finish, engine.tokens._value) == (whole[: at + 1], "stop", 99 - at)
        assert (await server.generate(replace(request, stops=Stops(strings, "open")))).ids == whole
