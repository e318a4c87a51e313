#!/bin/bash
# Install verifiers and mini-swe-agent for their examples, each in a Python environment of its own under .tools/.
# Safe to run again: an environment is installed again only when its list of packages changes.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/.tools
uv=$tools/verifiers/bin/uv

# verifiers needs uv itself, and uv installs the rest in a few seconds where pip takes two minutes.
if [[ ! -x $uv ]]; then
  python3 -m venv "$tools/verifiers"
  "$tools/verifiers/bin/python" -m pip install -q "uv==0.14.0"
fi

install() {
  local place=$tools/$1
  shift
  if [[ $(cat "$place/ready" 2>/dev/null) != "$*" ]]; then
    [[ -x $place/bin/python ]] || python3 -m venv --without-pip "$place"
    "$uv" pip install -q --python "$place/bin/python" "$@"
    echo "$*" >"$place/ready"
  fi
}
install verifiers "verifiers==0.4.0" "openai==2.54.0"
install mini-swe-agent "mini-swe-agent==2.4.6" "litellm==1.115.1" "openai==3.76.1"

# verifiers installs the packages of its chat loop in each episode. With a lock file, that needs no network.
PATH=$tools/verifiers/bin:$PATH UV_CACHE_DIR=$tools/verifiers/uv-cache "$tools/verifiers/bin/python" - <<'PYTHON'
import asyncio
import subprocess
from importlib.metadata import version
from pathlib import Path

from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import SubprocessConfig, make_runtime


async def prepare():
    runtime = make_runtime(SubprocessConfig())
    await runtime.start()
    try:
        _, script = await runtime.prepare_uv_script(CHAT_PROGRAM_SOURCE, activate=False)
    finally:
        await runtime.stop()
    return script


script = asyncio.run(prepare())
options = ["--quiet", "--no-config", "--script", script]
if not Path(f"{script}.lock").exists():
    pins = [f"--upgrade-package={name}=={version(name)}" for name in ("openai", "tenacity")]
    subprocess.run(["uv", "lock", *options, *pins], check=True)
subprocess.run(["uv", "sync", *options], check=True)
PYTHON
