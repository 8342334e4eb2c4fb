"""examples/assistant.yaml, from the Service to the weights and back."""

import base64
import json
import re

import pytest
import yaml

from scripts.demo import drawing
from tests.cluster.kubectl import until
from tests.support.media import sample, word_error_rate
from tests.unit.operator.specs import REPOSITORY

QUESTION = REPOSITORY / "examples/question.mp3"


@pytest.fixture(scope="module")
def client(team, assistant):
    with team.client(assistant) as client:
        yield client


def image(content):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(content).decode()}"}}


def spoken_question():
    data = base64.b64encode(QUESTION.read_bytes()).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "mp3"}}


def ask(client, *content, **options):
    messages = [{"role": "user", "content": list(content)}]
    return client.chat.completions.create(
        model="chat", messages=messages, **{"temperature": 0, "max_tokens": 20, **options}
    )


def streamed(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


@pytest.mark.parametrize(
    ("photo", "question", "prompt_tokens", "answer"),
    [
        ("chelsea.png", "What animal is this?", 80, "A cat is present."),
        ("coffee.png", "What drink is this?", 80, "The image is of a cup of coffee with a saucer."),
        ("rocket.jpg", "What is this?", 79, "Rocket."),
    ],
)
def test_a_photo_gets_the_answer_of_transformers(client, photo, question, prompt_tokens, answer):
    reply = ask(client, image(sample(f"photos/{photo}").read_bytes()), {"type": "text", "text": question})
    assert reply.choices[0].message.content.strip().startswith(answer)
    assert reply.usage.prompt_tokens == prompt_tokens


def test_speech_is_transcribed(client):
    text = client.audio.transcriptions.create(model="whisper", file=sample("speech/jfk.wav")).text
    assert " ".join(re.findall(r"\w+", text.lower())) == (
        "and so my fellow americans ask not what your country can do for you ask what you can do for your country"
    )


def test_a_photo_with_a_spoken_question_is_answered(client):
    photo = image(sample("photos/chelsea.png").read_bytes())
    assert "cat" in streamed(ask(client, photo, spoken_question(), stream=True)).lower()


def test_each_of_the_four_pods_does_its_own_part(team, assistant, client):
    def totals():
        found = {}
        for role in ("visual", "audio", "prefill", "decode"):
            for it in team.samples(assistant, role):
                key = (role, it.name, it.labels.get("model"), it.labels.get("direction"))
                found[key] = found.get(key, 0) + it.value
        return found

    def grew(role, name, model="chat", direction=None):
        key = (role, f"quartet_{name}_total", model, direction)
        return after.get(key, 0) - before.get(key, 0)

    before = totals()
    reply = ask(client, image(drawing()), spoken_question(), extra_body={"disable_prompt_cache": True})
    after = totals()

    assert re.search("red|circle", reply.choices[0].message.content.lower())
    assert (grew("visual", "encoded_items"), grew("audio", "encoded_items", "whisper")) == (1, 1)
    assert (grew("prefill", "prefill_tokens"), grew("decode", "prefill_tokens")) == (reply.usage.prompt_tokens, 0)
    assert (
        grew("prefill", "handoff_bytes", direction="sent") == grew("decode", "handoff_bytes", direction="received") > 0
    )
    assert grew("decode", "generated_tokens") > 0 and grew("decode", "generated_tokens", "whisper") > 0
    holders = {
        (role, model) for (role, name, model, _), size in after.items() if name == "quartet_weight_bytes" and size
    }
    assert holders == {
        ("visual", "chat"),
        ("audio", "whisper"),
        ("prefill", "chat"),
        ("decode", "chat"),
        ("decode", "whisper"),
    }


def test_the_url_in_the_status_answers_inside_the_cluster(team, assistant):
    status = team.get("modeldeployment", assistant)["status"]
    script = f"import urllib.request; print(urllib.request.urlopen('{status['url']}/models').read().decode())"
    assert [model["id"] for model in json.loads(team.python("assistant-audio", script))["data"]] == ["chat", "whisper"]
    row = team.kubectl("get", "qmd", assistant, "--no-headers").stdout.split()
    assert row[:7] == ["assistant", "True", "5/5", "2/2", "Serving", "False", "chat,whisper"]
    assert ("Normal", "Ready") in [event[:2] for event in team.events(assistant)]


def test_the_operator_has_no_torch_and_the_gateway_has_not_loaded_it(release, team, assistant):
    script = "import importlib.util; print(importlib.util.find_spec('torch'))"
    assert release.namespace.python("quartet-operator", script) == "None"
    maps = team.python("assistant-gateway", "print(open('/proc/1/maps').read())")
    assert "tokenizers" in maps
    assert "libtorch" not in maps


def test_a_photo_with_a_spoken_question_gets_a_spoken_answer(team, assistant, client):
    before = team.get("modeldeployment", assistant)["spec"]["models"]
    team.change(assistant, models=yaml.safe_load((REPOSITORY / "examples/voice.yaml").read_text())["spec"]["models"])
    until(
        lambda: (
            {"id": "voice", "state": "ready"} in [it.model_dump(include={"id", "state"}) for it in client.models.list()]
        )
    )

    photo = image(sample("photos/chelsea.png").read_bytes())
    aloud = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "mp3"}}
    message = ask(client, photo, spoken_question(), **aloud).choices[0].message
    heard = client.audio.transcriptions.create(model="whisper", file=base64.b64decode(message.audio.data)).text
    assert "cat" in message.content.lower()
    assert word_error_rate(heard, message.content) < 0.4
    team.change(assistant, models=before)
