"""int8, prompt lookup, and streams that share a pod with an encoder, on real weights."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.support.chat import ask
from tests.support.deployment import ONE_POD, SMOLLM, SMOLVLM, eventually, serve
from tests.support.media import sample
from tests.support.prompts import picture

COPYING_TASK = [
    "Repeat this sentence twice: The old lighthouse keeper rowed out to the island every morning before dawn."
]


@pytest.fixture(scope="module")
def pod(tmp_path_factory):
    text = {"uri": f"hf://{SMOLLM}"}
    models = [
        {"name": "plain", **text},
        {"name": "speculating", **text, "speculation": "promptLookup"},
        {"name": "int8", **text, "quantization": "int8"},
        {
            "name": "partly",
            **text,
            "quantization": "int8",
            "unquantizedLayers": ["embed_tokens", "layers.0", "self_attn.k_*"],
        },
        {"name": "misspelt", **text, "quantization": "int8", "unquantizedLayers": ["lm-head"]},
        {"name": "chat", "uri": f"hf://{SMOLVLM}", "imageDetail": "low"},
    ]
    with serve(tmp_path_factory.mktemp("one"), {"models": models, **ONE_POD}) as deployment:
        yield deployment


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "seed": 2}], ids=["greedy", "sampled"])
def test_prompt_lookup_takes_fewer_steps_to_the_same_answer(pod, options):
    with pod.growth("decode", "steps", "accepted_tokens", model="speculating") as grown:
        plain = ask(pod, "plain", COPYING_TASK, max_tokens=40, logprobs=True, **options)
        speculated = ask(pod, "speculating", COPYING_TASK, max_tokens=40, logprobs=True, **options)
    steps, accepted_tokens = grown
    assert speculated.choices == plain.choices
    assert accepted_tokens > 5
    assert steps + accepted_tokens == plain.usage.completion_tokens


def test_int8_halves_the_weights_but_for_the_layers_that_are_spared(pod):
    plain = pod.metric("decode", "quartet_weight_bytes", model="plain")
    int8 = pod.metric("decode", "quartet_weight_bytes", model="int8")
    partly = pod.metric("decode", "quartet_weight_bytes", model="partly")
    embedding = 49_152 * 576
    every_qkv = 30 * 576 * 960  # keys are in one matrix with queries and values
    rest_of_first_layer = 576 * (576 + 3 * 1536)
    spared = embedding + every_qkv + rest_of_first_layer
    # A matrix that is multiplied as bytes also has four bytes for each input and output, which is about 1% here.
    assert int8 / plain == pytest.approx(33 / 64, rel=0.015)
    assert partly - int8 == pytest.approx(spared * 31 / 32, rel=0.015)
    assert '"lm-head", which matches none' in pod.status()["models"]["misspelt"]["error"]


def test_an_int8_answer_does_not_depend_on_its_neighbours(pod):
    def answer(number):
        question = [f"{number}. " + "What is the capital of France? " * (1 + number % 3)]
        reply = ask(pod, "int8", question, max_tokens=16, logprobs=True, extra_body={"disable_prompt_cache": True})
        return reply.choices

    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(answer, range(8)))
    assert together == [answer(number) for number in range(8)]
    assert "Paris" in together[0][0].message.content


def test_a_stream_gets_its_tokens_during_a_pass_of_the_encoder(pod):
    def encoder_passes():
        return pod.metric("decode", "quartet_steps_total", part="visual")

    alone = ask(pod, "plain", ["Count."], max_tokens=30, extra_body={"ignore_eos": True}).choices[0].message.content
    with ThreadPoolExecutor(1) as threads:
        passes_before = encoder_passes()
        image_request = threads.submit(ask, pod, "chat", [picture(1), "What is this?"], max_tokens=1)
        eventually(lambda: pod.metric("decode", "quartet_requests_running", model="chat"))
        with ask(pod, "plain", ["Count."], max_tokens=30, stream=True, extra_body={"ignore_eos": True}) as stream:
            first = list(itertools.islice(stream, 4))
            assert encoder_passes() == passes_before
            assert "".join(chunk.choices[0].delta.content or "" for chunk in [*first, *stream]) == alone
        assert image_request.result().usage.prompt_tokens == 79


@pytest.mark.long
def test_int8_encoders_still_see_and_hear(tmp_path):
    models = [
        {"name": "chat", "uri": f"hf://{SMOLVLM}", "imageDetail": "low"},
        {"name": "whisper", "uri": "hf://openai/whisper-tiny"},
    ]
    spec = {"models": models, **ONE_POD, "visual": {"quantization": "int8"}, "audio": {"quantization": "int8"}}
    with serve(tmp_path, spec) as pods:
        reply = ask(pods, "chat", [Image.open(sample("photos/chelsea.png")), "What animal is this?"])
        transcript = pods.client.audio.transcriptions.create(model="whisper", file=sample("speech/jfk.wav")).text
        encoder_bytes = pods.metric("visual", "quartet_weight_bytes", model="chat")
        decoder_bytes = pods.metric("decode", "quartet_weight_bytes", model="chat")
    assert "cat" in reply.choices[0].message.content
    assert "ask not what your country" in transcript
    assert encoder_bytes < 105e6
    assert decoder_bytes > 320e6
