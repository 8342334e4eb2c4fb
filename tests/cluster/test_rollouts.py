"""Under steady streams, nothing that replaces a pod fails a request or changes an answer."""

import pytest

from scripts.demo import drawing
from tests.cluster.helm import OPERATOR_PODS
from tests.cluster.kubectl import KIND, advertise_on_node, until
from tests.cluster.questions import image, text
from tests.cluster.resources import OFFLINE_HUB
from tests.support.deployment import SMOLLM
from tests.unit.operator.specs import resource

# The pods hold a GPU as far as the scheduler knows, and compute on the CPU.
ON_THE_CPU = (
    "sed s/cuda/cpu/ /etc/quartet/settings.json >/tmp/s && exec python -m quartet_server.worker --settings /tmp/s"
)


@pytest.mark.long
def test_every_role_the_gateway_and_the_operator_are_replaced(helm_release, namespace, assistant, toolbox):
    namespace.wait_rolled_out(assistant)
    old_pods = namespace.pod_names(assistant)
    with toolbox.streams(assistant, [image(drawing()), text("Describe this.")]):
        helm_release.namespace.kubectl("delete", "pods", "-l", OPERATOR_PODS)
        namespace.change(assistant, decode={"dataParallel": 2})
        until(lambda: namespace.pod_names(assistant) - old_pods)
        helm_release.install(values="images.pullPolicy=Never")  # in the middle of that rollout, and for every pod
        until(lambda: not namespace.pod_names(assistant) & old_pods, seconds=300)
        namespace.wait_rolled_out(assistant)
        until(lambda: len(namespace.pod_names(assistant)) == len(old_pods))
    assert namespace.condition(assistant, "Degraded")["status"] == "False"
    assert {pod["spec"]["containers"][0]["imagePullPolicy"] for pod in namespace.find("pods", assistant)} == {"Never"}
    weights = [sample for sample in namespace.samples(assistant, "decode") if sample.name == "quartet_weight_bytes"]
    assert {sample.labels["group"] for sample in weights} == {"0", "1"}


@pytest.mark.long
def test_with_no_spare_gpu_a_bad_version_gives_way_and_a_good_one_finishes(namespace, create, toolbox):
    advertise_on_node("example.com/gpu", 1)
    decode = {"podTemplate": {"spec": {"containers": [{"name": "main", "command": ["sh", "-c", ON_THE_CPU]}]}}}
    chat = {"name": "chat", "uri": f"hf://{SMOLLM}"}
    name = create(resource("tight", models=[chat], hub=OFFLINE_HUB, gpuResourceName="example.com/gpu", decode=decode))
    namespace.wait_ready(name)
    commit = until(lambda: namespace.get(KIND, name)["status"]["models"][0].get("commit"))
    namespace.wait_rolled_out(name)

    with toolbox.streams(name, "Tell a story."):
        namespace.change(name, models=[chat | {"uri": f"hf://{SMOLLM}@no-such-branch"}])
        assert "no-such-branch" in namespace.wait_degraded(name, "last good version")["message"]
        namespace.wait_rolled_out(name)
        assert namespace.condition(name, "Ready")["reason"] == "Serving"
        assert namespace.condition(name, "Degraded")["reason"] == "RolledBack"

        [old_pod] = namespace.find("pods", name, "decode")
        namespace.change(name, models=[chat | {"uri": f"hf://{SMOLLM}@{commit}"}])
        until(lambda: old_pod["metadata"]["name"] not in namespace.pod_names(name))
        namespace.wait_rolled_out(name)
    assert namespace.condition(name, "Degraded")["status"] == "False"
