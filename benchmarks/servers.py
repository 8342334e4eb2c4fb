"""Starting the servers that the benchmarks measure."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LAYOUTS = {"one pod": ["decode"], "split": ["visual", "audio", "prefill", "decode"]}


@contextlib.contextmanager
def server(command: list[str], probe: str | None = None) -> Iterator[tuple[str, int]]:
    """Its URL and process id. Without a probe, it waits for the line that `quartet serve` prints when it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not (answers(url + probe) if probe else "Serving on" in Path(log.name).read_text()):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} exited:\n{Path(log.name).read_text()}")
                time.sleep(0.5)
            yield url, process.pid
        finally:
            process.terminate()


def answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def quartet(roles: list[str], *models: dict[str, Any], **more: Any) -> Iterator[tuple[str, int]]:
    spec = {"device": "cpu", "models": models, **{role: {"replicas": 1} for role in roles}, **more}
    resource = {"apiVersion": "quartet.dev/v1alpha1", "kind": "ModelDeployment", "metadata": {"name": "bench"}}
    with tempfile.NamedTemporaryFile("w") as manifest:
        json.dump({**resource, "spec": spec}, manifest)
        manifest.flush()
        with server([str(Path(sys.executable).with_name("quartet")), "serve", "-f", manifest.name]) as started:
            yield started
