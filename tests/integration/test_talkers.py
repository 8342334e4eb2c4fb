"""Tiny talkers in decode and their codecs in audio, and generations with state that outlive their pod."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.chat import ask
from tests.support.deployment import eventually, serve
from tests.support.talkers import SENTENCES


@pytest.fixture(scope="module")
def pods(zoo, tmp_path_factory):
    models = [zoo.model(name) for name in ("pocket", "phonon", "endless")]
    spec = {"models": [*models, zoo.model("ending")], "audio": {"replicas": 1}, "decode": {"segmentTokens": 5}}
    with serve(tmp_path_factory.mktemp("talkers"), spec) as deployment:
        yield deployment


def speech(pods, model, text, seed, **options):
    """Opens a streamed response, by default of raw samples."""
    options = {"voice": "anna", "response_format": "pcm", "extra_body": {"seed": seed}, **options}
    return pods.client.audio.speech.with_streaming_response.create(model=model, input=text, **options)


def assert_sounds_like(pcm, samples):
    np.testing.assert_allclose(np.frombuffer(pcm, "<i2") / 32768, samples.clip(-1, 1), atol=3e-4)


@pytest.mark.parametrize("name", ["pocket", "phonon"])
def test_eight_requests_at_once_match_transformers_although_a_ninth_leaves(pods, zoo, name):
    def say(number):
        """Reads all of the speech, except for the ninth request, which leaves after its first bytes."""
        with speech(pods, name, SENTENCES[number % 8], number) as reply:
            return reply.read() if number < 8 else next(reply.iter_bytes())

    with pods.growth("decode", "steps", "generated_tokens", model=name) as grown, ThreadPoolExecutor(9) as threads:
        with pods.suspended("decode"):
            replies = threads.map(say, range(9))
            eventually(lambda: pods.metric("decode", "quartet_requests_waiting") == 9)
        *replies, _ = replies
    for number, pcm in enumerate(replies):
        assert_sounds_like(pcm, zoo[name].say(SENTENCES[number], number))
    steps, frames = grown
    assert steps < frames / 2
    eventually(pods.idle)


def test_speech_that_never_ends_is_capped_by_its_text_and_says_so(pods):
    with speech(pods, "endless", "Hi.", 0, stream_format="sse") as reply:
        done = json.loads(reply.text().split("data: ")[-1])
    assert done["finish_reason"] == "length"
    assert done["usage"]["output_tokens"] == 38
    assert pods.gateway_metric("speech_capped_total", model="endless") == 1


@pytest.mark.long
@pytest.mark.parametrize("role", ["decode", "audio"])
def test_speech_goes_on_unchanged_when_a_rank_dies(pods, zoo, role):
    text = "The quick brown fox jumps over the lazy dog."
    (rank,) = pods.ranks(role)
    moves_before = pods.gateway_metric("moves_total", reason="lost")
    with speech(pods, "endless", text, 3) as reply:
        chunks = reply.iter_bytes()
        pcm = next(chunks)
        rank.kill()
        pcm += b"".join(chunks)
    assert_sounds_like(pcm, zoo["endless"].say(text, 3))
    assert pods.gateway_metric("moves_total", reason="lost") == moves_before + 1
    eventually(pods.healthy)


@pytest.mark.long
def test_choices_under_a_schema_go_on_unchanged_when_a_rank_dies(pods):
    schema = {"type": "array", "items": {"enum": ["cat", "dog", 7]}, "minItems": 200, "maxItems": 200}
    options = {"response_format": {"type": "json_schema", "json_schema": {"name": "pets", "schema": schema}}}
    options |= {"n": 2, "seed": 1, "temperature": 1, "max_tokens": 2000, "logit_bias": {22: 1}}
    undisturbed = [choice.message.content for choice in ask(pods, "ending", ["Pets?"], **options).choices]
    texts = ["", ""]
    (rank,) = pods.ranks("decode")
    moves_before = pods.gateway_metric("moves_total", reason="lost")
    for count, chunk in enumerate(ask(pods, "ending", ["Pets?"], stream=True, **options)):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        if count == 30:
            rank.kill()
    assert texts == undisturbed
    assert [len(json.loads(text)) for text in texts] == [200, 200]
    assert pods.gateway_metric("moves_total", reason="lost") == moves_before + 2
