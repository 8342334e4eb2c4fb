"""The cluster in KUBECONFIG, through kubectl and helm, as a user reaches it."""

import contextlib
import json
import re
import subprocess
import time

import openai
import yaml
from prometheus_client.parser import text_string_to_metric_families

KIND = "modeldeployment"


def run(*command, input=None, check=True):
    result = subprocess.run(list(map(str, command)), input=input, capture_output=True, text=True)
    assert not check or result.returncode == 0, f"{command}: {result.stderr}"
    return result


def until(check, seconds=120):
    """What `check()` gives once that is true. The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.5)
    return result


class Namespace:
    def __init__(self, name):
        self.name = name

    def kubectl(self, *arguments, **options):
        return run("kubectl", "--namespace", self.name, *arguments, **options)

    def apply(self, *documents, options=(), check=True):
        return self.kubectl("apply", "-f", "-", *options, input=yaml.safe_dump_all(documents), check=check)

    def patch(self, kind, name, patch, *options):
        self.kubectl("patch", kind, name, "--patch", json.dumps(patch), *options)

    def change(self, name, **spec):
        self.patch(KIND, name, {"spec": spec}, "--type=merge")

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--ignore-not-found", "-o", "json").stdout or "null")

    def find(self, kinds, name, role=None):
        """The objects of a ModelDeployment."""
        selector = f"quartet.dev/deployment={name}" + (f",quartet.dev/role={role}" if role else "")
        return json.loads(self.kubectl("get", kinds, "-l", selector, "-o", "json").stdout)["items"]

    def everything(self, name):
        found = self.find("deployments,replicasets,pods,services,configmaps,secrets,pdb,networkpolicies", name)
        return {f"{it['kind']}/{it['metadata']['name']}" for it in found}

    def condition(self, name, kind):
        """Empty until it has been judged for the current spec."""
        resource = self.get(KIND, name)
        wanted = {"type": kind, "observedGeneration": resource["metadata"]["generation"]}
        return next((it for it in resource.get("status", {}).get("conditions", []) if wanted.items() <= it.items()), {})

    def degraded_by(self, name, words):
        """Waits until the Degraded condition has these words."""

        def found():
            condition = self.condition(name, "Degraded")
            return condition.get("status") == "True" and words in condition["message"] and condition

        return until(found)

    def wait_ready(self, name):
        self.kubectl("wait", "--for=condition=Ready", f"{KIND}/{name}", "--timeout=480s")

    def events(self, name):
        selector = f"involvedObject.kind=ModelDeployment,involvedObject.name={name}"
        items = json.loads(self.kubectl("get", "events", "--field-selector", selector, "-o", "json").stdout)["items"]
        return [(it["type"], it["reason"], it["message"]) for it in items]

    def samples(self, name, role):
        """The metrics of a role's one pod."""
        [pod] = self.find("pods", name, role)
        path = f"/api/v1/namespaces/{self.name}/pods/{pod['metadata']['name']}:8000/proxy/metrics"
        families = text_string_to_metric_families(self.kubectl("get", "--raw", path).stdout)
        return [sample for family in families for sample in family.samples]

    def python(self, deployment, script):
        """Runs inside a pod."""
        return self.kubectl("exec", f"deployment/{deployment}", "--", "python", "-c", script).stdout.strip()

    @contextlib.contextmanager
    def client(self, service):
        command = ["kubectl", "--namespace", self.name, "port-forward", f"service/{service}", ":80"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
            try:
                address = re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline())[0]
                with openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused", max_retries=0) as client:
                    yield client
            finally:
                forward.terminate()

    def describe(self):
        """For the report of a failure."""
        logs = ("logs", "-l", "app.kubernetes.io/name in (quartet,quartet-operator)", "--prefix", "--tail=30")
        status = ("get", KIND, "-o", "jsonpath={range .items[*]}{.metadata.name}: {.status}{'\\n'}{end}")
        return "\n".join(self.kubectl(*it, check=False).stdout for it in (("get", "pods"), status, logs))
