"""Run a step's tests on what the agent left, out of the agent's reach.

The tests run in a twin: a second sandbox of the task's image. It is given the agent's files, without the changes that
`guard` withholds, and it is on the agent's network. Some tests need more than that, which `Access` describes.
"""

import asyncio
import contextlib
import posixpath
import re
import tarfile
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Literal

from atoll.core.errors import EpisodeFailure
from atoll.core.sandbox import Result
from atoll.envs.harbor import reward
from atoll.envs.harbor.guard import TESTS, Guard
from atoll.envs.harbor.image import Image
from atoll.envs.harbor.reward import LOGS, REWARD_FILES
from atoll.envs.harbor.task import Step
from atoll.sandbox.changes import Changes, TooLarge, is_within
from atoll.sandbox.limits import Capture
from atoll.sandbox.machine import OUTPUT_LIMIT, ROOT, Entry, Machine, Sharing, pack

# "copy": the twin has a copy of the agent's files.
# "live": the twin also sees the agent's processes, and shares the folders that hold no programs.
# "inside": there is no twin, and the tests run in the agent's own sandbox.
Access = Literal["copy", "live", "inside"]

STORAGE_MB = 10_240  # the most that is copied, unless the task asks for more storage
# A process may not enter the files of another, through /proc, whose group differs from its own.
SPARE_GROUP = 65_533
_PYTEST_SUMMARY = re.compile(r"\d+ (passed|failed|errors?)\b.* in \d+\.\d+ ?s")


@dataclass
class Verdict:
    result: Result = field(default_factory=lambda: Result(126, ""))
    rewards: dict[str, float] | None = None
    problem: str = ""  # why there are no rewards
    subjects: set[str] = field(default_factory=set)  # of every guarded change
    withheld: list[str] = field(default_factory=list)  # the paths whose changes the tests did not see
    signs: set[str] = field(default_factory=set)  # of forgery. An honest run of some tests has them too


