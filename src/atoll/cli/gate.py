"""`atoll gate`."""

import json as jsonlib
import sys
from dataclasses import asdict
from pathlib import Path

from atoll.cli.text import describe_proof


def gate(run: str, /, *others: str, json: bool = False) -> None:
    """Exit 0 if the tapes prove that the policy changed, that the samplers served it, and that the islands agree.

    Args:
        run: A run folder, with any islands under it. Or a LoRA adapter's folder, which cannot show what was served.
        others: The folders of islands that ran elsewhere.
        json: Print the answers and failures as JSON.
    """
    from atoll.report.gate import ADAPTER, from_adapters
    from atoll.report.gate_logs import from_runs

    places = [run, *others]
    adapters = all(Path(place, ADAPTER).is_file() for place in places)
    proof = from_adapters([*map(Path, places)]) if adapters else from_runs(places)
    print(jsonlib.dumps({"proven": not proof.failures, **asdict(proof)}, indent=2) if json else describe_proof(proof))
    sys.exit(bool(proof.failures))
