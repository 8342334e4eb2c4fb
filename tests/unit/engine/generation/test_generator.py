"""How a generation ends: at an end token, at the pool's size, refused, cancelled, or in a step that fails."""

import pytest
import torch

from tests.support.engine import Engine, generation, random_prompt, reference_answer


def test_an_end_token_ends_the_answer_unless_it_is_ignored(reference, decoder):
    prompt = random_prompt(9)
    expected = reference_answer(reference, prompt)
    engine = Engine(decoder, end_tokens={expected[2]})
    engine.start(0, generation(prompt))
    engine.start(1, generation(prompt, ignore_eos=True))
    engine.run()
    assert engine.answer(0) == expected[:3]
    assert engine.events[0][-1].finish == "stop"
    assert engine.answer(1) == expected
    assert engine.events[1][-1].finish == "length"


def test_requests_take_turns_in_a_small_pool_and_are_clamped_to_it(reference, decoder):
    engine = Engine(decoder, tokens=64)
    prompts = [random_prompt(50, seed) for seed in range(5)]
    for request_id, prompt in enumerate(prompts):
        engine.start(request_id, generation(prompt, 1000))
    engine.start(5, generation(random_prompt(64)))
    engine.run()
    for request_id, prompt in enumerate(prompts):
        assert engine.answer(request_id) == reference_answer(reference, prompt, 14)
    assert engine.failure(5).code == "context_length_exceeded"


@pytest.mark.parametrize("prompt", [[], [-1], [211]])
def test_a_prompt_that_the_model_cannot_take_is_a_400(decoder, prompt):
    engine = Engine(decoder)
    engine.start(0, generation(prompt))
    assert engine.failure(0).status == 400
    assert not engine.step()


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_cancelling_stops_the_work_and_changes_no_other_answer(reference, decoder, steps):
    prompt = random_prompt(20)
    engine = Engine(decoder)
    engine.generator.cancel(0)
    engine.start(0, generation(random_prompt(600), 400))
    engine.start(1, generation(prompt))
    for _ in range(steps):
        engine.step()
    events_before = len(engine.events[0])
    engine.generator.cancel(0)
    engine.generator.cancel(0)
    engine.run()
    assert len(engine.events[0]) == events_before
    assert engine.answer(1) == reference_answer(reference, prompt)
    assert engine.generator.stats.kv_pages_used == 0


def test_the_engine_outlives_a_step_that_fails(reference, decoder, monkeypatch):
    engine = Engine(decoder)
    engine.start(0, generation([5]))
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "forward", lambda step, pool: torch.ones(2) @ torch.ones(3))
        engine.run()
    engine.start(1, generation([5]))
    engine.run()
    assert engine.failure(0).status == 500
    assert engine.answer(1) == reference_answer(reference, [5])
