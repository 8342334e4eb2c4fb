from tests.unit.operator.specs import resource

NOWHERE = {"spec": {"nodeSelector": {"quartet.dev/no-such-node": "true"}}}


def parked(name, **spec):
    """A resource whose pods are created and never run, for tests of the objects alone."""
    return resource(name, **{"device": "cpu", "podTemplate": NOWHERE, "decode": {"replicas": 1}} | spec)
