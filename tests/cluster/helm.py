"""The chart, installed and rendered with helm."""

import os
from typing import NamedTuple

import pytest
import yaml

from tests.cluster.kubectl import OPERATOR_NAMESPACE, run
from tests.unit.operator.specs import REPOSITORY

CHART = REPOSITORY / "charts/quartet"
OPERATOR_PODS = "app.kubernetes.io/name=quartet-operator"


class Images(NamedTuple):
    operator: str
    server: str

    @classmethod
    def from_environment(cls, prefix):
        """Reads the names from PREFIX_OPERATOR_IMAGE and PREFIX_SERVER_IMAGE."""
        variables = [f"{prefix}_OPERATOR_IMAGE", f"{prefix}_SERVER_IMAGE"]
        if not all(map(os.environ.get, variables)):
            pytest.fail(f"This test needs {' and '.join(variables)}. See docs/compatibility.md.", pytrace=False)
        return cls(*map(os.environ.get, variables))

    def as_values(self):
        # The CPU image stands in for the CUDA one: with no device, both must refuse to start.
        return f"images.operator={self.operator},images.cpu={self.server},images.cuda={self.server}"


class HelmRelease:
    """The cluster's one installation of the chart. There cannot be a second, since the chart owns the CRD."""

    namespace = OPERATOR_NAMESPACE

    def __init__(self, images):
        self.images = images

    def install(self, chart=CHART, values="", images=None):
        """Installs or replaces the operator, with the chart's defaults but for `values` and the images."""
        all_values = f"{(images or self.images).as_values()},{values}".rstrip(",")
        self._helm("upgrade", "--install", "quartet", chart, "--reset-values", "--set", all_values)
        self.wait_for_operator()

    def upgrade(self):
        """Upgrades to the working tree's chart and images as docs/operations.md says to, keeping the other values."""
        self._helm("upgrade", "quartet", CHART, "--reset-then-reuse-values", "--set", self.images.as_values())
        self.wait_for_operator()

    def test(self):
        self._helm("test", "quartet")

    def uninstall(self):
        self._helm("uninstall", "quartet")
        self.namespace.kubectl("wait", "--for=delete", "pods", "-l", OPERATOR_PODS, "--timeout=120s")

    def wait_for_operator(self):
        self.namespace.kubectl("rollout", "status", "deployment/quartet-operator", "--timeout=180s")

    def _helm(self, *arguments):
        run("helm", "--namespace", self.namespace.name, *arguments)


def render_chart(chart, *options, input=None):
    """Returns the objects that `helm template` prints. It needs no cluster."""
    documents = yaml.safe_load_all(run("helm", "template", "quartet", chart, *options, input=input).stdout)
    return [document for document in documents if document]
