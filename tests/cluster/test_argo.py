"""The manual's health check for Argo CD, in the Lua that it embeds, on resources as the API server has them."""

import json
import re

import yaml

from tests.cluster.kubectl import KIND, run, until
from tests.cluster.resources import parked
from tests.unit.operator.specs import REPOSITORY


def lua(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"[{lua(key)}]={lua(it)}" for key, it in value.items()) + "}"
    return "{" + ",".join(map(lua, value)) + "}" if isinstance(value, list) else json.dumps(value, ensure_ascii=False)


def health(resource):
    block = re.search(
        r"```yaml\n(resource\.customizations.*?)```", (REPOSITORY / "docs/operations.md").read_text(), re.S
    )
    [script] = yaml.safe_load(block[1]).values()
    return run("lua5.1", "-", input=f"obj = {lua(resource)}\nprint((function() {script} end)().status)").stdout.strip()


def test_it_tells_a_serving_resource_from_a_changing_and_a_broken_one(team, assistant, create):
    serving = until(lambda: health(found := team.get(KIND, assistant)) == "Healthy" and found)
    assert health(serving | {"metadata": {"generation": serving["metadata"]["generation"] + 1}}) == "Progressing"
    assert health({"metadata": serving["metadata"]}) == "Progressing"
    team.degraded_by(name := create(parked("argo")), "decode: ")
    assert health(team.get(KIND, name)) == "Degraded"
