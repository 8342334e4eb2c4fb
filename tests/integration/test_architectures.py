"""Real models' configs, shrunk, and vision models on the general path, through separate pods."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.chat import TOLERANCE, ask, check, question
from tests.support.deployment import serve
from tests.support.prompts import picture
from tests.support.quantizing import save_quantized
from tests.support.shrinking import VOCABULARY, save_shrunk
from tests.support.vision import save_vision_model
from tests.support.zoo import Reference, make_template, save_tokenizer, split

pytestmark = pytest.mark.long

CONFIGS = Path(__file__).parents[3] / "shared/checkpoints/configs"
REAL = sorted(folder.name for folder in CONFIGS.glob("*"))
FORMAT_BY_WORD = {"NVFP4": "modelopt nvfp4", "Instruct-FP8": "modelopt fp8", "FP8": "fp8 in blocks"}
FORMAT_BY_WORD |= dict.fromkeys(("DeepSeek", "MiniMax"), "fp8 in blocks")
VISION = ["gemma3", "qwen3_5"]
needs_configs = pytest.mark.skipif(not REAL, reason="The real models' configs are not beside the repository.")


def save_real(folder, name):
    """Saves a tiny form of a real config's model, quantised as the real one is."""
    config = transformers.AutoConfig.from_pretrained(CONFIGS / name, trust_remote_code=False)
    format_name = next((FORMAT_BY_WORD[word] for word in FORMAT_BY_WORD if word in name), None)
    model = save_shrunk(folder / "floats" if format_name else folder, config)
    if format_name:
        model = save_quantized(folder / "floats", folder, format_name, auto=type(model))
    tokenizer = save_tokenizer(folder, make_template())
    tokenizer.add_tokens([f"<{token}>" for token in range(len(tokenizer), VOCABULARY)])
    tokenizer.save_pretrained(folder)
    return Reference(model, lambda parts: tokenizer.apply_chat_template(split(parts)[0], return_tensors="pt"))


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    """Prefill has two ranks, and decode has two pods of one."""
    root = tmp_path_factory.mktemp("architectures")
    references = {name: save_real(root / name, name) for name in REAL}
    references |= {name: save_vision_model(root / name, name) for name in VISION}
    options = {"maxContext": 1024, "kvCache": {"dtype": "float32"}}
    models = [{"name": name, "uri": f"file://{root / name}", **options} for name in references]
    spec = {"models": models, "visual": {}, "prefill": {"tensorParallel": 2}, "decode": {"replicas": 2}}
    with serve(root, spec) as deployment:
        deployment.references = references
        yield deployment


@needs_configs
@pytest.mark.parametrize("name", REAL)
def test_logits_equal_transformers_cold_cached_and_in_a_batch(pods, name):
    reference = pods.references[name]
    with pods.growth("decode", "prefill_tokens", model=name) as grown:
        assert check(pods, name, reference, question(reference)).usage.prompt_tokens_details.cached_tokens == 0
        assert check(pods, name, reference, question(reference)).usage.prompt_tokens_details.cached_tokens >= 288
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda seed: check(pods, name, reference, question(reference, seed)), (1, 2, 3)))
    assert grown == [0]


@pytest.mark.parametrize("name", VISION)
def test_an_answer_about_two_images_equals_transformers(pods, name):
    model, processor = pods.references[name]
    parts = ["So on. " * 38, picture(1, (300, 200)), "and", picture(2, (40, 90)), "Why?"]
    messages, images, _ = split(parts)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[text], images=images, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=8)[0].tolist()
    reply = ask(pods, name, parts)
    assert reply.prompt_token_ids + reply.choices[0].token_ids == expected


@needs_configs
def test_every_stream_survives_the_death_of_its_decode_pod(pods):
    parts = ["Go on."]
    with ThreadPoolExecutor(len(REAL)) as pool:  # a stream opens with its first token
        streams = list(pool.map(lambda name: ask(pods, name, parts, max_tokens=100, stream=True), REAL))
    for worker in [pods.listener(address) for address in pods.pods("decode")]:
        worker.kill()
    for name, stream in zip(REAL, streams, strict=True):
        answer = [token for chunk in stream for token in getattr(chunk.choices[0], "token_ids", None) or ()]
        assert pods.gateway_metric("moves_total", model=name, reason="lost"), name
        _, logits = pods.references[name].logits(parts, answer)
        assert len(answer) == 100
        assert (logits.amax(-1) - logits[torch.arange(100), answer]).max() < TOLERANCE, name
