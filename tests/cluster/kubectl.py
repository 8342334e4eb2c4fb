"""The cluster in KUBECONFIG, through kubectl, as a user reaches it."""

import contextlib
import json
import re
import subprocess
import time
from typing import NamedTuple

import openai
import yaml
from huggingface_hub.constants import HF_HUB_CACHE
from prometheus_client.parser import text_string_to_metric_families

KIND = "modeldeployment"


class Event(NamedTuple):
    type: str
    reason: str
    message: str


def run(*command, input=None, check=True):
    result = subprocess.run(list(map(str, command)), input=input, capture_output=True, text=True)
    assert not check or result.returncode == 0, f"{command}: {result.stderr}"
    return result


def until(check, seconds=120):
    """Returns what `check()` gives once that is true. The deadline only keeps a broken test from hanging.

    It asks a tenth as often as `eventually`, since each check starts a kubectl, which takes its CPU from the pods.
    """
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.5)
    return result


def advertise_on_node(resource_name, count):
    """Gives the one node an extended resource for the scheduler to count, with no device behind it."""
    [node] = run("kubectl", "get", "nodes", "-o", "jsonpath={.items[*].metadata.name}").stdout.split()
    amount = {resource_name: str(count)}
    patch = {"status": {"capacity": amount, "allocatable": amount}}
    run("kubectl", "patch", "node", node, "--patch", json.dumps(patch), "--subresource=status")


class Namespace:
    """kubectl in one namespace. Where a method takes a `name` and no `kind`, it is a ModelDeployment's."""

    def __init__(self, name):
        self.name = name

    def create_restricted(self):
        """Creates the namespace, at the `restricted` Pod Security level."""
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name, "labels": labels}})

    def claim_hub_cache(self, volume_name):
        """Creates the claim `models`, which is this machine's Hugging Face cache, read-only."""
        storage = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
        size = {"storage": "5Gi"}
        volume = {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": volume_name},
            "spec": storage | {"capacity": size, "hostPath": {"path": HF_HUB_CACHE, "type": "Directory"}},
        }
        claim = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": "models"},
            "spec": storage | {"volumeName": volume_name, "resources": {"requests": size}},
        }
        self.apply(volume, claim)
        # A pod that comes first is unschedulable for a moment, which leaves a warning among the resource's Events.
        until(lambda: self.get("pvc", "models")["status"]["phase"] == "Bound")

    def kubectl(self, *arguments, **options):
        return run("kubectl", "--namespace", self.name, *arguments, **options)

    def apply(self, *documents, options=(), check=True):
        return self.kubectl("apply", "-f", "-", *options, input=yaml.safe_dump_all(documents), check=check)

    def patch(self, kind, name, patch, *options):
        self.kubectl("patch", kind, name, "--patch", json.dumps(patch), *options)

    def change(self, name, **spec):
        """Merges these fields into the resource's spec. None removes a field."""
        self.patch(KIND, name, {"spec": spec}, "--type=merge")

    def get(self, kind, name):
        """Returns the object, or None if there is none."""
        return json.loads(self.kubectl("get", kind, name, "--ignore-not-found", "-o", "json").stdout or "null")

    def find(self, kinds, name, role=None):
        """Returns the resource's objects of these kinds, for one role or for all."""
        selector = f"quartet.dev/deployment={name}"
        if role:
            selector += f",quartet.dev/role={role}"
        return json.loads(self.kubectl("get", kinds, "-l", selector, "-o", "json").stdout)["items"]

    def pod_names(self, name):
        return {pod["metadata"]["name"] for pod in self.find("pods", name)}

    def descendants(self, name):
        """Returns `Kind/name` for every object that exists because of the resource."""
        children = self.find(
            "deployments,statefulsets,replicasets,pods,services,configmaps,secrets,pdb,networkpolicies", name
        )
        return {f"{child['kind']}/{child['metadata']['name']}" for child in children}

    def condition(self, name, condition_type):
        """Returns the condition, or an empty dict until the operator has judged it for the current spec."""
        resource = self.get(KIND, name)
        generation = resource["metadata"]["generation"]
        for condition in resource.get("status", {}).get("conditions", []):
            if condition["type"] == condition_type and condition["observedGeneration"] == generation:
                return condition
        return {}

    def wait_degraded(self, name, words):
        """Waits until the resource is Degraded with these words in the message, and returns the condition."""

        def matching_condition():
            condition = self.condition(name, "Degraded")
            if condition.get("status") == "True" and words in condition["message"]:
                return condition
            return None

        return until(matching_condition)

    def wait_ready(self, name):
        self.kubectl("wait", "--for=condition=Ready", f"{KIND}/{name}", "--timeout=480s")

    def wait_rolled_out(self, name):
        until(lambda: self.condition(name, "Progressing").get("status") == "False", seconds=300)

    def events(self, name):
        selector = f"involvedObject.kind=ModelDeployment,involvedObject.name={name}"
        events = json.loads(self.kubectl("get", "events", "--field-selector", selector, "-o", "json").stdout)["items"]
        return [Event(event["type"], event["reason"], event["message"]) for event in events]

    def samples(self, name, role):
        """Returns the metric samples of a role's one pod."""
        [pod] = self.find("pods", name, role)
        path = f"/api/v1/namespaces/{self.name}/pods/{pod['metadata']['name']}:8000/proxy/metrics"
        families = text_string_to_metric_families(self.kubectl("get", "--raw", path).stdout)
        return [sample for family in families for sample in family.samples]

    def python(self, deployment, script):
        """Runs the script in a pod of the Deployment, and returns what it prints."""
        return self.kubectl("exec", f"deployment/{deployment}", "--", "python", "-c", script).stdout.strip()

    @contextlib.contextmanager
    def client(self, service):
        """Gives an OpenAI client that never retries, through `kubectl port-forward`."""
        command = ["kubectl", "--namespace", self.name, "port-forward", f"service/{service}", ":80"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
            try:
                address = re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline())[0]
                with openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused", max_retries=0) as client:
                    yield client
            finally:
                forward.terminate()

    def describe(self):
        """Returns the pods, the resources' statuses and the ends of the logs, for the report of a failure."""
        commands = [
            ("get", "pods"),
            ("get", KIND, "-o", "jsonpath={range .items[*]}{.metadata.name}: {.status}{'\\n'}{end}"),
            ("logs", "-l", "app.kubernetes.io/name in (quartet,quartet-operator)", "--prefix", "--tail=30"),
        ]
        return "\n".join(self.kubectl(*command, check=False).stdout for command in commands)


OPERATOR_NAMESPACE = Namespace("quartet-system")
TEST_NAMESPACE = Namespace("quartet-tests")
