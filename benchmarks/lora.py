"""The `lora` recipe's held-out gain, and the size of what it leaves."""

import tempfile
from pathlib import Path

from benchmarks.common import conclude, train


def main():
    with tempfile.TemporaryDirectory() as out:
        run = train("lora", out)
        size = Path(out, "model/adapter_model.safetensors").stat().st_size
    print(f"lora: {run}; the adapter takes {size / 1e6:.1f} MB")
    conclude({"a gain whose interval is clear of zero": run.report["verdict"] == "improved"})


if __name__ == "__main__":
    main()
