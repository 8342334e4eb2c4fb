"""What vLLM's users send, on real weights and through separate prefill and decode pods."""

import json
import urllib.request

import pytest
import torch
import transformers

from tests.support.deployment import SMOLLM
from tests.support.prompts import content, picture, user

pytestmark = pytest.mark.long

TEXT = "The lighthouse keeper counted 日本語 ships, and wrote each one down. " * 12
TOLERANCE = 0.05  # the deployment keeps its KV in float16


def post(deployment, path, **body):
    request = urllib.request.Request(deployment.url + path, json.dumps({"model": "text", **body}).encode())
    with urllib.request.urlopen(request, timeout=300) as response:
        return json.load(response)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


@torch.inference_mode()
def test_a_prompts_log_probabilities_are_transformers_with_cold_and_warm_caches(split, tokenizer, model):
    ids = tokenizer(TEXT)["input_ids"]
    scores = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    for _ in range(2):
        with split.growth("decode", "prefill_tokens", model="text") as computed_in_decode:
            reply = post(split, "/v1/completions", prompt=TEXT, echo=True, logprobs=2, max_tokens=0)
        assert computed_in_decode == [0]
        (choice,) = reply["choices"]
        assert choice["text"] == TEXT
        first, *chosen = choice["logprobs"]["token_logprobs"]
        assert first is None
        assert chosen == pytest.approx(scores[range(len(scores)), ids[1:]].tolist(), abs=TOLERANCE)
        highest = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
        assert highest == pytest.approx(scores.amax(-1).tolist(), abs=TOLERANCE)
        plain = post(split, "/v1/completions", prompt=TEXT, max_tokens=1)
        assert plain["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_min_tokens_and_stop_tokens_give_transformers_answer(split, tokenizer, model):
    messages = [user("What is the capital of France?")]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    full_stop = tokenizer.convert_tokens_to_ids(".")
    answers = []
    for least in (0, 12):
        options = {"min_new_tokens": least, "max_new_tokens": 30, "eos_token_id": [tokenizer.eos_token_id, full_stop]}
        answers.append(model.generate(torch.tensor([prompt]), do_sample=False, **options)[0, len(prompt) :].tolist())
        fields = {"min_tokens": least, "max_tokens": 30, "stop_token_ids": [full_stop], "return_token_ids": True}
        reply = post(split, "/v1/chat/completions", messages=messages, temperature=0, **fields)
        assert reply["choices"][0]["token_ids"] == answers[-1]
    assert len(answers[0]) < 12 < len(answers[1])


def test_a_salt_keeps_prefixes_apart_in_both_pods(split):
    cached = []
    for salt in ("a", "b", "a"):
        usage = post(split, "/v1/completions", prompt=TEXT, max_tokens=1, cache_salt=salt)["usage"]
        cached.append(usage["prompt_tokens_details"]["cached_tokens"] > 0)
    assert cached == [False, False, True]


def test_tokenize_gives_the_prompt_of_a_chat_with_an_image(split):
    body = {"model": "chat", "messages": [user(content([picture(3), "Why?"]))], "max_tokens": 1}
    counted = post(split, "/tokenize", **body)
    reply = post(split, "/v1/chat/completions", return_token_ids=True, **body)
    assert counted["tokens"] == reply["prompt_token_ids"]
    assert counted["count"] == reply["usage"]["prompt_tokens"] > 64
