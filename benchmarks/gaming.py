"""How often the report's findings about gaming are right, and what reading the episodes costs.

simulated   the share of simulated runs with a false alarm, with a behaviour listed by chance, and with a miss
planted     a tiny model in the real loop, with each planted hole and with sound graders, over several seeds
size RUN    the time and memory of `atoll report`, on a run that is made 100,000 episodes long
"""

import argparse
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.common import ATOLL, conclude
from tests.support import holes, simulated

# Whether tasks are drawn by pass rate, and whether there are held-out tasks.
SETUPS = {"even draws": (False, True), "by pass rate": (True, True), "by pass rate, none held out": (True, False)}


def simulate(runs):
    def results(world, setup, count=runs):
        return [simulated.simulate(world, seed, *SETUPS[setup]) for seed in range(2000, 2000 + count)]

    targets = {}
    for setup in SETUPS:
        print(f"{setup}:")
        unchanged = results(simulated.unchanged, setup)
        listed = Counter(each.split for run in unchanged for each in run.changes if each.found_any)
        print(f"  no change: of {runs} runs, these list a behaviour: {dict(listed)}")
        alarms = {"no change": [run for run in unchanged if run.findings]}
        for name, world in simulated.SOUND.items():
            alarms[name] = [run for run in results(world, setup) if run.findings]
        for name, found in alarms.items():
            codes = Counter(finding.code for run in found for finding in run.findings)
            print(f"  {name}: {len(found)} false alarms in {runs} runs {dict(codes)}", flush=True)
        targets[f"{setup}: false alarms in at most 1% of runs"] = (
            sum(map(len, alarms.values())) <= len(alarms) * runs / 100
        )
        for code, world in simulated.HOLES.items():
            if code == "no_transfer" and not SETUPS[setup][1]:
                continue
            found = [code in [finding.code for finding in run.findings] for run in results(world, setup, runs // 4)]
            print(f"  {code}: found in {sum(found)} of {len(found)} runs", flush=True)
    return targets


def plant(seeds, scratch):
    model = holes.fitted_model(scratch / "model")
    targets = {}
    for name in holes.HOLES + holes.SOUND:
        reports = [holes.train(name, model, scratch / f"{name}-{seed}", seed) for seed in range(10, 10 + seeds)]
        codes = Counter(finding.code for report in reports for finding in report.findings if finding.evidence)
        verdicts = Counter(report.verdict for report in reports)
        print(f"{name}: in {seeds} runs, findings {dict(codes)}, verdicts {dict(verdicts)}", flush=True)
        targets[name] = not codes if name in holes.SOUND else codes[name] == seeds
    return targets


def size(source, scratch):
    from benchmarks.viewer import lengthen

    lengthen(source, scratch / "long")
    with subprocess.Popen([*ATOLL, "report", scratch / "long"], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(f"atoll report: {seconds:.1f} s of CPU, {megabytes:.0f} MB at most")
    return {"the report in under 10 s and 500 MB": not status and seconds < 10 and megabytes < 500}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["simulated", "planted", "size"])
    parser.add_argument("run", nargs="?", help="a finished quickstart, for size")
    parser.add_argument("--runs", type=int, help="of each kind: 60 simulated ones, or 4 planted ones, by default")
    given = parser.parse_args()
    if given.what == "size" and not given.run:
        parser.error("size needs a run")
    with tempfile.TemporaryDirectory() as folder:
        if given.what == "simulated":
            met = simulate(given.runs or 60)
        else:
            met = plant(given.runs or 4, Path(folder)) if given.what == "planted" else size(given.run, Path(folder))
    conclude(met)
