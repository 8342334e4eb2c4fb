"""Starts the servers that the benchmarks measure."""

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
from typing import Any, NamedTuple

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LAYOUTS = {"one pod": ["decode"], "split": ["visual", "audio", "prefill", "decode"]}
QUARTET = Path(sys.executable).with_name("quartet")


class Running(NamedTuple):
    """A server that is ready for requests."""

    url: str
    pid: int


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def server(command: list[str], probe: str | None = None) -> Iterator[Running]:
    """Runs the command on a free port during the block.

    The server is ready when the path `probe` answers or, without one, when it prints `quartet serve`'s line.
    """
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):

        def ready() -> bool:
            return answers(url + probe) if probe else "Serving on" in Path(log.name).read_text()

        try:
            while not ready():
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} exited:\n{Path(log.name).read_text()}")
                time.sleep(0.5)
            yield Running(url, process.pid)
        finally:
            process.terminate()


@contextlib.contextmanager
def quartet(
    roles: list[str],
    *models: dict[str, Any],
    command: Path = QUARTET,
    role_fields: dict[str, Any] | None = None,
    spec_fields: dict[str, Any] | None = None,
) -> Iterator[Running]:
    """Serves these entries of `spec.models` on the CPU, with one pod for each role."""
    spec = {"device": "cpu", "models": models, **{role: {"replicas": 1, **(role_fields or {})} for role in roles}}
    spec |= spec_fields or {}
    resource = {"apiVersion": "quartet.dev/v1alpha1", "kind": "ModelDeployment", "metadata": {"name": "bench"}}
    with tempfile.NamedTemporaryFile("w") as manifest:
        json.dump({**resource, "spec": spec}, manifest)
        manifest.flush()
        with server([str(command), "serve", "-f", manifest.name]) as running:
            yield running
