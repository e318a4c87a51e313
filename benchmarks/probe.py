"""`doctor --probe` beside the quickstart's own first steps, and the findings of that healthy run."""

import re
import subprocess
import tempfile
from statistics import median

from atoll.report.findings import NewFindings
from benchmarks.common import ATOLL, conclude, train


def main():
    with tempfile.TemporaryDirectory() as out:
        run = train("quickstart", out, "eval.every=12")
    early = NewFindings()
    told = [finding.message for end in range(len(run.events)) for finding in early(run.events[: end + 1])]
    print(f"{run}; findings while training: {told}; in the report: {run.report['findings']}", flush=True)
    probe = subprocess.run([*ATOLL, "doctor", "quickstart", "--probe"], stdout=subprocess.PIPE, text=True, check=False)
    print(probe.stdout)
    estimate = float(re.search(r"step time +about ([\d.]+) s", probe.stdout)[1])
    seconds = [step["seconds"] for step in run.steps]
    first = median(seconds[1:7])
    print(f"a step: {estimate} s foretold; {first:.1f} s over steps 2 to 7, and {median(seconds):.1f} s over all")
    conclude(
        {
            "a healthy run has no findings": not told and not run.report["findings"],
            "the probe finds a signal": probe.returncode == 0,
            "its time is within a factor of 1.5 of the first steps'": first / 1.5 < estimate < first * 1.5,
        }
    )


if __name__ == "__main__":
    main()
