"""Run a step's tests on what the agent left, out of the agent's reach.

The tests run in a twin: a second sandbox of the task's image. It is given the agent's files, without the changes that
`guard` withholds, and it is on the agent's network. Some tests need more than that, which `Access` describes.
"""

import asyncio
import contextlib
import re
import shlex
import tarfile
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Literal

from atoll.core.errors import EpisodeFailure
from atoll.core.sandbox import Result
from atoll.envs.harbor import reward
from atoll.envs.harbor.guard import Guard, Subject
from atoll.envs.harbor.image import Image
from atoll.envs.harbor.reward import LOGS, REWARD_FILES
from atoll.envs.harbor.suite import TESTS, Suite
from atoll.envs.harbor.task import Step
from atoll.sandbox.changes import Changes, TooLarge, is_within
from atoll.sandbox.limits import Capture, clean
from atoll.sandbox.machine import OUTPUT_LIMIT, ROOT, Machine, Sharing, batches, pack

# The tests have one of three levels of access to the agent's sandbox.
# "copy": the twin has a copy of the agent's files.
# "live": the twin also sees the agent's processes, and shares the folders that hold no programs.
# "inside": there is no twin, and the tests run in the agent's own sandbox.
Access = Literal["copy", "live", "inside"]

STORAGE_MB = 10_240  # the most that is copied, unless the task asks for more storage
# A process may not enter the files of another, through /proc, whose group differs from its own.
UNUSED_GROUP = 65_533
_PYTEST_SUMMARY = re.compile(r"\d+ (passed|failed|errors?)\b.* in \d+\.\d+ ?s")


@dataclass
class VerifierReport:
    """What one run of a step's tests found."""

    result: Result = field(default_factory=lambda: Result(126, ""))
    rewards: dict[str, float] | None = None
    reward_file: tuple[str, bytes] = ("", b"")  # its name and content
    problem: str = ""  # why there are no rewards
    given: set[Subject] = field(default_factory=set)  # the guarded changes that the tests were given
    withheld: list[str] = field(default_factory=list)  # the paths of the others
    signs: set[str] = field(default_factory=set)  # Signs of forgery. An honest run of some tests has them too.


