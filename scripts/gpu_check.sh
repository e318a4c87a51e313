#!/bin/bash
# Runs `python -m benchmarks.gpu` with these arguments on a machine that has no network, from the checkout and the wheels
# that `make gpu-bundle` put in dist/gpu. They go into a temporary folder, so the machine's Python is left as it was.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
wheels=${WHEELS:-$root/dist/gpu}
[[ -d $wheels ]] || { echo "$wheels is missing: run make gpu-bundle where there is a network" >&2; exit 1; }

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
"$python" -m pip install --quiet --disable-pip-version-check --root-user-action=ignore --no-index --no-deps --no-compile \
  --no-cache-dir --target "$site/packages" "$wheels"/*.whl
# Each section is a new process. Where Python cannot keep its bytecode, each would compile PyTorch's source again.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$site/bytecode
PYTHONPATH=$root/src:$root:$site/packages "$python" -m benchmarks.gpu "$@"
