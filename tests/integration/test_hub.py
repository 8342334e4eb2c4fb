"""Fetching a model, from a mirror that this test runs."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import snapshot_download

from quartet_server.contract.settings import HubSource
from quartet_server.storage import download
from tests.support.chat import check
from tests.support.deployment import eventually, serve

COMMIT = "c" * 40


@pytest.fixture
def mirror(zoo):
    """A hub with one model, beside files that no pod should fetch. It records the `keys` it saw and what it `sent`."""
    assert zoo["llama"]  # writes the checkpoint
    files = {file.name: file.read_bytes() for file in (zoo.root / "llama").iterdir()}
    files |= {"run.py": b"exit()", "model.bin": b"x"}
    repository = {"id": "org/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    tree = [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    ]

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.keys.add(self.headers["Authorization"])
            if self.path.startswith("/api/"):
                data = json.dumps(tree if "/tree/" in self.path else repository).encode()
            else:
                data = files[self.path.rpartition("/")[2]]
            self.send_response(200)
            for name, value in {
                "Content-Length": len(data),
                "ETag": hashlib.sha1(data).hexdigest(),
                "X-Repo-Commit": COMMIT,
                "X-HF-Warning": "load; The mirror is busy.",
            }.items():
                self.send_header(name, value)
            self.end_headers()
            return data

        def do_GET(self):
            server.sent.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys = set()
        server.sent = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_two_pods_fetch_the_weights_once_and_no_code_and_log_no_secret(zoo, mirror, tmp_path):
    spec = {
        "models": [{"name": "tiny", "uri": "hf://org/tiny", "kvCache": {"dtype": "float32"}}],
        "prefill": {},
        "decode": {},
    }
    spec["hub"] = {"endpoint": f"http://127.0.0.1:{mirror.server_port}"}
    variables = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN": "hf_secret", "QUARTET_LOG_FORMAT": "json"}
    with serve(tmp_path, spec, variables) as pods:
        reply = check(pods, "tiny", zoo["llama"], ["A secret question."])
        reports = [pod["report"]["models"]["tiny"] for pod in pods.status()["pods"]]
        eventually(lambda: (tmp_path / "serve.log").read_text().count(reply._request_id) == 3)
    assert {(report["origin"], report["commit"]) for report in reports} == {("org/tiny@main", COMMIT)}
    assert [mirror.sent.count(name) for name in ("model.safetensors", "run.py", "model.bin")] == [1, 0, 0]
    assert mirror.keys == {"Bearer hf_secret"}
    log = (tmp_path / "serve.log").read_text()
    lines = [json.loads(line) for line in log.splitlines() if reply._request_id in line]
    assert {line.get("route") or line["call"] for line in lines} == {"chat", "generate", "prefill"}
    assert {json.loads(line)["level"] for line in log.splitlines() if "The mirror is busy." in line} == {"warning"}
    assert "secret" not in log
    assert "a-token-for-tests" not in log


def test_a_download_tells_its_progress(mirror, tmp_path, monkeypatch):
    at_mirror = {"endpoint": f"http://127.0.0.1:{mirror.server_port}", "cache_dir": tmp_path}
    monkeypatch.setattr(download, "snapshot_download", partial(snapshot_download, **at_mirror))
    shares = []
    download.fetch(HubSource(repo="org/tiny"), shares.append)
    assert shares[-1] == 1
    assert all(0 <= share <= 1 for share in shares)
