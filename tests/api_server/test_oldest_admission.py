"""The CRD installs on the oldest Kubernetes, and there accepts and refuses what it does on the cluster tests' own."""

import json

import yaml

from tests.cluster.helm import CHART
from tests.cluster.test_admission import *  # noqa: F403


def test_this_is_the_oldest_kubernetes_that_the_chart_allows(namespace):
    version = json.loads(namespace.kubectl("get", "--raw", "/version").stdout)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["kubeVersion"] == f">={version['major']}.{version['minor']}.0-0"
