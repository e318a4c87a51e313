"""A task's compose file, read by Docker Compose itself and then held to the sandbox's rules."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from atoll.core.errors import EpisodeFailure
from atoll.sandbox.engine import Engine, call
from atoll.sandbox.images import Images
from atoll.sandbox.machine import Blueprint

PROCESS_LIMIT = 4096
# As process 1, the shell collects orphans, and no signal from inside the container can end it.
IDLE = ["sh", "-c", "while :; do sleep 86400 & wait; done"]

_NO_LOGS = "/atoll-no-logs"  # older tasks mount their logs from the host; ours stay inside
_HOST_ACCESS = ("privileged", "devices", "device_cgroup_rules", "security_opt", "volumes_from", "use_api_socket")
_HOST_ACCESS_TOO = ("provider", "post_start", "pre_stop", "secrets", "configs", "gpus", "cgroup_parent")
_NAMESPACES = ("network_mode", "pid", "ipc", "uts", "userns_mode", "cgroup")
_CAPABILITIES = {"NET_ADMIN", "NET_RAW", "NET_BIND_SERVICE", "SYS_PTRACE"}


async def read_project(engine: Engine, blueprint: Blueprint) -> dict[str, Any]:
    """The file in its full form. Of the user's variables it sees only those that the recipe lists."""
    folder = blueprint.folder
    main = {"image": blueprint.image} if blueprint.image else {"build": {"context": str(folder)}}
    variables = {
        **blueprint.variables,
        **blueprint.env,
        "CONTEXT_DIR": str(folder),
        "MAIN_IMAGE_NAME": "main",
        "PREBUILT_IMAGE_NAME": blueprint.image or "",
        "CPUS": str(blueprint.cpus or engine.info["NCPU"]),
        "MEMORY": f"{blueprint.memory_mb or engine.info['MemTotal'] >> 20}M",
    }
    for name in ("VERIFIER_LOGS", "AGENT_LOGS", "ARTIFACTS"):
        variables |= {f"HOST_{name}_PATH": _NO_LOGS, f"ENV_{name}_PATH": f"{_NO_LOGS}/{name}"}
    arguments = ["-p", "task", "--project-directory", str(folder), "-f", "-", "-f", str(blueprint.compose_file)]
    base = {"services": {"main": {**main, "command": IDLE}}}
    text = await _compose(engine, [*arguments, "config", "--format=json"], base, variables, blueprint)
    project: dict[str, Any] = json.loads(text)
    for service in project["services"].values():
        service["volumes"] = [each for each in service.get("volumes", ()) if each.get("source") != _NO_LOGS]
    if asked := _reaches_out(project, folder):
        raise EpisodeFailure("sandbox", f"{blueprint.compose_file} reaches outside the sandbox: {', '.join(asked)}")
    return project


def _reaches_out(project: dict[str, Any], folder: Path) -> list[str]:
    asked = []
    for name, service in project["services"].items():
        keys = [key for key in (*_HOST_ACCESS, *_HOST_ACCESS_TOO) if service.get(key)]
        keys += [key for key in _NAMESPACES if service.get(key, "none").split(":")[0] not in ("none", "service")]
        keys += [f"cap_add {each}" for each in service.get("cap_add", ()) if each not in _CAPABILITIES]
        paths = [each["source"] for each in service["volumes"] if each["type"] == "bind"]
        paths += [service["build"]["context"]] if "build" in service else []
        keys += [path for path in paths if not (folder / path).resolve().is_relative_to(folder)]
        asked += [f"{name}: {key}" for key in keys]
    for kind, usual in (("volumes", "local"), ("networks", "bridge")):
        for name, each in project.get(kind, {}).items():
            if each.get("external") or each.get("driver_opts") or each.get("driver", usual) != usual:
                asked.append(f"{kind}: {name}")
    return asked


async def image_of(images: Images, service: dict[str, Any], blueprint: Blueprint) -> str:
    timeout = blueprint.build_timeout
    if not (build := service.get("build")):
        if service["image"] == blueprint.image:
            return await images.pull_or_build(service["image"], blueprint.folder, timeout)
        return await images.pull(service["image"], timeout)
    options = [f"--build-arg={name}={value}" for name, value in build.get("args", {}).items() if value is not None]
    options += [f"--target={build['target']}"] if "target" in build else []
    options += [f"--file={build['dockerfile']}"] if build.get("dockerfile", "Dockerfile") != "Dockerfile" else []
    return await images.build(Path(build["context"]), timeout, options)


def confine(project: dict[str, Any], blueprint: Blueprint, labels: dict[str, str], network: str | None) -> None:
    """Label everything, set the limits, and drop names and ports that episodes would fight over."""
    if network:
        project.pop("networks", None)
    for each in (*project.get("networks", {}).values(), *project.get("volumes", {}).values()):
        each.pop("name", None)
        each["labels"] = labels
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
        if blueprint.cpus:
            service.update(cpus=blueprint.cpus)
        if blueprint.memory_mb:
            service.update(mem_limit=blueprint.memory_mb << 20, memswap_limit=blueprint.memory_mb << 20)


async def up(engine: Engine, name: str, project: dict[str, Any], blueprint: Blueprint) -> None:
    await _compose(engine, ["-p", name, "-f", "-", "up", "--detach", "--wait"], project, {}, blueprint)


async def _compose(
    engine: Engine, arguments: list[str], project: dict[str, Any], variables: dict[str, str], blueprint: Blueprint
) -> str:
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not (path := shutil.which(program[0])):
        raise EpisodeFailure("sandbox", f"{blueprint.compose_file} needs Docker Compose, which is not installed")
    plugins = os.environ.get("DOCKER_CONFIG") or str(Path.home() / ".docker")
    env = {**variables, "PATH": os.defpath, "DOCKER_CONFIG": plugins, "DOCKER_HOST": engine.address}
    what = f"Docker Compose, on {blueprint.compose_file},"
    return await call(what, [path, *program[1:], *arguments], env, blueprint.build_timeout, text=json.dumps(project))
