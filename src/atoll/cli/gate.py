"""`atoll gate` proves that training reached the samplers. `report/gate.py` has the reasoning."""

import json as jsonlib
import sys
from dataclasses import asdict
from pathlib import Path

from atoll.cli.text import describe_proof


def gate(run: str, /, *others: str, json: bool = False) -> None:
    """Exit 0 if the event logs prove that the policy changed, that the samplers served it, and that the islands agree.

    Args:
        run: A run folder, with any islands under it. Or a LoRA adapter's folder, which cannot show what was served.
        others: The folders of islands that ran elsewhere.
        json: Print the answers and failures as JSON.
    """
    from atoll.report.gate import ADAPTER, from_adapters
    from atoll.report.gate_logs import from_runs

    places = [run, *others]
    if all(Path(place, ADAPTER).is_file() for place in places):
        proof = from_adapters([Path(place) for place in places])
    else:
        proof = from_runs(places)
    print(jsonlib.dumps({"proven": not proof.failures, **asdict(proof)}, indent=2) if json else describe_proof(proof))
    sys.exit(1 if proof.failures else 0)
