"""A prompt's log-probabilities are transformers', wherever the prompt is computed and whatever is cached."""

import pytest
import torch
import transformers

from quartet_server.wire import prompt_logprobs
from quartet_server.wire.messages import Tokens
from tests.support.engine import Engine, generation, load_decoder, random_prompt, reference_answer, torch_backend
from tests.support.handoffs import hand_off
from tests.support.paths import POOL_TOKENS, native_backend
from tests.support.shrinking import save_shrunk

TOP = 3
TOLERANCE = 2e-3


def scored(prompt, **fields):
    return generation(prompt, 3, prompt_logprobs=TOP, **fields)


@torch.inference_mode()
def check(engine, request_id, model, prompt):
    first, *later = [event for event in engine.events[request_id] if isinstance(event, Tokens)]
    assert not any(event.prompt_logprobs for event in later)
    rows = list(prompt_logprobs.unpack(first.prompt_logprobs, TOP))
    expected = model(torch.tensor([prompt]), use_cache=False).logits[0, :-1].log_softmax(-1)
    assert len(rows) == len(expected)
    for row, scores, token in zip(rows, expected, prompt[1:], strict=True):
        assert row.chosen == pytest.approx(float(scores[token]), abs=TOLERANCE)
        assert [score for _, score in row.top] == pytest.approx(scores.topk(TOP).values.tolist(), abs=TOLERANCE)
        assert [score for _, score in row.top] == pytest.approx([float(scores[id]) for id, _ in row.top], abs=TOLERANCE)


@pytest.mark.parametrize("backend", [None, torch_backend()], ids=["native", "torch"])
def test_scored_prompts_share_steps_with_others(reference, load_llama, backend):
    engine = Engine(load_llama(backend), prompt_lookup=True)
    repeating = random_prompt(5) * 8
    engine.start(0, generation(repeating, 12))
    prompts = {length: random_prompt(length) for length in (1, 2, 33, 65, 300)}
    for length, prompt in prompts.items():
        engine.start(length, scored(prompt))
        engine.step()
    engine.run()
    assert engine.answer(0) == reference_answer(reference, repeating, 12)
    for length, prompt in prompts.items():
        check(engine, length, reference, prompt)
        assert engine.answer(length) == reference_answer(reference, prompt, 3)


@pytest.mark.parametrize("max_running", [1, 4])
def test_a_step_has_no_more_logits_than_a_full_one_of_decoding(reference, decoder, monkeypatch, max_running):
    rows = []
    forward = decoder.forward
    monkeypatch.setattr(decoder, "forward", lambda step, cache: rows.append(len(step.keep)) or forward(step, cache))
    engine = Engine(decoder, max_running=max_running)
    engine.start(0, generation(random_prompt(3), 20))
    for length in (30, 41):
        engine.start(length, scored(random_prompt(length)))
    engine.run()
    assert max(rows) == max_running
    check(engine, 30, reference, random_prompt(30))
    check(engine, 41, reference, random_prompt(41))


def test_a_scored_prompt_fills_the_prefix_cache_and_is_still_scored_whole(reference, decoder):
    engine = Engine(decoder)
    prompt = random_prompt(100)
    for request_id, request in enumerate([scored(prompt), generation(prompt), scored(prompt)]):
        engine.start(request_id, request)
        engine.run()
    assert engine.events[1][0].cached > 0
    check(engine, 2, reference, prompt)


def test_they_are_handed_off_when_both_pods_have_the_prompt_cached(reference, decoder):
    prompt = random_prompt(100)
    prefill = Engine(decoder)
    decode = Engine(decoder)
    for engine in (prefill, decode):
        engine.start(0, generation(prompt))
        engine.run()
    assert hand_off(prefill, decode, 1, scored(prompt)).start > 0
    check(decode, 1, reference, prompt)
    assert decode.answer(1) == reference_answer(reference, prompt, 3)


def test_a_resumed_answer_does_not_score_its_prompt_again(decoder):
    engine = Engine(decoder)
    engine.start(0, scored(random_prompt(20), generated=[5]))
    engine.run()
    assert [event.prompt_logprobs for event in engine.events[0] if isinstance(event, Tokens)] == [b"", b""]


@pytest.mark.long
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("gemma2", {}), ("lfm2", {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2})],
)
def test_windowed_and_recurrent_models_score_a_cached_prompt(tmp_path, model_type, changes):
    model = save_shrunk(tmp_path, transformers.AutoConfig.for_model(model_type, **changes))
    engine = Engine(load_decoder(tmp_path, native_backend()), POOL_TOKENS)
    prompt = random_prompt(300)
    for request_id, request in enumerate([generation(prompt), scored(prompt)]):
        engine.start(request_id, request)
        engine.run()
    check(engine, 1, model, prompt)
