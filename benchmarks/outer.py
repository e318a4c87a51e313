"""The outer step against torchft's DiLoCo, with its own lighthouse, managers and Gloo, on one toy regression.

torchft is installed under .tools/. Both run in a network namespace with nothing but loopback, so this needs root.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch

from benchmarks.common import conclude
from benchmarks.links import Namespace
from tests.support.islands import Sea, Toy

TORCHFT = Path(__file__).parents[1] / ".tools/torchft"
ISLANDS, STEPS, INTERVAL = 2, 36, 6
# Fragments, then the keys of [islands]. torchft allows a delay only within one fragment's share of the interval.
CASES = [
    (1, {"delay": 0, "mix": 0.0, "outer_lr": 1.0, "outer_momentum": 0.0}),
    (1, {"delay": 0, "mix": 0.0, "outer_lr": 0.7, "outer_momentum": 0.9}),
    (2, {"delay": 2, "mix": 0.5, "outer_lr": 0.7, "outer_momentum": 0.9}),
]


class Problem:
    """Each island has its own data, and AdamW inside."""

    def __init__(self, index, fragments):
        generator = torch.Generator().manual_seed(0)
        self.layers = [torch.nn.Linear(8, 8, bias=False) for _ in range(fragments)]
        for layer in self.layers:
            layer.weight.data = torch.randn(8, 8, generator=generator) / 3
        self.truth, self.data = torch.randn(8, 8, generator=generator), torch.Generator().manual_seed(1 + index)
        self.optimizer = torch.optim.AdamW([layer.weight for layer in self.layers], lr=0.02)

    def step(self):
        outputs = inputs = torch.randn(16, 8, generator=self.data)
        for layer in self.layers:
            outputs = layer(outputs).tanh()
        self.optimizer.zero_grad()
        (outputs - (inputs @ self.truth).tanh()).square().mean().backward()
        self.optimizer.step()

    def weights(self):
        return torch.stack([layer.weight.detach().clone() for layer in self.layers])


def ours(sea, fragments, index):
    problem, model, trail = Problem(index, fragments), Toy(), []
    # torchft's first fragment is our last, and its fragments land where ours leave, so our steps count from the delay.
    model.weights = {str((n + 1) % fragments): layer.weight for n, layer in enumerate(problem.layers)}
    sync, first = sea.join(index, {"actor": model}, 2 * STEPS), sea.settings["delay"]
    sync.start(0, None)
    for step in range(first + 1, first + STEPS + 1):
        problem.step()
        sync.after_step(step, 1)
        trail.append(problem.weights())
    return torch.stack(trail)


def theirs(lighthouse, fragments, keys, index):
    from torchft import Manager, ProcessGroupGloo
    from torchft.local_sgd import DiLoCo

    problem, trail, limit = Problem(index, fragments), [], timedelta(minutes=2)
    store = torch.distributed.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    where = {"store_addr": "localhost", "store_port": store.port, "hostname": "localhost", "rank": 0, "world_size": 1}
    how = {"use_async_quorum": False, "init_sync": False, "lighthouse_addr": lighthouse, "replica_id": str(index)}
    manager = Manager(ProcessGroupGloo(limit), None, None, ISLANDS, **where, **how)
    rule = {"lr": keys["outer_lr"], "momentum": keys["outer_momentum"], "nesterov": bool(keys["outer_momentum"])}
    outer = [torch.optim.SGD(layer.parameters(), **rule) for layer in problem.layers]
    streaming = {"fragment_sync_delay": keys["delay"], "fragment_update_alpha": keys["mix"]}
    with DiLoCo(manager, problem.layers, problem.optimizer, outer, INTERVAL, **streaming):
        for _ in range(STEPS):
            problem.step()
            trail.append(problem.weights())
    manager.shutdown()
    return torch.stack(trail)


def compare():
    from torchft._torchft import LighthouseServer

    targets = {}
    for port, (fragments, keys) in enumerate(CASES, 29510):
        lighthouse = LighthouseServer(bind=f"127.0.0.1:{port}", min_replicas=ISLANDS)
        with ThreadPoolExecutor(ISLANDS) as pool, tempfile.TemporaryDirectory() as folder:
            reference = partial(theirs, f"http://127.0.0.1:{port}", fragments, keys)
            wanted = torch.stack([*pool.map(reference, range(ISLANDS))])
            sea = Sea(Path(folder), interval=INTERVAL, **keys)
            found = torch.stack([*pool.map(partial(ours, sea, fragments), range(ISLANDS))])
            sea.close()
        lighthouse.shutdown()
        gap, moved = (found - wanted).abs().max(), (wanted[:, -1] - wanted[:, 0]).abs().max()
        print(f"{fragments} fragments, {keys}: weights moved by up to {moved:.2f}, and differ by at most {gap:.1e}")
        targets[f"agrees with torchft to 1e-5 at every step: {keys}"] = gap < 1e-5
    conclude(targets)


def main():
    if not (TORCHFT / "torchft").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", TORCHFT]
        subprocess.run([*pip, "opentelemetry-exporter-otlp-proto-http==1.39.*"], check=True)
        subprocess.run([*pip, "--no-deps", "torchft==0.2.0"], check=True)
    sys.path.insert(0, str(TORCHFT))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHFT_USE_OTEL="false")
    Namespace().call(compare)


if __name__ == "__main__":
    main()
