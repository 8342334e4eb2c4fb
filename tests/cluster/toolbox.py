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

    @contextlib.contextmanager
    def streams(self, service, content, clients=2, **fields):
        """Clients ask for the same greedy answer during the block, and never retry. Every answer must equal the first.

        The block begins once the first answer has come. It is given the list of outcomes, which goes on growing.
        """
        body = {
            "model": "chat",
            "messages": [{"role": "user", "content": content}],
            "stream": True,
            "temperature": 0,
            "max_tokens": 32,
            "ignore_eos": True,
            **fields,
        }
        command = ["kubectl", "-n", self._namespace.name, "exec", "-i", "toolbox", "--"]
        command += ["python", "-c", STREAMS_SCRIPT, f"http://{service}/v1/chat/completions", str(clients)]
        outcomes = []
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as load:

            def read_outcomes():  # as they come, since a full pipe would stop the clients
                for line in load.stdout:
                    outcomes.append(json.loads(line))

            reader = threading.Thread(target=read_outcomes)
            reader.start()
            try:
                print(json.dumps(body), file=load.stdin, flush=True)
                until(lambda: outcomes, seconds=400)
                yield outcomes
            finally:
                # Closing alone would not do: kubectl fails to pass that on once its input has been idle for a minute.
                print("stop", file=load.stdin, flush=True)
                reader.join()
        assert load.returncode == 0, "kubectl exec broke off, so outcomes may be missing"
        first_answer, *later_outcomes = outcomes
        assert isinstance(first_answer, str), first_answer
        assert first_answer
        assert len(later_outcomes) > 4
        assert [outcome for outcome in later_outcomes if outcome != first_answer] == []
