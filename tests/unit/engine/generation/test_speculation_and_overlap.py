"""Guessed tokens, and steps that are begun before the one before has been read, never change an answer."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_server.engine.generation.prompt_lookup import NgramProposer
from quartet_server.kernels.choice import select_backend
from quartet_server.wire.engine_events import Handoff
from quartet_server.wire.messages import KvChunk, Sampling, Tokens
from tests.support.engine import GREEDY, Engine, generation, load_decoder, random_prompt, save_tiny, tiny_config

# With so few tokens to choose from, an answer repeats itself now and then.
NARROW = dict.fromkeys((5, 6, 7), 30.0)
SAMPLINGS = [
    GREEDY,
    Sampling(temperature=0, logit_bias=NARROW),
    Sampling(3, 0.8, frequency_penalty=0.02, logit_bias=NARROW),
]


@pytest.fixture(scope="module")
def decoders(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("llama"), tiny_config("llama"))
    plain, asynchronous = (
        load_decoder(folder, select_backend(torch.device("cpu"), None, torch.float32)) for _ in range(2)
    )
    asynchronous.backend.asynchronous = True
    return plain, asynchronous


def replies(engine, number):
    tokens = [event for event in engine.events[number] if isinstance(event, Tokens)]
    return [(it.ids, it.finish, [round(score.chosen, 4) for score in it.logprobs]) for it in tokens]


@pytest.mark.parametrize("mode", ["guessing", "queued"])
@settings(max_examples=25)
@given(
    requests=st.lists(
        st.tuples(st.integers(1, 40), st.integers(1, 60), st.sampled_from(SAMPLINGS)), min_size=1, max_size=4
    ),
    gap=st.integers(0, 5),
    tokens=st.sampled_from([128, 4096]),
    segment=st.sampled_from([3, 2048]),
    ends=st.sampled_from([set(), {7}]),
)
def test_answers_are_those_of_plain_decoding(decoders, mode, requests, gap, tokens, segment, ends):
    plain = Engine(decoders[0], end_tokens=ends)
    engine = Engine(
        decoders[mode == "queued"], tokens, end_tokens=ends, guessing=mode == "guessing", segment_tokens=segment
    )
    engine.generator.observe([1] * 20)  # so that it admits too many
    for number, (prompt, length, sampling) in enumerate(requests):
        for it in (plain, engine):
            it.start(number, generation(random_prompt(prompt), length, sampling, top_logprobs=0))
            it.run(steps=gap)
    engine.start("leaver", generation(random_prompt(5), 50))
    engine.run(steps=3)
    engine.generator.cancel("leaver")
    for it in (plain, engine):
        it.run()
    assert [replies(engine, number) for number in range(len(requests))] == [
        replies(plain, n) for n in range(len(requests))
    ]
    assert engine.generator.stats.kv_pages_used == 0


def test_right_guesses_save_steps(decoders):
    engine = Engine(decoders[0], guessing=True)
    engine.start(0, generation([9], 100, Sampling(temperature=0, logit_bias={5: 100.0})))
    engine.run()
    stats = engine.generator.stats
    assert engine.answer(0) == [5] * 100
    assert stats.steps < 25 and stats.steps + stats.accepted_tokens == 100


def test_a_full_batch_is_given_no_guesses(decoders):
    engine = Engine(decoders[0], guessing=True)
    for number in range(decoders[0].backend.free_rows):
        engine.start(number, generation([9], 30, Sampling(temperature=0, logit_bias={5: 100.0})))
    engine.run()
    assert engine.generator.stats.guessed_tokens == 0


def test_a_guess_is_what_followed_the_longest_match():
    assert NgramProposer().guess([1, 2, 3, 40, 41, 9, 2, 3, 50, 1, 2, 3], 5) == [40, 41]
    assert NgramProposer().guess([1, 2, 3], 5) == []
    assert NgramProposer().guess([256, 512, 0, 77, 1, 2], 5) == []  # their bytes match, one byte out of step


def test_wrong_guesses_become_rare():
    proposer, tries = NgramProposer(), 0
    for _ in range(1000):
        if draft_tokens := proposer.guess([1, 2, 3, 1, 2], 5):
            proposer.learn(len(draft_tokens), 0)
            tries += 1
    assert 10 < tries < 25


def test_the_next_step_is_with_the_device_before_a_token_is_read(decoders):
    engine = Engine(decoders[1])
    engine.start(0, generation(random_prompt(20), 10))
    engine.run(steps=4)
    assert (len(engine.answer(0)), engine.passes) == (4, 5)
    engine.run()
    assert (len(engine.answer(0)), engine.passes) == (10, 10)


def test_kv_leaves_while_the_next_chunk_is_computed_and_arrives_the_same(decoders):
    engines = [Engine(decoder) for decoder in decoders]
    for engine in engines:
        engine.start(0, generation(random_prompt(700)), Handoff.SEND)
        engine.step()
    assert [sum(isinstance(it, KvChunk) for it in engine.events[0]) for engine in engines] == [1, 0]
    for engine in engines:
        engine.run()
    assert engines[0].events == engines[1].events
