"""These tests install Quartet in the cluster of KUBECONFIG, so it must be one that can be thrown away.

Its node needs the images, and this machine's Hugging Face cache at the same path. `make test-kind` sets that up.
"""

import os

import pytest

pytest.register_assert_rewrite("tests.cluster.toolbox")

from tests.cluster.helm import HelmRelease, Images  # noqa: E402
from tests.cluster.kubectl import KIND, OPERATOR_NAMESPACE, TEST_NAMESPACE  # noqa: E402
from tests.cluster.resources import example  # noqa: E402
from tests.cluster.toolbox import Toolbox  # noqa: E402

NEEDED_VARIABLES = ("KUBECONFIG", "QUARTET_SERVER_IMAGE", "QUARTET_OPERATOR_IMAGE")


@pytest.fixture(scope="session")
def helm_release():
    """The working tree's chart is installed, and its operator serves every namespace."""
    missing = [variable for variable in NEEDED_VARIABLES if not os.environ.get(variable)]
    if missing:
        pytest.exit(f"The cluster tests need {', '.join(missing)}. See docs/contributing.md.", returncode=2)
    OPERATOR_NAMESPACE.create_restricted()
    helm_release = HelmRelease(Images.from_environment("QUARTET"))
    helm_release.install()
    return helm_release


@pytest.fixture(scope="session")
def namespace(helm_release):
    """The tests' namespace is `restricted`, and its claim `models` is the hub's cache."""
    TEST_NAMESPACE.create_restricted()
    TEST_NAMESPACE.claim_hub_cache("quartet-models")
    return TEST_NAMESPACE


@pytest.fixture(scope="session")
def assistant(namespace):
    """Gives the name of examples/assistant.yaml, once it is ready."""
    namespace.apply(example("assistant"))
    namespace.wait_ready("assistant")
    yield "assistant"
    namespace.kubectl("delete", KIND, "assistant")


@pytest.fixture(scope="session")
def toolbox(helm_release, namespace):
    return Toolbox(namespace, helm_release.images.server)


@pytest.fixture
def create(namespace):
    """Gives a function that applies a resource for the length of one test, and returns its name."""
    names = set()

    def create(resource):
        namespace.apply(resource)
        names.add(resource["metadata"]["name"])
        return resource["metadata"]["name"]

    yield create
    for name in names:
        namespace.kubectl("delete", KIND, name, "--ignore-not-found")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The report of a failure shows the state of the namespaces that the test used."""
    report = yield
    if report.failed and "helm_release" in item.fixturenames:
        own_namespace = item.funcargs.get("namespace")
        for namespace in (own_namespace or TEST_NAMESPACE, OPERATOR_NAMESPACE):
            report.sections.append((f"namespace {namespace.name}", namespace.describe()))
    return report
