"""SeaweedFS, a real S3 server, on loopback, and a relay in front of it that a test can cut."""

import json
import select
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.parts import require

WEED = Path(__file__).parents[2] / ".tools/seaweedfs/bin/weed"
KEY, PASSWORD = "test-key", "test-password-5e1f"


def environment(port):
    """Explicit keys, so that no client looks for others."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
    }


def _free_ports(count):
    """Below the range that the system hands out, so that no other connection takes one meanwhile."""
    ports = []
    for port in range(23000, 32000):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            return ports


@contextmanager
def server(folder):
    """Yields its port, and a client. It has the bucket `bucket`."""
    require(WEED.exists(), "SeaweedFS: run scripts/services.sh")
    import s3fs

    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": PASSWORD}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [WEED, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."]
    command += ["-s3.config=s3.json", "-s3.port.iceberg=0", "-master.peers=none", "-master.volumeSizeLimitMB=64"]
    command += ["-volume.max=100", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        process = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
        stack.callback(process.kill)
        url = f"http://127.0.0.1:{ports['s3.port']}"
        fs = s3fs.S3FileSystem(key=KEY, secret=PASSWORD, endpoint_url=url, use_listings_cache=False)
        while True:
            assert process.poll() is None, (folder / "log").read_text()
            with suppress(Exception):
                socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
                fs.makedirs("bucket", exist_ok=True)
                fs.pipe_file("bucket/ready", b"0" * 9999)
                break
            time.sleep(0.1)
        yield ports["s3.port"], fs


class Relay(socketserver.ThreadingTCPServer):
    """While `cut` is set, it drops every connection that speaks."""

    daemon_threads, block_on_close = True, False

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.port, self.cut = target, self.server_address[1], False
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, client, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as upstream:
            for end in (client, upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for end in select.select([client, upstream], [], [])[0]:
                    if not (data := end.recv(2**16)) or self.cut:
                        return
                    (upstream if end is client else client).sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
