"""Pods download their model from a mirror that runs as a pod, and that fails on cue."""

import json
import secrets
from pathlib import Path
from urllib.parse import quote

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from tests.cluster.kubectl import KIND, Namespace, until
from tests.support import mirror as mirror_module
from tests.support.deployment import SMOLLM
from tests.unit.operator.specs import resource

PORT = 8000
STALL_BYTES = 100_000_000
UNRESTRICTED = Namespace("default")


def start_pod(namespace, name, container, **spec):
    spec |= {"containers": [{"name": "main", **container}], "terminationGracePeriodSeconds": 1}
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    namespace.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=120s")


class MirrorPod:
    """Serves the test model, from the claim `models`, as each of the repositories."""

    def __init__(self, namespace, image, *repos):
        self._namespace = namespace
        folder = f"models--{SMOLLM.replace('/', '--')}"
        snapshot = f"/models/{folder}/snapshots/{Path(HF_HUB_CACHE, folder, 'refs/main').read_text()}"
        source = Path(mirror_module.__file__).read_text()
        container = {
            "image": image,
            "command": ["python", "-c", source, str(PORT), *(f"{repo}={snapshot}" for repo in repos)],
            "readinessProbe": {"httpGet": {"path": "/control/requests", "port": PORT}, "periodSeconds": 1},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
        }
        start_pod(
            namespace,
            "mirror",
            container,
            securityContext={"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            volumes=[{"name": "models", "persistentVolumeClaim": {"claimName": "models", "readOnly": True}}],
        )
        self.url = f"http://{namespace.get('pod', 'mirror')['status']['podIP']}:{PORT}"

    def set_faults(self, *faults):
        self._control(f"faults?{quote(json.dumps(faults))}")

    def requests(self, repo):
        return [request for request in self._control("requests") if f"/{repo}" in request["path"]]

    def _control(self, path):
        url = f"http://127.0.0.1:{PORT}/control/{path}"
        script = f"import urllib.request; print(urllib.request.urlopen({url!r}).read().decode())"
        return json.loads(self._namespace.kubectl("exec", "mirror", "--", "python", "-c", script).stdout)


@pytest.fixture
def mirror(helm_release, namespace):
    try:
        yield MirrorPod(namespace, helm_release.images.server, "org/scratch", "org/claimed")
    finally:
        namespace.kubectl("delete", "pod/mirror", "--ignore-not-found")


@pytest.fixture
def in_claim(helm_release, namespace):
    """Creates the claim `downloads`, which belongs to root and to which no fsGroup is applied.

    Gives a function that runs a command there as root, as its administrator would.
    """
    folder = {"path": f"/var/tmp/quartet-downloads-{secrets.token_hex(4)}", "type": "DirectoryOrCreate"}
    storage = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    size = {"storage": "1Gi"}
    volume = {"kind": "PersistentVolume", "spec": storage | {"capacity": size, "hostPath": folder}}
    claim_spec = storage | {"volumeName": "downloads", "resources": {"requests": size}}
    claim = {"kind": "PersistentVolumeClaim", "spec": claim_spec}
    namespace.apply(*(part | {"apiVersion": "v1", "metadata": {"name": "downloads"}} for part in (volume, claim)))
    container = {
        "image": helm_release.images.server,
        "command": ["sleep", "infinity"],
        "workingDir": "/claim",
        "securityContext": {"runAsUser": 0},
        "volumeMounts": [{"name": "claim", "mountPath": "/claim"}],
    }
    start_pod(UNRESTRICTED, "administrator", container, volumes=[{"name": "claim", "hostPath": folder}])
    until(lambda: namespace.get("pvc", "downloads")["status"]["phase"] == "Bound")

    def run_as_root(*command, check=True):
        return UNRESTRICTED.kubectl("exec", "administrator", "--", *command, check=check).stdout

    yield run_as_root
    run_as_root("find", "/claim", "-mindepth", "1", "-delete", check=False)
    UNRESTRICTED.kubectl("delete", "pod/administrator", "--wait=false")
    namespace.kubectl("delete", "pvc/downloads", "pv/downloads", "--wait=false")


@pytest.mark.long
def test_pods_download_through_429s_a_stall_and_a_killed_pod(namespace, mirror, in_claim, create):
    """One resource downloads into an emptyDir, and the other at the same time into a claim."""
    faults = []
    for repo in ("org/scratch", "org/claimed"):
        faults += [
            {"kind": "status", "path": f"api/models/{repo}", "times": 2, "status": 429, "headers": {"Retry-After": 1}},
            {"kind": "stall", "path": f"{repo}/cdn", "times": 1, "after": STALL_BYTES},
        ]
    mirror.set_faults(*faults, {"kind": "silence", "path": "org/claimed/cdn"})
    for name, cache in (("scratch", {}), ("claimed", {"cacheClaim": "downloads"})):
        models = [{"name": "chat", "uri": f"hf://org/{name}"}]
        create(resource(name, device="cpu", models=models, hub={"endpoint": mirror.url, **cache}))

    def partial_sizes():
        return in_claim("find", "-name", "*.incomplete", "-printf", "%s\\n", check=False).split()

    assert namespace.wait_degraded("claimed", "has the owner 0:0")["reason"] == "ModelFailed"
    in_claim("chown", "65532", "/claim")
    until(lambda: partial_sizes() == [str(STALL_BYTES)], seconds=240)
    namespace.wait_ready("scratch")

    [pod] = namespace.find("pods", "claimed", "decode")
    namespace.kubectl("delete", "pod", pod["metadata"]["name"], "--grace-period=1")
    assert partial_sizes() == [str(STALL_BYTES)]
    mirror.set_faults()

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    for name in ("scratch", "claimed"):
        namespace.wait_ready(name)
        until(lambda name=name: namespace.get(KIND, name)["status"]["models"][0]["state"] == "Ready")
        with namespace.client(name) as client:
            reply = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        requests = mirror.requests(f"org/{name}")
        assert [request["fault"] for request in requests].count("status") == 2
        assert [request["start"] for request in requests if request["file"] == "model.safetensors"] == [0, STALL_BYTES]
    assert not partial_sizes()
