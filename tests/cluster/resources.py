"""ModelDeployments for the cluster tests."""

import yaml

from tests.unit.operator.specs import REPOSITORY, resource

UNSCHEDULABLE_TEMPLATE = {"spec": {"nodeSelector": {"quartet.dev/no-such-node": "true"}}}
OFFLINE_HUB = {"cacheClaim": "models", "offline": True}
"""Pods read the models from this machine's cache, so the cluster needs no way out."""


def example(name, folder=REPOSITORY / "examples"):
    """Returns an example manifest, changed to read its models from the cache."""
    manifest = yaml.safe_load((folder / f"{name}.yaml").read_text())
    manifest["spec"]["hub"] = dict(OFFLINE_HUB)
    return manifest


def unschedulable(name, **spec):
    """Returns a resource whose pods are created and never run, for tests of the objects alone."""
    defaults = {"device": "cpu", "podTemplate": UNSCHEDULABLE_TEMPLATE, "decode": {"replicas": 1}}
    return resource(name, **defaults | spec)
