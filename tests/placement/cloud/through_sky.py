"""Runs in SkyPilot's environment. Gives each command line to its real `sky` command, and reports what that would ask of
SkyPilot's server."""

import json
import os
import sys
from unittest import mock

from click.testing import CliRunner
from sky.client.cli import command

asked = []


def launch(dag, name, *_, _need_confirmation, **__):
    (task,) = dag.tasks
    # All of `task.validate` but the resources, which need a catalogue from the network.
    task.validate_name(), task.validate_run(), task.expand_and_validate_workdir()
    resources = [
        [each.infra.to_str(), each.accelerators, each.use_spot, each.disk_size, each.job_recovery]
        for each in task.resources
    ]
    secrets = {key: value.get_secret_value() for key, value in task.secrets.items()}
    asked.append(
        [name, task.num_nodes, type(task.resources).__name__, resources, secrets, task.run, _need_confirmation]
    )


def machine(task, cluster_name, idle_minutes_to_autostop, **_):
    task.validate_name(), task.validate_run(), task.expand_and_validate_workdir()
    secrets = {key: value.get_secret_value() for key, value in task.secrets.items()}
    asked.append(["machine", cluster_name, idle_minutes_to_autostop, [each.ports for each in task.resources], secrets])
    sys.exit(0)


def endpoint(clusters, _records, _ip, _endpoints, port):
    asked.append(["endpoint", *clusters, port])


def queue(**options):
    asked.append(["queue", options["skip_finished"]])
    return None, mock.Mock()


def told(verb):
    return lambda **options: asked.append([verb, options["name"], options.get("job_id") or options.get("job_ids")]) or 0


record = command.responses.ManagedJobRecord(job_name="busy")
with (
    mock.patch.multiple(
        command.managed_jobs, launch=launch, cancel=told("cancel"), tail_logs=told("logs"), pool_status=mock.Mock()
    ),
    mock.patch.multiple(
        command, _async_call_or_wait=lambda *_: ([1], None), _handle_jobs_queue_request=lambda *_, **__: (0, "")
    ),
    mock.patch.multiple(command, _show_endpoint=endpoint, _get_cluster_records_and_set_ssh_config=lambda *_, **__: []),
    mock.patch.multiple(command.sdk, launch=machine, enabled_clouds=mock.Mock()),
    mock.patch.object(command.cli_utils, "get_managed_job_queue", queue),
    mock.patch.object(command.sdk, "stream_and_get", lambda *_, **__: ([record], 1, {}, 1)),
):
    outputs = []
    for words, secrets in json.load(sys.stdin):
        with mock.patch.dict(os.environ, secrets):
            result = CliRunner().invoke(command.cli, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        outputs.append(result.output)
print(json.dumps([asked, outputs]))
