"""Models whose sound takes the general path, through separate pods."""

import openai
import pytest
import torch

from tests.support.chat import TOLERANCE, ask
from tests.support.deployment import serve
from tests.support.hearing import reference_inputs, save_sound_model, save_sound_processor
from tests.support.prompts import picture, sound

pytestmark = pytest.mark.long

MODELS = ["qwen3_asr", "qwen3_omni_moe", "gemma4"]


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    root = tmp_path_factory.mktemp("hearing")
    references = {
        name: (save_sound_model(root / name, name), save_sound_processor(root / name, name)) for name in MODELS
    }
    options = {"maxContext": 2048, "kvCache": {"dtype": "float32"}}
    models = [{"name": name, "uri": f"file://{root / name}", **options} for name in MODELS]
    spec = {"models": models, "visual": {}, "audio": {}, "prefill": {"tensorParallel": 2}, "decode": {}}
    with serve(root, spec) as deployment:
        deployment.references = references
        yield deployment


@pytest.mark.parametrize("name", MODELS)
def test_an_answer_about_two_recordings_equals_transformers(pods, name):
    model, processor = pods.references[name]
    images = [picture(1, (300, 200))] if "omni" in name else []
    longer = sound(2, 3.2 if name == "gemma4" else 33)
    parts = ["So on. " * 35, sound(1, 1.36), "and", *images, longer, "Why?"]
    inputs = reference_inputs(processor, parts)
    expected = model.generate(**inputs, max_new_tokens=8, output_logits=True, return_dict_in_generate=True)
    added = processor.tokenizer.added_tokens_decoder
    has_entry = [token not in added or not added[token].special for token in expected.sequences[0, -8:].tolist()]
    best = torch.cat(expected.logits)[has_entry].log_softmax(-1).topk(20).values
    for is_cached in (False, True):
        reply = ask(pods, name, parts, logprobs=True, top_logprobs=20)
        assert reply.prompt_token_ids + reply.choices[0].token_ids == expected.sequences[0].tolist()
        assert bool(reply.usage.prompt_tokens_details.cached_tokens) == is_cached
        entries = reply.choices[0].logprobs.content
        actual = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries])
        assert (actual - best).abs().max() < TOLERANCE


def test_a_recording_that_is_too_short_gets_a_400(pods):
    with pytest.raises(openai.BadRequestError, match="too short"):
        ask(pods, "qwen3_asr", [sound(0, 0.01)])