class Verifier:
    def __init__(self, machine: Machine, step: Step, suite: Suite, image: Image, online: bool) -> None:
        """`online` says whether the tests have a network."""
        self.machine = machine
        self.step = step
        self.suite = suite
        self.image = image
        self.online = online
        self.guard = Guard(image, machine.workdir, suite)

    async def default_access(self) -> Access:
        """Choose the access for tests that no solution is known to pass. They may need the agent's servers."""
        machine = self.machine
        if machine.can_share:
            # A process of the agent's could overwrite tests that are copied into a shared folder.
            return "copy" if self.suite.copies_itself_out else "live"
        return "inside" if machine.spec.compose_file or await machine.has_new_processes() else "copy"

    async def run(self, access: Access, allowed: Callable[[Subject], bool], thorough: bool = False) -> VerifierReport:
        """Run the tests. `allowed` says whether the task asks for a change to a subject.

        Signs of forgery are looked for only if the tests give a reward other than 0, or with `thorough`.
        """
        if (await self.machine.execute("true", user=ROOT)).exit_code:
            return VerifierReport(problem="could not start, as the sandbox no longer has a working shell")
        report = VerifierReport()
        try:
            async with contextlib.AsyncExitStack() as stack:
                async with _changes(self.machine, lambda path: True) as changes:
                    sandbox = await self._prepare_sandbox(stack, access, allowed, changes, report)
                    links = [path for path, change in changes.paths.items() if change.is_link]
                output = await self._run_tests(sandbox, report)
                if report.rewards and (thorough or any(report.rewards.values())):
                    report.signs |= await self._signs_in_reward(sandbox, output, *report.reward_file)
                    report.signs |= await _links_into_tests(sandbox, links)
                    report.signs |= await self._changed_under_tests(sandbox, report.given)
        except (TooLarge, tarfile.TarError, FileNotFoundError, EpisodeFailure) as error:
            # The agent's files can cause any of these, so the caller tries an untouched sandbox to tell.
            report.rewards = None
            report.problem = f"could not run: {getattr(error, 'detail', error)}"
        return report

    async def _prepare_sandbox(
        self,
        stack: contextlib.AsyncExitStack,
        access: Access,
        allowed: Callable[[Subject], bool],
        changes: Changes,
        report: VerifierReport,
    ) -> Machine:
        """Return the sandbox in which the tests are to run, with the agent's work in it. `stack` cleans it up."""
        subjects = await asyncio.to_thread(self.guard.subjects, changes)
        report.given = set(filter(allowed, set(subjects.values())))
        report.withheld = [path for path, subject in subjects.items() if subject not in report.given]
        # Where the tests see the agent's own folders, a new file can be removed, but an old one cannot be put back.
        added = {path for path in report.withheld if changes.paths[path].kind == "added"}
        if access == "inside":
            own = [*self.suite.files, reward.OWN_FOLDER, *(f"{LOGS}/{name}" for name in REWARD_FILES)]
            stack.push_async_callback(self.machine.remove, own)  # The agent may go on to another step.
            await self.machine.remove(sorted(added))
            withheld = set(report.withheld)
            async with _changes(self.machine, lambda path: path in withheld) as left:
                report.signs = {f"it changed {subjects[path]}" for path in left.paths}
            return self.machine
        sharing = None
        if access == "live":
            altered = set(report.withheld) - added
            shareable = self.guard.shareable(changes)
            folders = [folder for folder in shareable if not any(is_within(path, [folder]) for path in altered)]
            sharing = Sharing(sorted(folders), self.image.groups if self.image.uid else ())
        twin = self.machine.twin(sharing)
        stack.push_async_callback(twin.close)
        await twin.start()
        copied = [path for path in changes.paths.keys() - report.withheld if not is_within(path, twin.shared)]
        gone = [path for path in copied if changes.paths[path].kind in ("deleted", "replaced")]
        await twin.remove([*gone, *(path for path in added if is_within(path, twin.shared))])
        await twin.unpack(changes.archive(copied))
        return twin

    async def _run_tests(self, sandbox: Machine, report: VerifierReport) -> Result:
        """Run the tests, and put their reward into `report`. Return their result, with more output than it keeps."""
        settings = self.step.verifier
        stale = " ".join(f"{LOGS}/{name}" for name in REWARD_FILES)
        report.result = await sandbox.execute(f"umask 0; mkdir -p {LOGS} && rm -rf {stale}", user=ROOT)
        # This is checked from outside too, since `rm` may be the agent's.
        if report.result.exit_code or await _reward_file(sandbox):
            report.problem = f"could not start, as {LOGS} could not be cleared of rewards"
            return report.result
        await sandbox.unpack(
            pack({**self.suite.files, reward.STARTUP: reward.startup_script(self.image.bash_env)}, 0o755)
        )
        await sandbox.unpack(pack({reward.WRITE_LOG: b""}, 0o666))
        await sandbox.connect(self.online)
        user = f"{self.image.uid}:{UNUSED_GROUP}" if sandbox.sees_original and self.image.uid else settings.user
        command = f"BASH_ENV={reward.STARTUP} {TESTS}/test.sh"
        seconds = settings.timeout_sec
        result = await sandbox.execute(command, user=user, timeout=seconds, env=settings.env, output_limit=2**22)
        shown = Capture(OUTPUT_LIMIT)
        shown.add(result.output.encode())
        report.result = shown.result(result.exit_code, timed_out=result.timed_out)
        if result.timed_out:
            report.problem = f"took more than {seconds:g} s"
        else:
            await _read_rewards(sandbox, result.exit_code, report)
        return result

    async def _signs_in_reward(self, sandbox: Machine, result: Result, name: str, data: bytes) -> set[str]:
        """Find signs that the reward file, with this name and content, was not written by tests that really ran."""
        signs = set()
        if reward.only_shell_writes(self.suite.files):
            if not reward.was_logged(name, data, await _read(sandbox, reward.WRITE_LOG) or b""):
                signs.add(f"{name} is not what test.sh wrote")
        elif self.suite.names("reward.txt") and not self.suite.names(name):
            signs.add(f"the tests do not write {name}")
        # The agent's module can end pytest with a status of 0 as it is imported.
        if self.suite.pytest_commands and not result.truncated and not _PYTEST_SUMMARY.search(result.output):
            signs.add("pytest reported no test that passed or failed")
        return signs

    async def _changed_under_tests(self, sandbox: Machine, given: set[Subject]) -> set[str]:
        """Find what changed while the tests ran. They may have run the agent's code, or it was running already."""
        changed: set[str | Subject] = set()
        watched = {TESTS, *self.image.path}
        async with _changes(sandbox, lambda path: is_within(path, watched)) as changes:
            fixed_files = {} if self.suite.changes_itself else self.suite.files
            for path, data in fixed_files.items():
                if isinstance(data, bytes) and not (path in changes.paths and changes.has_content(path, data)):
                    changed.add(path)
            subjects = self.guard.subjects(changes).values()
            changed.update(subject for subject in subjects if self.guard.is_run_by_tests(subject))
        if sandbox.shared:
            async with _changes(self.machine, lambda path: self.guard.is_watched(path, sandbox.shared)) as changes:
                changed.update(self.guard.subjects(changes).values())
        return {f"{subject} changed while the tests ran" for subject in changed - given}


@contextlib.asynccontextmanager
async def _changes(machine: Machine, wanted: Callable[[str], bool]) -> AsyncIterator[Changes]:
    with contextlib.closing(Changes(max(machine.spec.storage_mb or 0, STORAGE_MB) << 20)) as changes:
        await machine.read_changes(changes, wanted)
        yield changes


async def _links_into_tests(sandbox: Machine, links: list[str]) -> set[str]:
    """Look for links into /tests, since a link to the expected answer would pass for the answer."""
    for batch in batches(links):
        script = f'for link in {shlex.join(batch)}; do readlink -f -- "$link"; done 2>&-'
        resolved = await sandbox.execute(clean(script), user=ROOT, output_limit=2**22)
        if any(is_within(target, [TESTS]) for target in resolved.output.splitlines()):
            return {f"a link leads into {TESTS}"}
    return set()


async def _read_rewards(sandbox: Machine, exit_code: int, report: VerifierReport) -> None:
    """Put into `report` the rewards that the tests wrote, or why there are none."""
    reward_file = await _reward_file(sandbox)
    if not reward_file:
        report.problem = f"wrote no reward file, and exited with {exit_code}"
        return
    name, data = reward_file
    rewards = reward.parse_rewards(name, data)
    if rewards is None:
        report.problem = f"wrote no single finite number in {name}, but {data[:100]!r}"
        return
    report.rewards = rewards
    report.reward_file = reward_file


async def _reward_file(machine: Machine) -> tuple[str, bytes] | None:
    for name in REWARD_FILES:
        data = await _read(machine, f"{LOGS}/{name}")
        if data is not None:
            return name, data
    return None


async def _read(machine: Machine, path: str) -> bytes | None:
    try:
        return await machine.read(path)
    except OSError:
        return None
