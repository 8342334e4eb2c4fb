"""Roles with several ranks, and streams that outlive their pod."""

import pytest
import yaml

from tests.cluster.kubectl import KIND, until
from tests.cluster.test_answers import ask, image, spoken_question
from tests.support.media import sample
from tests.unit.operator.specs import REPOSITORY


@pytest.mark.long
def test_a_deployment_of_many_ranks_gives_the_same_answers(team, create, assistant):
    resource = yaml.safe_load((REPOSITORY / "examples/parallel.yaml").read_text())
    resource["spec"]["hub"] = {"cacheClaim": "models", "offline": True}
    resource["spec"]["decode"]["tensorParallel"] = 2  # which suits Whisper's six heads, and not SmolVLM's nine
    team.wait_ready(name := create(resource))
    question, replies = (image(sample("photos/chelsea.png").read_bytes()), spoken_question()), []
    for service in (name, assistant):
        with team.client(service) as client:
            replies.append(ask(client, *question).choices[0].message.content)
    assert replies[0] == replies[1]
    assert "cat" in replies[0].lower()

    def weights(deployment, role):
        return [it.value for it in team.samples(deployment, role) if it.name == "quartet_weight_bytes"]

    for role, ranks in (("visual", 2), ("prefill", 3)):
        (whole,) = weights(assistant, role)
        assert weights(name, role) == [pytest.approx(whole / ranks, rel=0.12)] * ranks
    assert weights(name, "audio") == weights(assistant, "audio") * 2
    chat, whisper = team.get(KIND, name)["status"]["models"]
    (note,) = chat["notes"]
    assert (note.startswith("decode: "), note.endswith("sizes work: 1, 3, 9."), "notes" in whisper) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize("killed", [False, True], ids=["drained", "killed"])
def test_losing_the_decode_pod_during_a_stream_costs_no_token(team, assistant, killed):
    request = {
        "model": "chat",
        "messages": [{"role": "user", "content": "Tell a story."}],
        "seed": 1,
        "max_tokens": 300,
    }
    request["extra_body"] = {"ignore_eos": True, "return_token_ids": True}
    [pod] = team.find("pods", assistant, "decode")
    with team.client(assistant) as client:
        with client.chat.completions.create(stream=True, **request) as stream:
            chunks = [next(stream) for _ in range(10)]
            if killed:  # or a fast machine would finish the stream in the pod's last second
                team.python(
                    f"{assistant}-decode", "import psutil; [it.suspend() for it in psutil.Process(1).children()]"
                )
                team.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false", "--grace-period=1")
            else:  # by eviction, which the PodDisruptionBudget must allow
                selector = f"quartet.dev/deployment={assistant},quartet.dev/role=decode"
                team.kubectl("drain", pod["spec"]["nodeName"], "--pod-selector", selector, "--delete-emptydir-data")
                team.kubectl("uncordon", pod["spec"]["nodeName"])
            chunks += stream
        until(lambda: team.get("pod", pod["metadata"]["name"]) is None)
        expected = client.chat.completions.create(**request).choices[0].token_ids
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == expected
    assert len(expected) == 300
    if killed:
        assert any(it.name == "quartet_gateway_moves_total" and it.value for it in team.samples(assistant, "gateway"))
    team.wait_ready(assistant)
