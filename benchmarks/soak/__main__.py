"""The seed fixes the order of the faults and their sizes. Where each one lands depends on timing too."""

import argparse
import multiprocessing
import os
import random
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import fsspec

from benchmarks.common import conclude
from benchmarks.soak import scenes, user, watch
from tests.support.models import tiny_model

SCENES = (scenes.Local, scenes.Lasting, scenes.Remote, scenes.Islands)
LEAK_KB = 40  # for each step. The event log, which a run holds, takes less
LEAK_STEPS = 200  # with fewer, the allocator's own swings would count


def play(kind, faults, folder, seed):
    """Returns what it has to say, and whether every check held."""
    chance, memory, sizes = random.Random(f"{seed} {kind.__name__}"), watch.Memory(), []
    (folder / kind.__name__).mkdir()
    os.chdir(folder / kind.__name__)
    watch.adopt_orphans()
    try:
        scene = kind(folder / "model", 400 * len(faults) + 1000, chance, memory)  # so that no task comes up twice
        scene.recover(4)
        while kind.long_lived and scene.size()[0] < 20:
            scene.recover()
        for fault in faults:
            sizes.append(scene.size())
            print(f"{kind.__name__}, step {sizes[-1][0]}: {fault.replace('_', ' ')}", flush=True)
            time.sleep(chance.uniform(0, 0.5))
            getattr(scene, fault)()
            scene.recover()
        told = [f"{name} {first:.0f} to {memory.most[name]:.0f} MB" for name, first in memory.first.items()]
        if kind.long_lived:
            while scene.size()[0] < sizes[0][0] + LEAK_STEPS:
                scene.recover()
            told.append(watch.check_leak(sizes[0], scene.size(), LEAK_KB))
        return f"{kind.__name__}: {len(faults)} faults in {scene.finish()} steps; {'; '.join(told)}", True
    except watch.Broken as broken:
        return f"{kind.__name__}, in {os.getcwd()}: {broken}", False
    finally:
        watch.end_all()


def warm_up(folder):
    """Import what each run needs, and start no thread: every process is a fork of this one."""
    os.environ.update(OMP_NUM_THREADS="1", XDG_CACHE_HOME=str(folder / "cache"), ATOLL_SECRET="soak")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")]))
    import torch._dynamo  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401

    import atoll.cli.commands
    import atoll.run.api
    import atoll.run.launch  # noqa: F401

    fsspec.register_implementation("soak", user.Storage)
    maker = watch.Life(tiny_model, folder / "model")
    watch.until("the model", lambda: maker.status is not None)


def main():
    known = [fault for kind in SCENES for fault in kind.faults]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--only", nargs="+", choices=known, default=known, metavar="FAULT")
    options = parser.parse_args()
    faults = [*islice(cycle(options.only), options.faults)]
    random.Random(options.seed).shuffle(faults)
    warm_up(folder := Path(tempfile.mkdtemp(prefix="atoll-soak-")))
    shares = {kind: own for kind in SCENES if (own := [fault for fault in faults if fault in kind.faults])}
    # Side by side, since each mostly waits.
    with ProcessPoolExecutor(len(shares), multiprocessing.get_context("fork")) as pool:
        outcomes = dict(pool.map(partial(play, folder=folder, seed=options.seed), shares, shares.values()))
    seconds = sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"{len(faults)} faults took {seconds:.0f} CPU seconds")
    if all(outcomes.values()):
        shutil.rmtree(folder)
    conclude(outcomes)


if __name__ == "__main__":
    main()
