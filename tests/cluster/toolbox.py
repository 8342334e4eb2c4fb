"""A pod for what must run inside the cluster: `kubectl port-forward` stays with one gateway, and a Service does not."""

import contextlib
import json
import subprocess
import threading
from pathlib import Path

from tests.cluster.kubectl import until

STREAMS_SCRIPT = (Path(__file__).parent / "in_pod/streams.py").read_text()
COLLECTOR_SCRIPT = (Path(__file__).parent / "in_pod/collector.py").read_text()


class Toolbox:
    """The pod collects traces, and sends streams through a Service."""

    def __init__(self, namespace, image):
        self._namespace = namespace
        container = {
            "name": "main",
            "image": image,
            "command": ["python", "-c", COLLECTOR_SCRIPT],
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        spec = {
            "containers": [container],
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "terminationGracePeriodSeconds": 1,
        }
        namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "toolbox"}, "spec": spec})
        namespace.kubectl("wait", "--for=condition=Ready", "pod/toolbox", "--timeout=120s")
        self.collector_url = f"http://{namespace.get('pod', 'toolbox')['status']['podIP']}:4318"

    def services_in(self, trace_id):
        """Returns the services from which the collector has a span of this trace."""
        lines = self._namespace.kubectl("logs", "toolbox").stdout.splitlines()
        return {line.split()[1] for line in lines if trace_id in line}

    def streams(self, service, content, clients=2, **fields):
        """Gives a `steady_load` through the Service, in which every client asks for the same greedy answer."""
        body = {
            "model": "chat",
            "messages": [{"role": "user", "content": content}],
            "stream": True,
            "temperature": 0,
            "max_tokens": 32,
            "ignore_eos": True,
            **fields,
        }
        python = ["kubectl", "-n", self._namespace.name, "exec", "-i", "toolbox", "--", "python"]
        # kube-proxy routes a Service a moment after its pods are ready.
        connect = [*python, "-c", f"import socket; socket.create_connection(({service!r}, 80), 5)"]
        until(lambda: subprocess.run(connect, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0)
        return steady_load(python, f"http://{service}/v1/chat/completions", body, clients)


@contextlib.contextmanager
def steady_load(python, url, body, clients):
    """Clients send this request before, during and after the block, and never retry. All answers must equal the first.

    `python` is the command that starts Python where the clients are to run. The block is given the list of outcomes,
    which goes on growing.
    """
    outcomes = []
    totals = []
    command = [*python, "-c", STREAMS_SCRIPT, url, str(clients)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as load:

        def read_outcomes():  # as they come, since a full pipe would stop the clients
            for line in map(json.loads, load.stdout):
                (totals if isinstance(line, int) else outcomes).append(line)

        def wait_for_outcomes(count):
            until(lambda: len(outcomes) >= count or not reader.is_alive(), seconds=400)
            assert len(outcomes) >= count, "The load broke off."

        reader = threading.Thread(target=read_outcomes)
        reader.start()
        try:
            load.stdin.write(json.dumps(body).encode() + b"\n")  # a blocking pipe takes all of it
            wait_for_outcomes(1)
            before = len(outcomes)
            yield outcomes
            during = len(outcomes) - before
            wait_for_outcomes(len(outcomes) + clients + 1)  # so one at least was asked for after the block
        finally:
            # Closing alone would not do: kubectl fails to pass that on once its input has been idle for a minute.
            with contextlib.suppress(BrokenPipeError):
                load.stdin.write(b"stop\n")
            reader.join()
    assert load.returncode == 0, "The load broke off."
    assert totals == [len(outcomes)], "The load broke off."  # kubectl can lose its connection and still exit with 0
    first_answer, *later_outcomes = outcomes
    assert isinstance(first_answer, str), first_answer
    assert first_answer
    assert during, "No answer came during the block."
    assert len(later_outcomes) > 4
    wrong_outcomes = [outcome for outcome in later_outcomes if outcome != first_answer]
    assert not wrong_outcomes, wrong_outcomes
