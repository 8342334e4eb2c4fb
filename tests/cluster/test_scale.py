"""Roles with several ranks, and streams that outlive their pod."""

import pytest

from tests.cluster.kubectl import KIND, until
from tests.cluster.questions import ask, image, spoken_question
from tests.cluster.resources import example
from tests.support.media import sample

SUSPEND_RANKS = "import psutil\nfor rank in psutil.Process(1).children(): rank.suspend()"


@pytest.mark.long
def test_a_deployment_of_many_ranks_gives_the_same_answers(namespace, create, assistant):
    resource = example("parallel")
    resource["spec"]["decode"]["tensorParallel"] = 2  # which suits Whisper's six heads, and not SmolVLM's nine
    name = create(resource)
    namespace.wait_ready(name)
    question = (image(sample("photos/chelsea.png").read_bytes()), spoken_question())
    replies = []
    for service in (name, assistant):
        with namespace.client(service) as client:
            replies.append(ask(client, *question).choices[0].message.content)
    assert replies[0] == replies[1]
    assert "cat" in replies[0].lower()

    def weight_bytes(deployment, role):
        return [metric.value for metric in namespace.samples(deployment, role) if metric.name == "quartet_weight_bytes"]

    for role, ranks in (("visual", 2), ("prefill", 3)):
        [unsharded] = weight_bytes(assistant, role)
        assert weight_bytes(name, role) == [pytest.approx(unsharded / ranks, rel=0.12)] * ranks
    assert weight_bytes(name, "audio") == weight_bytes(assistant, "audio") * 2
    chat, whisper = namespace.get(KIND, name)["status"]["models"]
    [note] = chat["notes"]
    assert note.startswith("decode: ")
    assert note.endswith("sizes work: 1, 3, 9.")
    assert "notes" not in whisper


@pytest.mark.parametrize("killed", [False, True], ids=["drained", "killed"])
def test_losing_the_decode_pod_during_a_stream_costs_no_token(namespace, assistant, killed):
    request = {
        "model": "chat",
        "messages": [{"role": "user", "content": "Tell a story."}],
        "seed": 1,
        "max_tokens": 300,
        "extra_body": {"ignore_eos": True, "return_token_ids": True},
    }
    [pod] = namespace.find("pods", assistant, "decode")
    with namespace.client(assistant) as client:
        with client.chat.completions.create(stream=True, **request) as stream:
            chunks = [next(stream) for _ in range(10)]
            if killed:
                # The ranks are stopped first, or a fast machine would finish the stream in the pod's last second.
                namespace.python(f"{assistant}-decode", SUSPEND_RANKS)
                namespace.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false", "--grace-period=1")
            else:
                # A drain evicts the pod, which the PodDisruptionBudget must allow.
                selector = f"quartet.dev/deployment={assistant},quartet.dev/role=decode"
                namespace.kubectl(
                    "drain", pod["spec"]["nodeName"], "--pod-selector", selector, "--delete-emptydir-data"
                )
                namespace.kubectl("uncordon", pod["spec"]["nodeName"])
            chunks += stream
        until(lambda: namespace.get("pod", pod["metadata"]["name"]) is None)
        expected = client.chat.completions.create(**request).choices[0].token_ids
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == expected
    assert len(expected) == 300
    if killed:
        gateway_metrics = namespace.samples(assistant, "gateway")
        assert any(metric.name == "quartet_gateway_moves_total" and metric.value for metric in gateway_metrics)
    namespace.wait_ready(assistant)
