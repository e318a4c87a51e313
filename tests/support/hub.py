"""A stand-in for the Hugging Face hub's upload routes, on loopback. Each repository becomes a folder."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import ModelCard

TOKEN = "stand-in-token"


@contextmanager
def serving_hub(folder):
    """Yields its URL, and the cards that it was asked to validate."""
    large_files, validated = {}, []

    def commit(repository, body):
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] in ("file", "lfsFile"):
                content = base64.b64decode(value["content"]) if line["key"] == "file" else large_files[value["oid"]]
                (folder / repository / value["path"]).write_bytes(content)
        return {"commitUrl": f"{url}/{repository}/commit/{'0' * 40}", "commitOid": "0" * 40}

    def answer(path, body):
        match path.strip("/").split("/"):
            case ["api", "repos", "create"]:
                repository = "{organization}/{name}".format(**json.loads(body))
                (folder / repository).mkdir(parents=True)
                return {"url": f"{url}/{repository}"}
            case ["api", "validate-yaml"]:
                validated.append(ModelCard(json.loads(body)["content"]))
                return {}
            case ["api", "models", _, _, "preupload", "main"]:
                paths = [file["path"] for file in json.loads(body)["files"]]
                modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
                return {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}
            case [_, _, "info", "lfs", "objects", "batch"]:
                actions = {"actions": {"upload": {"href": f"{url}/large"}}}
                return {"objects": [item | actions for item in json.loads(body)["objects"]]}
            case ["large"]:
                large_files[hashlib.sha256(body).hexdigest()] = body
                return {}
            case ["api", "models", owner, name, "commit", "main"]:
                return commit(f"{owner}/{name}", body)
        return None

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            allowed = self.path == "/large" or self.headers.get("Authorization") == f"Bearer {TOKEN}"
            reply = answer(self.path, body) if allowed else None
            data = json.dumps(reply or {}).encode()
            self.send_response(404 if reply is None else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_PUT = do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield url, validated
        finally:
            server.shutdown()
