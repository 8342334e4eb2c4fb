"""`quartet serve` as a program: how it starts, how it fails and how it ends."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import psutil
import pytest
import yaml

from tests.support.deployment import SMOLLM, eventually
from tests.unit.operator.specs import REPOSITORY, resource

QUARTET = Path(sys.executable).with_name("quartet")
CHAT = {"name": "chat", "uri": f"hf://{SMOLLM}"}


class Command:
    """A command that is started as a shell starts a job: in a process group of its own, which Ctrl-C signals."""

    def __init__(self, log, *command):
        self._log = log
        self._descendants_seen = set()
        with log.open("w") as stderr:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, process_group=0)

    @property
    def stderr(self):
        return self._log.read_text()

    def client(self):
        """Waits until the command serves, and returns a client for it."""
        line = self.process.stdout.readline()
        assert line.startswith("Serving on http://127.0.0.1:"), self.stderr
        return openai.OpenAI(base_url=f"{line.split()[-1]}/v1", api_key="unused", max_retries=0)

    def descendants(self):
        descendants = psutil.Process(self.process.pid).children(recursive=True)
        self._descendants_seen.update(descendants)
        return descendants

    def pod(self, name):
        """The process that stands in for this pod, which is known by its settings file."""
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if f"/{name}.json" in " ".join(child.cmdline()))

    def survivors(self):
        """The descendants seen so far that still run. A zombie does not count: nothing may be there to reap it."""
        alive = []
        for process in self._descendants_seen:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def interrupt(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def close(self):
        if self.process.poll() is None:
            self.interrupt()
        self.process.communicate()


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*command):
            return stack.enter_context(contextlib.closing(Command(tmp_path / "stderr", *command)))

        yield start


@pytest.fixture
def serve(tmp_path, start):
    def serve(port=0, **spec):
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump(resource(**{"device": "cpu", "models": [CHAT]} | spec)))
        return start(QUARTET, "serve", "-f", tmp_path / "spec.yaml", "--port", str(port))

    return serve


def ask(client, model="chat", **options):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    return client.chat.completions.create(model=model, messages=messages, temperature=0, **{"max_tokens": 12} | options)


@pytest.mark.long
def test_the_demo_answers_a_spoken_question_and_ctrl_c_leaves_no_process(start):
    demo = start(sys.executable, REPOSITORY / "scripts/demo.py", "--port", "0")
    printed = "".join(itertools.takewhile(lambda line: "Still serving" not in line, demo.process.stdout)).lower()
    assert "question: what is in this picture" in printed, demo.stderr
    assert "red" in printed.partition("answer:")[2]
    assert len(demo.descendants()) >= 6
    demo.interrupt()
    assert demo.process.wait() == 0
    eventually(lambda: not demo.survivors())
    assert "Traceback" not in demo.stderr


def test_the_shorthand_answers_and_sigkill_leaves_no_process(start):
    command = start(QUARTET, "serve", SMOLLM, "--port", "0")
    assert "Paris" in ask(command.client(), SMOLLM).choices[0].message.content
    assert command.descendants()
    command.process.kill()
    eventually(lambda: not command.survivors())


@pytest.mark.long
def test_sigterm_lets_a_stream_finish_and_leaves_no_process(serve):
    command = serve()
    options = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    stream = ask(command.client(), max_tokens=400, stream=True, **options)
    next(stream)
    assert command.descendants()
    command.process.terminate()
    assert list(stream)[-1].usage.completion_tokens == 400
    assert command.process.wait() == 0
    assert not command.survivors()


def test_ctrl_c_during_the_start_leaves_no_process(serve):
    command = serve(visual={}, decode={})
    eventually(lambda: len(command.descendants()) >= 3)
    command.interrupt()
    assert command.process.wait() == 130
    assert not command.survivors()
    assert "Traceback" not in command.stderr


@pytest.mark.long
def test_a_dead_process_is_restarted_and_a_failed_model_is_reported(serve, tmp_path):
    absent = {"name": "absent", "uri": f"file://{tmp_path}/nothing"}
    command = serve(models=[CHAT, absent], gateway={"replicas": 2, "service": {"type": "NodePort"}})
    client = command.client()
    assert f'Model "absent" failed on decode: There is no folder {tmp_path}/nothing' in command.stderr
    assert "only on a cluster: spec.gateway.service" in command.stderr
    assert command.pod("gateway-1").is_running()

    command.pod("decode-0").kill()
    eventually(lambda: "decode-0 was killed by signal 9" in command.stderr)
    assert "Paris" in ask(client.with_options(max_retries=2)).choices[0].message.content


@pytest.mark.parametrize(
    ("spec", "code", "messages"),
    [
        ({"decode": {"replicas": 0}}, 2, ["spec.yaml: spec.decode.replicas: must be greater than or equal to 1"]),
        ({"device": "cuda"}, 1, ["set device: cpu", "decode-0 refused to start"]),
        ({"models": [{"uri": "file:///no/such/folder"}]}, 1, ["There is no folder", "No model could be loaded."]),
    ],
    ids=["a bad spec", "a worker that refuses", "no model"],
)
def test_what_cannot_serve_ends_with_its_cause(serve, spec, code, messages, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = serve(**spec)
    assert command.process.wait() == code
    assert command.process.stdout.read() == ""
    for message in messages:
        assert message in command.stderr
    assert "Traceback" not in command.stderr


def test_a_port_in_use_is_named(serve):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = serve(port)
        assert command.process.wait() == 1
    assert f"Cannot listen on 127.0.0.1 port {port}: Address already in use" in command.stderr
