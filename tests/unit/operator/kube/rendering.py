"""Renders a resource named `demo`, and picks parts out of its objects."""

from quartet_operator.kube.names import Owner
from quartet_operator.kube.objects import desired_objects
from quartet_operator.kube.pods import Images
from quartet_operator.spec.manifest import validate
from tests.unit.operator.specs import resource

ALL_ROLES = {"visual": {}, "audio": {}, "prefill": {}, "decode": {}}


def render(name="demo", token="token", context=None, **spec):
    """The objects of a resource with these fields in its spec, by `Kind/name`."""
    images = Images("cpu:1", "cuda:1", pull_secrets=("registry",))
    objects = desired_objects(Owner(name, "team", "uid"), validate(resource(name, **spec)).spec, images, token, context)
    return {f"{child['kind']}/{child['metadata']['name']}": child for child in objects}


def pod_template(objects, role="decode"):
    return objects[f"Deployment/demo-{role}"]["spec"]["template"]


def main_container(objects, role="decode"):
    return pod_template(objects, role)["spec"]["containers"][0]


def names(items):
    """The names of a list of containers, volumes or variables."""
    return [item["name"] for item in items]
