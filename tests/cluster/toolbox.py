"""A pod for what must run inside the cluster: `kubectl port-forward` stays with one gateway, and a Service does not."""

import contextlib
import json
import subprocess

STREAMS = """
import json, sys, threading, urllib.request
url, body, stop = sys.argv[1], sys.stdin.readline().encode(), threading.Event()
def ask():
    while not stop.is_set():
        try:
            with urllib.request.urlopen(url, body, timeout=400) as response:
                *events, last = [line[6:] for line in response if line.strip()]
            assert last.strip() == b"[DONE]", last
            outcome = "".join(json.loads(it)["choices"][0]["delta"].get("content", "") for it in events)
        except Exception as error:
            outcome = {"failed": repr(error), "body": str(getattr(error, "read", str)())}
        sys.stdout.write(json.dumps(outcome) + "\\n"); sys.stdout.flush()
        stop.wait(0.2)
for _ in range(2):
    threading.Thread(target=ask).start()
sys.stdin.readline(); stop.set()
"""

COLLECTOR = """
from http.server import BaseHTTPRequestHandler, HTTPServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            [name] = [it.value.string_value for it in group.resource.attributes if it.key == "service.name"]
            for span in (span for scope in group.scope_spans for span in scope.spans):
                print(span.trace_id.hex(), name, flush=True)
        self.send_response(200); self.end_headers()
    def log_message(self, *_): pass
HTTPServer(("", 4318), Handler).serve_forever()
"""


class Toolbox:
    """Its own process takes traces, and prints each span's trace and service."""

    def __init__(self, namespace, image):
        self._namespace = namespace
        container = {"name": "main", "image": image, "command": ["python", "-c", COLLECTOR]}
        container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        spec = {"containers": [container], "securityContext": security, "terminationGracePeriodSeconds": 1}
        namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "toolbox"}, "spec": spec})
        namespace.kubectl("wait", "--for=condition=Ready", "pod/toolbox", "--timeout=120s")
        self.collector = f"http://{namespace.get('pod', 'toolbox')['status']['podIP']}:4318"

    def services_in(self, trace):
        return {
            line.split()[1] for line in self._namespace.kubectl("logs", "toolbox").stdout.splitlines() if trace in line
        }

    @contextlib.contextmanager
    def streams(self, service, content):
        """Two clients ask over and over, and never retry. Every answer must be the first one."""
        body = {"model": "chat", "messages": [{"role": "user", "content": content}], "stream": True}
        body |= {"temperature": 0, "max_tokens": 32, "ignore_eos": True}
        command = ["kubectl", "-n", self._namespace.name, "exec", "-i", "toolbox", "--", "python", "-c", STREAMS]
        command.append(f"http://{service}/v1/chat/completions")
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as load:
            print(json.dumps(body), file=load.stdin, flush=True)
            first = json.loads(load.stdout.readline())
            try:
                yield
            finally:
                load.stdin.close()
                answers = [json.loads(line) for line in load.stdout]
        assert isinstance(first, str) and first and len(answers) > 4
        assert [it for it in answers if it != first] == []
