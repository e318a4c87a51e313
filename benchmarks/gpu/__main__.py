"""Check and time atoll on one GPU of 80 GB, with random models and no network."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.bench import FULL, REHEARSAL, Bench
from benchmarks.gpu.sections import Part, Section, run

TOTAL_SECONDS = 1020
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
AGREEMENT = Part("benchmarks.gpu.agreement:check")
LEARNER = Part("benchmarks.gpu.speed:learner")
SAMPLER = Part("benchmarks.gpu.speed:sampler")
# A recipe that names the CPU may not offload, so this one leaves the device open, for the rehearsal.
OFFLOADED = {"learner.offload_optimizer": True, "learner.offload_activations": True, "model.device": "auto"}
LEARNS = [Part("benchmarks.gpu.runs:learns", (overrides,)) for overrides in ({}, {"max_lag": 1}, OFFLOADED)]
# The limits add up to more than the total, so the sections that matter most come first.
MACHINE = Section("machine", "dense", 60, [Part("benchmarks.gpu.speed:machine")])
SECTIONS = [
    Section("agreement", "dense", 90, [AGREEMENT]),
    Section("learner", "dense", 75, [LEARNER, Part("benchmarks.gpu.speed:profile_learner")]),
    Section("sampler", "dense", 75, [SAMPLER, Part("benchmarks.gpu.speed:profile_sampler")]),
    Section("step", "dense", 75, [Part("benchmarks.gpu.runs:atoll_step")]),
    Section("trl", "dense", 75, [Part("benchmarks.gpu.runs:trl_step", (False,))]),
    Section("learning", "tiny", 75, LEARNS),
    Section("mixture", "mixture", 90, [AGREEMENT, LEARNER, SAMPLER]),
    Section("large", "large", 150, [AGREEMENT, LEARNER, SAMPLER]),
    Section("trl-continuous", "dense", 120, [Part("benchmarks.gpu.runs:trl_step", (True,))]),
    # The first time on a machine, most of this goes on flash-linear-attention's tuning of its kernels.
    Section("hybrid", "hybrid", 450, [AGREEMENT, LEARNER, SAMPLER]),
]


def parse_arguments(words):
    names = [section.name for section in SECTIONS]
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the same code at tiny sizes on the CPU")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="for table.md, profile.txt and log.txt")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="SECTION", help=", ".join(names))
    parser.add_argument("--seconds", type=float, help="one time limit for all, in place of each section's own")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the tokens")
    return parser.parse_args(words)


def verdict(row):
    if row.passed is not None:
        return "passed" if row.passed else "FAILED"
    if row.met is not None:
        return "met" if row.met else "MISSED"
    return ""


def write_table(sections, bench, seconds):
    """Print each row and add it to table.md as it comes. Return True unless something failed or missed its target."""
    started = time.monotonic()
    verdicts = []
    with open(bench.out / "table.md", "w", encoding="utf-8") as table:

        def write(line):
            for stream in (sys.stdout, table):
                print(line, file=stream, flush=True)

        write("| At | Model | What | Result | Target on an H100 | |\n|---|---|---|---|---|---|")
        for section, row in run(sections, bench, seconds):
            verdicts.append(verdict(row))
            model = "" if section is MACHINE else bench.scale.shapes[section.model].title
            cells = [f"{time.monotonic() - started:.0f} s", model, row.what, row.result, row.target, verdicts[-1]]
            write("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        counts = [f"{verdicts.count(word)} {word.lower()}" for word in ("passed", "FAILED", "met", "MISSED")]
        write(f"\nChecks: {counts[0]}, {counts[1]}. Targets: {counts[2]}, {counts[3]}. Errors are in log.txt.")
    return not {"FAILED", "MISSED"} & set(verdicts)


def main(words=None):
    arguments = parse_arguments(words)
    os.environ.update(OFFLINE)
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        import torch

        if not torch.cuda.device_count():
            sys.exit("this PyTorch finds no CUDA GPU. To try the check on the CPU, add --rehearse")
    sections = [MACHINE, *(section for section in SECTIONS if section.name in arguments.only)]
    if arguments.seconds:
        sections[1:] = [section._replace(seconds=arguments.seconds) for section in sections[1:]]
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    for name in ("log.txt", "profile.txt"):
        (out / name).write_text("")
    with tempfile.TemporaryDirectory(prefix="atoll-gpu-") as work:
        bench = Bench(REHEARSAL if arguments.rehearse else FULL, "dense", Path(work), out, arguments.seed, print)
        is_good = write_table(sections, bench, arguments.seconds or TOTAL_SECONDS)
    print(f"The table, the profile and the log are in {out}")
    sys.exit(not is_good)


if __name__ == "__main__":
    # The sections have process groups of their own, so they stop only if this process gets to clean up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
