"""Runs the GPU check's rehearsal with a fault planted in each section. Its one argument is the output folder."""

import os
import sys
import time
from dataclasses import replace

from benchmarks.gpu import __main__ as command
from benchmarks.gpu.sections import Part, Section


def raises(bench):
    raise ValueError("planted")


def dies(bench):
    os._exit(3)


def hangs(bench):
    time.sleep(600)


def wrong_gradient(bench):
    """One small weight of one layer gets a gradient that is 5% too large."""
    weight = bench.actor.network.parameters()["model.layers.1.self_attn.k_norm.weight"]
    weight.register_hook(lambda gradient: 1.05 * gradient)


def wrong_temperature(bench):
    from atoll.sample.engine import Engine

    generate = Engine.generate
    Engine.generate = lambda engine, request: generate(engine, replace(request, temperature=1.02))


def planted(name):
    return Part(f"tests.support.gpu_faults:{name}")


if __name__ == "__main__":
    command.SECTIONS = [
        Section("dies", "dense", 60, [planted("dies")]),
        Section("hangs", "dense", 1, [planted("hangs")]),
        Section("gradient", "dense", 120, [planted("raises"), planted("wrong_gradient"), command.AGREEMENT]),
        Section("sampler", "mixture", 120, [planted("wrong_temperature"), command.AGREEMENT]),
        Section("learning", "tiny", 120, [Part("benchmarks.gpu.runs:learns", ({"algorithm.lr": 1e-9},))]),
    ]
    command.main(["--rehearse", "--out", sys.argv[1]])
