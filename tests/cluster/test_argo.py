"""The manual's health check for Argo CD, in the Lua that it embeds, on resources as the API server has them."""

import json
import re

import yaml

from tests.cluster.kubectl import KIND, run, until
from tests.cluster.resources import unschedulable
from tests.unit.operator.specs import REPOSITORY


def lua_literal(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"[{lua_literal(key)}]={lua_literal(field)}" for key, field in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ",".join(map(lua_literal, value)) + "}"
    return json.dumps(value, ensure_ascii=False)


def health(resource):
    """Returns the status that the script in docs/operations.md gives the resource."""
    manual = (REPOSITORY / "docs/operations.md").read_text()
    block = re.search(r"```yaml\n(resource\.customizations.*?)```", manual, re.DOTALL)
    [script] = yaml.safe_load(block[1]).values()
    program = f"obj = {lua_literal(resource)}\nprint((function() {script} end)().status)"
    return run("lua5.1", "-", input=program).stdout.strip()


def test_the_check_tells_a_serving_resource_from_a_changing_and_a_broken_one(namespace, assistant, create):
    def healthy_resource():
        resource = namespace.get(KIND, assistant)
        return resource if health(resource) == "Healthy" else None

    serving = until(healthy_resource)
    assert health(serving | {"metadata": {"generation": serving["metadata"]["generation"] + 1}}) == "Progressing"
    assert health({"metadata": serving["metadata"]}) == "Progressing"
    broken = create(unschedulable("argo"))
    namespace.wait_degraded(broken, "decode: ")
    assert health(namespace.get(KIND, broken)) == "Degraded"
