"""These tests run the chart on the oldest Kubernetes that it allows: a control plane of their own, with no node.

They take `etcd`, `kube-apiserver`, `kube-controller-manager`, `kubectl`, `helm` and `openssl` from PATH.
"""

import pytest

pytest.register_assert_rewrite("tests.cluster.test_admission")

from tests.api_server.control_plane import control_plane  # noqa: E402
from tests.cluster.helm import CHART  # noqa: E402
from tests.cluster.kubectl import OPERATOR_NAMESPACE, TEST_NAMESPACE, run  # noqa: E402


@pytest.fixture(scope="package")
def namespace(tmp_path_factory):
    """The tests' namespace, on a control plane where the chart is installed. KUBECONFIG names it meanwhile."""
    folder = tmp_path_factory.mktemp("control-plane")
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("KUBECONFIG", str(folder / "kubeconfig"))
        environment.setenv("KUBECACHEDIR", str(folder / "cache"))
        with control_plane(folder):
            OPERATOR_NAMESPACE.create_restricted()
            TEST_NAMESPACE.create_restricted()
            run("helm", "install", "quartet", CHART, "--namespace", OPERATOR_NAMESPACE.name)
            run("kubectl", "wait", "--for=condition=Established", "crd", "--all", "--timeout=120s")
            yield TEST_NAMESPACE
