"""Speculative decoding and overlap scheduling save time, and never change an answer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_server.wire.messages import Sampling, Tokens
from tests.support.engine import GREEDY, Engine, generation, random_prompt

# With so few tokens to choose from, an answer repeats itself now and then.
THREE_TOKEN_BIAS = dict.fromkeys((5, 6, 7), 30.0)
SAMPLINGS = [
    GREEDY,
    Sampling(temperature=0, logit_bias=THREE_TOKEN_BIAS),
    Sampling(seed=3, temperature=0.8, frequency_penalty=0.02, logit_bias=THREE_TOKEN_BIAS),
]
ALWAYS_FIVE = Sampling(temperature=0, logit_bias={5: 100.0})


@pytest.fixture(scope="module")
def decoder(load_llama):
    return load_llama()


@pytest.fixture(scope="module")
def asynchronous_decoder(load_llama):
    """A decoder that the generator takes to be on a GPU, so that it uses overlap scheduling."""
    decoder = load_llama()
    decoder.backend.asynchronous = True
    return decoder


def replies(engine, request_id):
    events = [event for event in engine.events[request_id] if isinstance(event, Tokens)]
    return [(event.ids, event.finish, [round(score.chosen, 4) for score in event.logprobs]) for event in events]


@pytest.mark.parametrize("mode", ["speculation", "overlap"])
@settings(max_examples=25)
@given(
    requests=st.lists(
        st.tuples(st.integers(1, 40), st.integers(1, 60), st.sampled_from(SAMPLINGS)), min_size=1, max_size=4
    ),
    gap=st.integers(0, 5),
    pool_tokens=st.sampled_from([128, 4096]),
    segment_tokens=st.sampled_from([3, 2048]),
    end_tokens=st.sampled_from([set(), {7}]),
)
def test_answers_are_those_of_plain_decoding(
    decoder, asynchronous_decoder, mode, requests, gap, pool_tokens, segment_tokens, end_tokens
):
    plain = Engine(decoder, end_tokens=end_tokens)
    fast = Engine(
        asynchronous_decoder if mode == "overlap" else decoder,
        pool_tokens,
        end_tokens=end_tokens,
        prompt_lookup=mode == "speculation",
        segment_tokens=segment_tokens,
    )
    fast.generator.observe([1] * 20)  # so that it admits too many
    for request_id, (prompt_length, max_tokens, sampling) in enumerate(requests):
        for engine in (plain, fast):
            engine.start(request_id, generation(random_prompt(prompt_length), max_tokens, sampling, top_logprobs=0))
            engine.run(steps=gap)
    fast.start("leaver", generation(random_prompt(5), 50))
    fast.run(steps=3)
    fast.generator.cancel("leaver")
    plain.run()
    fast.run()
    for request_id in range(len(requests)):
        assert replies(fast, request_id) == replies(plain, request_id)
    assert fast.generator.stats.kv_pages_used == 0


def test_accepted_draft_tokens_save_steps(decoder):
    engine = Engine(decoder, prompt_lookup=True)
    engine.start(0, generation([9], 100, ALWAYS_FIVE))
    engine.run()
    stats = engine.generator.stats
    assert engine.answer(0) == [5] * 100
    assert stats.steps < 25
    assert stats.steps + stats.accepted_tokens == 100


def test_a_full_batch_is_given_no_draft_tokens(decoder):
    engine = Engine(decoder, prompt_lookup=True)
    for request_id in range(decoder.backend.memory_bound_rows):
        engine.start(request_id, generation([9], 30, ALWAYS_FIVE))
    engine.run()
    assert engine.generator.stats.guessed_tokens == 0


def test_the_next_step_is_with_the_device_before_a_token_is_read(asynchronous_decoder):
    engine = Engine(asynchronous_decoder)
    engine.start(0, generation(random_prompt(20), 10))
    engine.run(steps=4)
    assert len(engine.answer(0)) == 4
    assert engine.passes == 5
    engine.run()
    assert len(engine.answer(0)) == 10
    assert engine.passes == 10
