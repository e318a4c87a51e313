"""Run a task's compose file. Docker Compose reads the file, and we then check it and confine it to the sandbox."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from atoll.core.errors import EpisodeFailure
from atoll.sandbox.engine import Engine, call
from atoll.sandbox.images import Images
from atoll.sandbox.machine import MachineSpec

PROCESS_LIMIT = 4096
# As process 1, the shell collects orphans, and no signal from inside the container can end it.
IDLE = ["sh", "-c", "while :; do sleep 86400 & wait; done"]

_NO_LOGS = "/atoll-no-logs"  # older tasks mount their logs from the host; ours stay inside
_HOST_ACCESS_KEYS = (
    "privileged",
    "devices",
    "device_cgroup_rules",
    "security_opt",
    "volumes_from",
    "use_api_socket",
    "provider",
    "post_start",
    "pre_stop",
    "secrets",
    "configs",
    "gpus",
    "cgroup_parent",
)
_NAMESPACES = ("network_mode", "pid", "ipc", "uts", "userns_mode", "cgroup")
_ALLOWED_CAPABILITIES = {"NET_ADMIN", "NET_RAW", "NET_BIND_SERVICE", "SYS_PTRACE"}


async def read_project(engine: Engine, spec: MachineSpec) -> dict[str, Any]:
    """Return the compose file in its normalised form. Of the user's variables, it sees only those in the recipe."""
    folder = spec.folder
    main = {"image": spec.image} if spec.image else {"build": {"context": str(folder)}}
    variables = {
        **spec.variables,
        **spec.env,
        "CONTEXT_DIR": str(folder),
        "MAIN_IMAGE_NAME": "main",
        "PREBUILT_IMAGE_NAME": spec.image or "",
        "CPUS": str(spec.cpus or engine.info["NCPU"]),
        "MEMORY": f"{spec.memory_mb or engine.info['MemTotal'] >> 20}M",
    }
    for name in ("VERIFIER_LOGS", "AGENT_LOGS", "ARTIFACTS"):
        variables |= {f"HOST_{name}_PATH": _NO_LOGS, f"ENV_{name}_PATH": f"{_NO_LOGS}/{name}"}
    arguments = ["-p", "task", "--project-directory", str(folder), "-f", "-", "-f", str(spec.compose_file)]
    base = {"services": {"main": {**main, "command": IDLE}}}
    text = await _compose(engine, [*arguments, "config", "--format=json"], base, variables, spec)
    project: dict[str, Any] = json.loads(text)
    for service in project["services"].values():
        service["volumes"] = [mount for mount in service.get("volumes", ()) if mount.get("source") != _NO_LOGS]
    if requests := _host_access_requests(project, folder):
        raise EpisodeFailure("sandbox", f"{spec.compose_file} reaches outside the sandbox: {', '.join(requests)}")
    return project


def _host_access_requests(project: dict[str, Any], folder: Path) -> list[str]:
    """List every setting in the project that would reach outside the sandbox."""
    requests = []
    for name, service in project["services"].items():
        keys = [key for key in _HOST_ACCESS_KEYS if service.get(key)]
        keys += [key for key in _NAMESPACES if service.get(key, "none").split(":")[0] not in ("none", "service")]
        keys += [f"cap_add {cap}" for cap in service.get("cap_add", ()) if cap not in _ALLOWED_CAPABILITIES]
        paths = [mount["source"] for mount in service["volumes"] if mount["type"] == "bind"]
        if "build" in service:
            paths.append(service["build"]["context"])
        keys += [path for path in paths if not (folder / path).resolve().is_relative_to(folder)]
        requests += [f"{name}: {key}" for key in keys]
    for kind, default_driver in (("volumes", "local"), ("networks", "bridge")):
        for name, resource in project.get(kind, {}).items():
            if (
                resource.get("external")
                or resource.get("driver_opts")
                or resource.get("driver", default_driver) != default_driver
            ):
                requests.append(f"{kind}: {name}")
    return requests


async def image_of(images: Images, service: dict[str, Any], spec: MachineSpec) -> str:
    timeout = spec.build_timeout
    build = service.get("build")
    if not build:
        if service["image"] == spec.image:
            return await images.pull_or_build(service["image"], spec.folder, timeout)
        return await images.pull(service["image"], timeout)
    options = [f"--build-arg={name}={value}" for name, value in build.get("args", {}).items() if value is not None]
    if "target" in build:
        options.append(f"--target={build['target']}")
    if build.get("dockerfile", "Dockerfile") != "Dockerfile":
        options.append(f"--file={build['dockerfile']}")
    return await images.build(Path(build["context"]), timeout, options)


def confine(project: dict[str, Any], spec: MachineSpec, labels: dict[str, str], network: str | None) -> None:
    """Label everything, set the limits, and drop names and ports that episodes would fight over."""
    if network:
        project.pop("networks", None)
    for resource in (*project.get("networks", {}).values(), *project.get("volumes", {}).values()):
        resource.pop("name", None)
        resource["labels"] = labels
    for service in project["services"].values():
        for key in ("build", "container_name", "ports", "deploy", "scale", "restart", "mem_reservation"):
            service.pop(key, None)
        if network:
            for key in ("networks", "hostname", "extra_hosts", "dns", "dns_search", "expose", "links"):
                service.pop(key, None)
            service["network_mode"] = network
        for volume in service["volumes"]:
            volume["read_only"] = volume["type"] == "bind" or volume.get("read_only", False)
        service.update(labels=labels, pull_policy="never", logging={"driver": "none"}, pids_limit=PROCESS_LIMIT)
        if spec.cpus:
            service.update(cpus=spec.cpus)
        if spec.memory_mb:
            service.update(mem_limit=spec.memory_mb << 20, memswap_limit=spec.memory_mb << 20)


async def up(engine: Engine, name: str, project: dict[str, Any], spec: MachineSpec) -> None:
    await _compose(engine, ["-p", name, "-f", "-", "up", "--detach", "--wait"], project, {}, spec)


async def _compose(
    engine: Engine, arguments: list[str], project: dict[str, Any], variables: dict[str, str], spec: MachineSpec
) -> str:
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    path = shutil.which(program[0])
    if not path:
        raise EpisodeFailure("sandbox", f"{spec.compose_file} needs Docker Compose, which is not installed")
    plugins = os.environ.get("DOCKER_CONFIG") or str(Path.home() / ".docker")
    env = {**variables, "PATH": os.defpath, "DOCKER_CONFIG": plugins, "DOCKER_HOST": engine.address}
    what = f"Docker Compose, on {spec.compose_file},"
    return await call(what, [path, *program[1:], *arguments], env, spec.build_timeout, text=json.dumps(project))
