"""These tests install Quartet in the cluster of KUBECONFIG, so it must be one that can be thrown away.

Its node needs both images, and this machine's Hugging Face cache at the same path. `make test-kind` sets that up.
"""

import os

import pytest
import yaml
from huggingface_hub.constants import HF_HUB_CACHE

from tests.cluster.kubectl import KIND, Namespace, run
from tests.cluster.toolbox import Toolbox
from tests.unit.operator.specs import REPOSITORY

OPERATOR = Namespace("quartet-system")
TEAM = Namespace("quartet-tests")


class Release:
    namespace = OPERATOR
    chart = REPOSITORY / "charts/quartet"

    def __init__(self, server_image, operator_image):
        # The CPU image stands in for the CUDA one: with no device, both must refuse to start.
        self._images = f"images.operator={operator_image},images.cpu={server_image},images.cuda={server_image}"

    def install(self, chart=chart, values=""):
        self._helm(
            "upgrade", "--install", "quartet", chart, "--reset-values", "--set", f"{self._images},{values}".rstrip(",")
        )
        OPERATOR.kubectl("rollout", "status", "deployment/quartet-operator", "--timeout=180s")

    def test(self):
        self._helm("test", "quartet")

    def uninstall(self):
        self._helm("uninstall", "quartet")
        OPERATOR.kubectl(
            "wait", "--for=delete", "pods", "-l", "app.kubernetes.io/name=quartet-operator", "--timeout=120s"
        )

    def _helm(self, *arguments):
        run("helm", "--namespace", OPERATOR.name, *arguments)


@pytest.fixture(scope="session")
def release():
    needed = ("KUBECONFIG", "QUARTET_SERVER_IMAGE", "QUARTET_OPERATOR_IMAGE")
    if missing := [name for name in needed if not os.environ.get(name)]:
        pytest.exit(f"The cluster tests need {', '.join(missing)}. See docs/kubernetes.md.", returncode=2)
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    for it in (OPERATOR, TEAM):
        it.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": it.name, "labels": labels}})
    release = Release(os.environ["QUARTET_SERVER_IMAGE"], os.environ["QUARTET_OPERATOR_IMAGE"])
    release.install()
    return release


@pytest.fixture(scope="session")
def team(release):
    """A `restricted` namespace, whose claim `models` is the hub's cache."""
    storage = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    TEAM.apply(
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": "quartet-models"},
            "spec": storage | {"capacity": {"storage": "5Gi"}, "hostPath": {"path": HF_HUB_CACHE, "type": "Directory"}},
        },
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": "models"},
            "spec": storage | {"volumeName": "quartet-models", "resources": {"requests": {"storage": "5Gi"}}},
        },
    )
    return TEAM


@pytest.fixture(scope="session")
def assistant(team):
    """The name of examples/assistant.yaml, ready. It reads the cache, so the cluster needs no way out."""
    resource = yaml.safe_load((REPOSITORY / "examples/assistant.yaml").read_text())
    resource["spec"]["hub"] = {"cacheClaim": "models", "offline": True}
    team.apply(resource)
    team.wait_ready("assistant")
    yield "assistant"
    team.kubectl("delete", KIND, "assistant")


@pytest.fixture(scope="session")
def toolbox(team):
    return Toolbox(team, os.environ["QUARTET_SERVER_IMAGE"])


@pytest.fixture
def create(team):
    """Applies a resource for one test."""
    names = set()

    def create(resource):
        team.apply(resource)
        names.add(resource["metadata"]["name"])
        return resource["metadata"]["name"]

    yield create
    for name in names:
        team.kubectl("delete", KIND, name, "--ignore-not-found")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [(f"namespace {it.name}", it.describe()) for it in (TEAM, OPERATOR)]
    return report
