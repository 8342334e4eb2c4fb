"""Starts a real `quartet serve`, with all of its processes, and lets a test look inside it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.device import DEVICE, pod_environment

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WHISPER = "openai/whisper-tiny"
PIPER = "rhasspy/piper-voices/en/en_US/ljspeech/medium"
TOKEN = "a-token-for-tests"
TRANSPORT = os.environ.get("QUARTET_TEST_TRANSPORT")
"""The `kvTransport` of every deployment that names none. NIXL gets no shared memory here, as between two pods."""
FOUR_ROLES = {role: {"replicas": 1} for role in ("visual", "audio", "prefill", "decode")}
ONE_POD = {"decode": {"replicas": 1}}


def eventually(check, seconds=60, interval=0.05):
    """Waits for `check()` to be true, and returns its result. The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(interval)
    return result


def fetch(url):
    with urllib.request.urlopen(url, timeout=60) as response:
        return response.read().decode()


def samples(page, name, **labels):
    """Returns the values on a `/metrics` page that have this name and at least these labels."""
    lines = "".join(line for line in page.splitlines(keepends=True) if line.startswith(name))
    return [
        sample.value
        for family in text_string_to_metric_families(lines)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


def _is_healthy(report):
    if not report or report["draining"]:
        return False
    return bool(report.get("follower")) or {model["state"] for model in report["models"].values()} == {"ready"}


def _listens_on(process, port):
    return any(
        connection.status == "LISTEN" and connection.laddr.port == port for connection in process.net_connections()
    )


class Deployment:
    """A running `quartet serve`. Each of its pods is a process on this machine."""

    def __init__(self, process, url):
        self.process = process
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=300)

    def status(self):
        return json.loads(fetch(urllib.request.Request(f"{self.url}/status", headers={"x-api-key": TOKEN})))

    def pods(self, role):
        """Returns the `host:port` of each of the role's pods."""
        return [pod["address"] for pod in self.status()["pods"] if pod["report"] and pod["report"]["role"] == role]

    def metric(self, role, name, **labels):
        """Sums a metric over the role's pods, from their own `/metrics`."""
        return sum(self.pod_metric(pod, name, **labels) for pod in self.pods(role))

    def gateway_metric(self, name, **labels):
        return self.pod_metric(self.url.removeprefix("http://"), f"quartet_gateway_{name}", **labels)

    @contextlib.contextmanager
    def growth(self, role, *names, **labels):
        """Yields a list that, after the block, holds how much each counter grew."""

        def read_counters():
            return [self.metric(role, f"quartet_{name}_total", **labels) for name in names]

        counts_before = read_counters()
        grown = []
        yield grown
        grown.extend(after - before for before, after in zip(counts_before, read_counters(), strict=True))

    @staticmethod
    def pod_metric(pod, name, **labels):
        return sum(samples(fetch(f"http://{pod}/metrics"), name, **labels))

    def healthy(self):
        """Says whether every pod answers, is not draining, and has all of its models ready."""
        return all(_is_healthy(pod["report"]) for pod in self.status()["pods"])

    def idle(self):
        """Says whether the workers hold no request, no KV page and no embedding."""
        gauges = ("requests_running", "requests_waiting", "kv_pages_used", "embedding_bytes")
        pages = [fetch(f"http://{pod['address']}/metrics") for pod in self.status()["pods"]]
        return not any(any(samples(page, f"quartet_{gauge}")) for page in pages for gauge in gauges)

    def order(self, role, action, model):
        """Sends a memory order to the role's one pod, as the operator would."""
        (pod,) = self.pods(role)
        body = json.dumps({"action": action, "model": model}).encode()
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"http://{pod}/memory", body, headers)) as response:
            return json.load(response)

    def listener(self, address):
        """Returns the worker process that serves at this `host:port`."""
        port = int(address.rpartition(":")[2])
        return next(worker for worker in self.processes("quartet_server.worker") if _listens_on(worker, port))

    def ranks(self, role, *words):
        """Returns the role's rank processes whose command line holds all of these words."""
        return self.processes("quartet_server.rank", role, *words)

    @contextlib.contextmanager
    def suspended(self, role):
        """Freezes the role's ranks during the block. Their workers still answer."""
        ranks = self.ranks(role)
        for rank in ranks:
            rank.suspend()
        try:
            yield
        finally:
            for rank in ranks:
                with contextlib.suppress(psutil.NoSuchProcess):
                    rank.resume()

    def processes(self, *words):
        """Returns the descendants whose command line holds all of these words."""
        matching = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if set(words) <= set(child.cmdline()):
                    matching.append(child)
        return matching


@contextlib.contextmanager
def serve(folder: Path, spec: dict, environment: dict | None = None):
    """Serves the spec during the block. The log goes to `serve.log` in `folder`, and is printed at the end."""
    manifest = folder / "deployment.yaml"
    resource = {"apiVersion": "quartet.dev/v1alpha1", "kind": "ModelDeployment", "metadata": {"name": "test"}}
    transport = {"kvTransport": TRANSPORT} if TRANSPORT else {}
    manifest.write_text(yaml.safe_dump({**resource, "spec": {"device": DEVICE, **transport, **spec}}))
    log = folder / "serve.log"
    with log.open("wb") as output:
        # The module also runs where the project is not installed, and so has no `quartet` script.
        process = subprocess.Popen(
            [sys.executable, "-m", "quartet_operator.cli", "serve", "-f", manifest, "--port", "0"],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=pod_environment({"QUARTET_TOKEN": TOKEN, "UCX_TLS": "^sm", **(environment or {})}),
        )

    def announced_url():
        assert process.poll() is None, "quartet serve has exited"
        announcement = re.search(r"Serving on (http://\S+)", log.read_text())
        return announcement and announcement[1]

    try:
        yield Deployment(process, eventually(announced_url, seconds=480))
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(60)
        print(log.read_text())
