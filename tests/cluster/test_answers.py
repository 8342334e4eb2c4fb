"""examples/assistant.yaml, from the Service to the weights and back."""

import base64
import collections
import json
import re
from typing import NamedTuple

import pytest

from scripts.demo import drawing
from tests.cluster.kubectl import KIND, until
from tests.cluster.questions import ask, image, spoken_question, text
from tests.cluster.resources import example
from tests.support.media import sample, word_error_rate


class Series(NamedTuple):
    role: str
    metric: str
    model: str | None
    direction: str | None


@pytest.fixture(scope="module")
def client(namespace, assistant):
    with namespace.client(assistant) as client:
        yield client


def streamed_text(chunks):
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
    reply = ask(client, image(sample(f"photos/{photo}").read_bytes()), text(question))
    assert reply.choices[0].message.content.strip().startswith(answer)
    assert reply.usage.prompt_tokens == prompt_tokens


def test_speech_is_transcribed(client):
    transcript = client.audio.transcriptions.create(model="whisper", file=sample("speech/jfk.wav")).text
    assert " ".join(re.findall(r"\w+", transcript.lower())) == (
        "and so my fellow americans ask not what your country can do for you ask what you can do for your country"
    )


def test_a_photo_with_a_spoken_question_is_answered(client):
    photo = image(sample("photos/chelsea.png").read_bytes())
    assert "cat" in streamed_text(ask(client, photo, spoken_question(), stream=True)).lower()


def test_each_of_the_four_pods_does_its_own_part(namespace, assistant, client):
    def totals():
        values = collections.Counter()
        for role in ("visual", "audio", "prefill", "decode"):
            for metric in namespace.samples(assistant, role):
                series = Series(role, metric.name, metric.labels.get("model"), metric.labels.get("direction"))
                values[series] += metric.value
        return values

    def growth(role, name, model="chat", direction=None):
        series = Series(role, f"quartet_{name}_total", model, direction)
        return after[series] - before[series]

    before = totals()
    reply = ask(client, image(drawing()), spoken_question(), extra_body={"disable_prompt_cache": True})
    after = totals()

    assert re.search("red|circle", reply.choices[0].message.content.lower())
    assert growth("visual", "encoded_items") == 1
    assert growth("audio", "encoded_items", "whisper") == 1
    assert growth("prefill", "prefill_tokens") == reply.usage.prompt_tokens
    assert growth("decode", "prefill_tokens") == 0
    sent_bytes = growth("prefill", "handoff_bytes", direction="sent")
    assert sent_bytes > 0
    assert growth("decode", "handoff_bytes", direction="received") == sent_bytes
    assert growth("decode", "generated_tokens") > 0
    assert growth("decode", "generated_tokens", "whisper") > 0
    holders = {
        (series.role, series.model)
        for series, size in after.items()
        if series.metric == "quartet_weight_bytes" and size
    }
    assert holders == {
        ("visual", "chat"),
        ("audio", "whisper"),
        ("prefill", "chat"),
        ("decode", "chat"),
        ("decode", "whisper"),
    }


def test_the_url_in_the_status_answers_inside_the_cluster(namespace, assistant):
    status = namespace.get(KIND, assistant)["status"]
    script = f"import urllib.request; print(urllib.request.urlopen('{status['url']}/models').read().decode())"
    assert [model["id"] for model in json.loads(namespace.python("assistant-audio", script))["data"]] == [
        "chat",
        "whisper",
    ]
    row = namespace.kubectl("get", "qmd", assistant, "--no-headers").stdout.split()
    assert row[:7] == ["assistant", "True", "5/5", "2/2", "Serving", "False", "chat,whisper"]
    assert ("Normal", "Ready") in [(event.type, event.reason) for event in namespace.events(assistant)]


def test_the_operator_has_no_torch_and_the_gateway_has_not_loaded_it(helm_release, namespace, assistant):
    script = "import importlib.util; print(importlib.util.find_spec('torch'))"
    assert helm_release.namespace.python("quartet-operator", script) == "None"
    maps = namespace.python("assistant-gateway", "print(open('/proc/1/maps').read())")
    assert "tokenizers" in maps
    assert "libtorch" not in maps


def test_a_photo_with_a_spoken_question_gets_a_spoken_answer(namespace, assistant, client):
    original_models = namespace.get(KIND, assistant)["spec"]["models"]
    namespace.change(assistant, models=example("voice")["spec"]["models"])
    until(lambda: ("voice", "ready") in [(model.id, model.state) for model in client.models.list()])

    photo = image(sample("photos/chelsea.png").read_bytes())
    aloud = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "mp3"}}
    message = ask(client, photo, spoken_question(), **aloud).choices[0].message
    heard = client.audio.transcriptions.create(model="whisper", file=base64.b64decode(message.audio.data)).text
    assert "cat" in message.content.lower()
    assert word_error_rate(heard, message.content) < 0.4
    namespace.change(assistant, models=original_models)
