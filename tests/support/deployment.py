"""A real `quartet serve`, with all of its processes."""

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

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WHISPER = "openai/whisper-tiny"
PIPER = "rhasspy/piper-voices/en/en_US/ljspeech/medium"
TOKEN = "a-token-for-tests"
FOUR_ROLES = {role: {"replicas": 1} for role in ("visual", "audio", "prefill", "decode")}
ONE_POD = {"decode": {"replicas": 1}}


def eventually(check, seconds=60):
    """Waits for `check()` to be true. The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.05)
    return result


def fetch(url):
    with urllib.request.urlopen(url, timeout=60) as response:
        return response.read().decode()


def samples(page, name, **labels):
    lines = "".join(line for line in page.splitlines(keepends=True) if line.startswith(name))
    found = (sample for family in text_string_to_metric_families(lines) for sample in family.samples)
    return [sample.value for sample in found if sample.name == name and labels.items() <= sample.labels.items()]


class Deployment:
    def __init__(self, process, url):
        self.process = process
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=300)

    def status(self):
        return json.loads(fetch(f"{self.url}/status"))

    def pods(self, role):
        """The `host:port` of each."""
        return [pod["address"] for pod in self.status()["pods"] if pod["report"] and pod["report"]["role"] == role]

    def metric(self, role, name, **labels):
        """The sum over the role's pods, from their own `/metrics`."""
        return sum(self.pod_metric(pod, name, **labels) for pod in self.pods(role))

    def gateway_metric(self, name, **labels):
        return self.pod_metric(self.url.removeprefix("http://"), f"quartet_gateway_{name}", **labels)

    @contextlib.contextmanager
    def growth(self, role, *names, **labels):
        """Gives a list that, after the block, holds how much each counter grew."""
        before, grown = [self.metric(role, f"quartet_{name}_total", **labels) for name in names], []
        yield grown
        grown += [self.metric(role, f"quartet_{n}_total", **labels) - b for n, b in zip(names, before, strict=True)]

    @staticmethod
    def pod_metric(pod, name, **labels):
        return sum(samples(fetch(f"http://{pod}/metrics"), name, **labels))

    def healthy(self):
        """Every pod answers, and has all of its models."""
        reports = [pod["report"] for pod in self.status()["pods"]]
        return all(
            it and not it["draining"] and {m["state"] for m in it["models"].values()} == {"ready"} for it in reports
        )

    def idle(self):
        """No worker has a request, a page or an embedding."""
        gauges = ("requests_running", "requests_waiting", "kv_pages_used", "embedding_bytes")
        pages = [fetch(f"http://{pod['address']}/metrics") for pod in self.status()["pods"]]
        return not any(any(samples(page, f"quartet_{gauge}")) for page in pages for gauge in gauges)

    def order(self, role, action, model):
        """As the operator would, to the role's one pod."""
        (pod,), body = self.pods(role), json.dumps({"action": action, "model": model}).encode()
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"http://{pod}/memory", body, headers)) as response:
            return json.load(response)

    def listener(self, address):
        """The worker that serves at this `host:port`."""
        port = int(address.rpartition(":")[2])
        workers = self.processes("quartet_server.worker")
        return next(
            it for it in workers if any(c.status == "LISTEN" and c.laddr.port == port for c in it.net_connections())
        )

    def ranks(self, role, *words):
        return self.processes("quartet_server.rank", role, *words)

    @contextlib.contextmanager
    def suspended(self, role):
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
        """The descendants whose command line holds all of these words."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if set(words) <= set(child.cmdline()):
                    found.append(child)
        return found


@contextlib.contextmanager
def serve(folder: Path, spec: dict, environment: dict | None = None):
    manifest = folder / "deployment.yaml"
    resource = {"apiVersion": "quartet.dev/v1alpha1", "kind": "ModelDeployment", "metadata": {"name": "test"}}
    manifest.write_text(yaml.safe_dump({**resource, "spec": {"device": "cpu", **spec}}))
    log = folder / "serve.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [Path(sys.executable).with_name("quartet"), "serve", "-f", manifest, "--port", "0"],
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, "QUARTET_TOKEN": TOKEN, **(environment or {})},
        )

    def address():
        assert process.poll() is None, "quartet serve has exited"
        return re.search(r"Serving on (http://\S+)", log.read_text())

    try:
        yield Deployment(process, eventually(address, seconds=480)[1])
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(60)
        print(log.read_text())
