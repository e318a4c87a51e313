#!/bin/bash
# Prepare a Debian machine, as root, for the container tests. Safe to run again: each step is skipped once done.
# Apart from Podman's packages, everything goes under .tools/. Needs micromamba, for Python 3.12 and Docker Compose.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/.tools
mkdir -p "$tools"

packages=(podman buildah runc catatonit netavark aardvark-dns iptables iproute2 debootstrap)
if [[ $(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u) != installed || ! -d $tools/docker ]]; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
fi

# Docker is unpacked and not installed, so that no service starts and no other Docker is replaced.
if [[ ! -d $tools/docker ]]; then
  work=$(mktemp -d "$tools/work.XXXXXX")
  (cd "$work" && apt-get download -qq docker.io containerd docker-registry)
  for package in "$work"/*.deb; do dpkg -x "$package" "$work/docker"; done
  mv "$work/docker" "$tools/docker"
  rm -r "$work"
fi

# runc and these limits work in nested virtual machines, where crun and Podman's own limits do not.
cat >"$tools/containers.conf" <<'CONF'
[containers]
default_ulimits = ["nofile=20000:20000", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
exit_command_delay = 10
CONF

# The tests load these as images, and so need no image registry.
make_image() {
  local name=$1 included=$2 work
  [[ -f $tools/$name.tar && $(cat "$tools/$name.packages" 2>/dev/null) == "$included" ]] && return
  work=$(mktemp -d "$tools/work.XXXXXX")
  debootstrap --variant=minbase --include="$included" bookworm "$work/root" >"$tools/$name.log"
  rm -rf "$work"/root/usr/share/{doc,locale,man}/* "$work"/root/var/{cache/apt/archives,lib/apt/lists}/*
  tar -C "$work/root" -cf "$work/$name.tar" .
  mv "$work/$name.tar" "$tools/$name.tar"
  echo "$included" >"$tools/$name.packages"
  rm -rf --one-file-system "$work"
}
make_image python python3-pytest,python3-pip,python-is-python3,procps &
make_image base git,tmux  # Terminus-2 works in tmux
wait $!

# Harbor is the reference for verdicts. The hosted-sandbox tests run in its environment, so that has pytest too.
if [[ ! -f $tools/harbor/ready ]]; then
  [[ -x $tools/harbor/bin/python ]] || micromamba create -q -y -p "$tools/harbor" -c conda-forge python=3.12 pip docker-compose
  "$tools/harbor/bin/python" -m pip install -q "harbor==0.26.0" cloudpickle psutil tomli-w xxhash safetensors pytest pytest-asyncio pytest-timeout hypothesis
  touch "$tools/harbor/ready"
fi
mkdir -p "$tools/docker/config/cli-plugins"
echo {} >"$tools/docker/config/config.json"
ln -sf "$tools/harbor/bin/docker-compose" "$tools/docker/config/cli-plugins/docker-compose"
