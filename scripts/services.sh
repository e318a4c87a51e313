#!/bin/bash
# What the storage and cloud tests run against: SeaweedFS as an S3 server, and SkyPilot in an environment of its own.
# Safe to run again. Everything goes under .tools/. Needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/.tools
mkdir -p "$tools"

[[ -x $tools/seaweedfs/bin/weed ]] || micromamba create -q -y -p "$tools/seaweedfs" -c conda-forge "seaweedfs=4.*"

if [[ ! -f $tools/sky/ready ]]; then
  python3 -m venv "$tools/sky"
  "$tools/sky/bin/python" -m pip install -q --no-compile "skypilot==0.14.3"
  touch "$tools/sky/ready"
fi
