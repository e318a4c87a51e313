"""Train a small random Qwen3-MoE in bf16, with and without routing replay, and compare the sampler with the learner."""

import tempfile
from pathlib import Path
from statistics import fmean

from tests.support.models import tiny_model
from tests.support.runs import Project

SIZES = {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 6, "num_experts": 32, "num_experts_per_tok": 4}
SETTINGS = ["steps=4", "model.precision=bf16", "sampling.max_tokens=32", "algorithm.lr=1e-4", "algorithm.group_size=8"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        project = Project(folder, tiny_model(folder / "model", "qwen3_moe", **SIZES))
        for replay in ("true", "false"):
            project.train(*SETTINGS, f"out={folder / replay}", f"sampling.routing_replay={replay}")
            steps = project.events("step", folder / replay)
            gaps = [step["gap"]["0"] for step in steps]
            figures = {"mean gap": fmean(gap["mean"] for gap in gaps), "largest gap": max(gap["max"] for gap in gaps)}
            figures["computed share"] = fmean(step["computed_tokens"] / step["flat_tokens"] for step in steps)
            if replay == "true":
                figures["routings that differ"] = fmean(gap["experts"] for gap in gaps)
            print(f"routing_replay = {replay}:", ", ".join(f"{key} {value:.3g}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