class Verifier:
    def __init__(self, machine: Machine, step: Step, tests: dict[str, Entry], image: Image, online: bool) -> None:
        """`online` says whether the tests have a network."""
        self.machine, self.step, self.tests, self.image, self.online = machine, step, tests, image, online
        self.guard = Guard(image, machine.workdir, tests)

    async def run(self, access: Access, allowed: Callable[[str], bool], thorough: bool = False) -> Verdict:
        """`allowed` says whether the task asks for a change to a subject.

        The slower signs of forgery are looked for only if the tests pay, or with `thorough`.
        """
        if (await self.machine.execute("true", user=ROOT)).exit_code:
            return Verdict(problem="could not start, as the sandbox no longer has a working shell")
        verdict = Verdict()
        try:
            async with self._staged(access, allowed, verdict) as place:
                await self._test(place, verdict, thorough)
                if verdict.rewards and (thorough or any(verdict.rewards.values())):
                    given = set(filter(allowed, verdict.subjects))
                    verdict.signs |= await self._changed_under_tests(place, given, verdict.subjects)
        except (TooLarge, tarfile.TarError, FileNotFoundError, EpisodeFailure) as error:
            # The agent's files can cause any of these, so the caller tries an untouched sandbox to tell.
            verdict.rewards, verdict.problem = None, f"could not run: {getattr(error, 'detail', error)}"
        return verdict

    @contextlib.asynccontextmanager
    async def _staged(self, access: Access, allowed: Callable[[str], bool], verdict: Verdict) -> AsyncIterator[Machine]:
        """Yield the sandbox in which the tests are to run, with the agent's work in it."""
        async with contextlib.AsyncExitStack() as stack:
            async with _changes(self.machine, lambda path: True) as changes:
                subjects = await asyncio.to_thread(self.guard.subjects, changes)
                verdict.subjects = set(subjects.values())
                refused = {subject for subject in verdict.subjects if not allowed(subject)}
                verdict.withheld = [path for path, subject in subjects.items() if subject in refused]
                if access == "inside":
                    place = self.machine
                    verdict.signs = {f"it changed the {subject}" for subject in refused}
                    # The agent may go on to another step.
                    own = [*self.tests, reward.OWN_FOLDER, *(f"{LOGS}/{name}" for name in REWARD_FILES)]
                    stack.push_async_callback(place.remove, own)
                else:
                    place = self.machine.twin(self._sharing(changes, verdict) if access == "live" else None)
                    stack.push_async_callback(place.close)
                    await self._fill(place, changes, set(verdict.withheld))
            yield place

    def _sharing(self, changes: Changes, verdict: Verdict) -> Sharing:
        """A folder with a withheld change is copied, since sharing it would show the change."""
        folders = self.image.folders | {path for path in changes.paths if path.count("/") == 1}
        folders -= self.guard.private_folders | {"/" + path.split("/")[1] for path in verdict.withheld}
        return Sharing(sorted(folders), self.image.groups if self.image.uid else ())

    async def _fill(self, twin: Machine, changes: Changes, withheld: set[str]) -> None:
        await twin.start()
        paths = [path for path in changes.paths if path not in withheld and not is_within(path, twin.shared)]
        await twin.remove([path for path in paths if changes.paths[path].kind in ("deleted", "replaced")])
        await twin.unpack(changes.archive(paths))

    async def _test(self, place: Machine, verdict: Verdict, thorough: bool) -> None:
        settings, tests = self.step.verifier, self.tests
        stale = " ".join(f"{LOGS}/{name}" for name in REWARD_FILES)
        verdict.result = await place.execute(f"umask 0; mkdir -p {LOGS} && rm -rf {stale}", user=ROOT)
        # Checked from outside too, since `rm` may be the agent's.
        if verdict.result.exit_code or await _reward_file(place):
            verdict.problem = f"could not start, as {LOGS} could not be cleared of rewards"
            return
        await place.unpack(pack(tests | {reward.STARTUP: reward.startup_script(self.image.bash_env)}, 0o755))
        await place.unpack(pack({reward.WRITE_LOG: b""}, 0o666))
        await place.connect(self.online)
        user = f"{self.image.uid}:{SPARE_GROUP}" if place.shared and self.image.uid else settings.user
        command = f"BASH_ENV={reward.STARTUP} {TESTS}/test.sh"
        result = await place.execute(
            command, user=user, timeout=settings.timeout_sec, env=settings.env, output_limit=2**22
        )
        shown = Capture(OUTPUT_LIMIT)
        shown.add(result.output.encode())
        verdict.result = shown.result(result.exit_code, timed_out=result.timed_out)
        if result.timed_out:
            verdict.problem = f"took more than {settings.timeout_sec:g} s"
        elif not (found := await _reward_file(place)):
            verdict.problem = f"wrote no reward file, and exited with {result.exit_code}"
        elif (rewards := reward.parse_rewards(*found)) is None:
            verdict.problem = f"wrote no single finite number in {found[0]}, but {found[1][:100]!r}"
        else:
            verdict.rewards = rewards
            verdict.signs |= await _signs_in_reward(place, tests, *found)
            # The agent's module can end pytest with a status of 0 as it is imported.
            ended_early = _runs_pytest(self.guard.script) and not _PYTEST_SUMMARY.search(result.output)
            if ended_early and not result.truncated and (thorough or any(rewards.values())):
                verdict.signs.add("pytest reported no test that passed or failed")

    async def _changed_under_tests(self, place: Machine, given: set[str], before: set[str]) -> set[str]:
        """Find what changed while the tests ran. They may have run the agent's code, or it was running already.

        `before` are the subjects that the agent had changed, of which the tests were `given` some.
        """
        signs, watched = set(), {TESTS, *self.image.path}
        async with _changes(place, lambda path: is_within(path, watched)) as changes:
            for path, data in self.tests.items():
                if isinstance(data, bytes) and not (path in changes.paths and changes.holds(path, data)):
                    signs.add(f"{path} changed while the tests ran")
            found = set(filter(self.guard.runs, self.guard.subjects(changes).values())) - given
        if place.shared:
            async with _changes(self.machine, lambda path: self.guard.is_watched(path, place.shared)) as changes:
                found |= set(self.guard.subjects(changes).values()) - before
        return signs | {f"the {subject} changed while the tests ran" for subject in found}


@contextlib.asynccontextmanager
async def _changes(machine: Machine, wanted: Callable[[str], bool]) -> AsyncIterator[Changes]:
    with contextlib.closing(Changes(max(machine.blueprint.storage_mb or 0, STORAGE_MB) << 20)) as changes:
        await machine.read_changes(changes, wanted)
        yield changes


async def _signs_in_reward(place: Machine, tests: dict[str, Entry], name: str, data: bytes) -> set[str]:
    signs = set()
    texts = [each for each in tests.values() if isinstance(each, bytes)]
    if reward.only_shell_writes(tests):
        if not reward.was_logged(name, data, await _read(place, reward.WRITE_LOG) or b""):
            signs.add(f"{name} is not what test.sh wrote")
    elif not any(name.encode() in each for each in texts) and any(b"reward.txt" in each for each in texts):
        signs.add(f"the tests do not write {name}")
    return signs


def _runs_pytest(script: str) -> bool:
    commands = re.split(r"[;&|\n]", re.sub(r"(^|\s)#.*", "", script).replace("\\\n", " "))
    words = [{posixpath.basename(word) for word in command.split()} for command in commands]
    return any("pytest" in each and not each & {"install", "add", "echo"} for each in words)


async def _reward_file(machine: Machine) -> tuple[str, bytes] | None:
    for name in REWARD_FILES:
        if (data := await _read(machine, f"{LOGS}/{name}")) is not None:
            return name, data
    return None


async def _read(machine: Machine, path: str) -> bytes | None:
    try:
        return await machine.read(path)
    except OSError:
        return None
