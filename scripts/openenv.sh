#!/bin/bash
# The real OpenEnv server for the tests, in .tools/openenv, since it cannot be installed beside mcp 2. Safe to run again.
set -euo pipefail
cd "$(dirname "$0")/.."
place=$PWD/.tools/openenv

if [[ ! -f $place/ready ]]; then
  python3 -m venv "$place"
  # Only what its server imports: most of its 300 MB is a web interface and model clients.
  "$place/bin/python" -m pip install -q --no-deps "openenv==0.10.0"
  "$place/bin/python" -m pip install -q --no-warn-conflicts fastapi uvicorn websockets "fastmcp==3.4.17"
  touch "$place/ready"
fi
