"""Recurrent state and sliding windows in the step loop: the prefix cache, preemption, hand-offs and failures."""

import pytest
import torch
import transformers

from quartet_server.engine.oom import StepOutOfMemoryError
from quartet_server.wire.messages import Paused, Sampling
from tests.support.engine import Engine, generation, load_decoder, random_prompt
from tests.support.handoffs import cut_after, hand_off
from tests.support.paths import POOL_TOKENS, TOLERANCE, error_of, native_backend
from tests.support.shrinking import save_shrunk

RECURRENT = "lfm2"
WINDOWED = ["gemma2", "mistral"]
CHANGES = {RECURRENT: {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}}


@pytest.fixture(scope="module")
def tiny(request, tmp_path_factory):
    """A model of the type that is the parameter: transformers', and our decoder."""
    folder = tmp_path_factory.mktemp(request.param)
    model = save_shrunk(folder, transformers.AutoConfig.for_model(request.param, **CHANGES.get(request.param, {})))
    return model, load_decoder(folder, native_backend())


each_kind = pytest.mark.parametrize("tiny", [RECURRENT, *WINDOWED], indirect=True)
recurrent = pytest.mark.parametrize("tiny", [RECURRENT], indirect=True)


def answer(engine, request_id, model, prompt, tokens=2):
    """Runs a request, checks its logits, and returns how many of its tokens came from the prefix cache."""
    engine.start(request_id, generation(prompt, tokens))
    engine.run()
    assert error_of(engine, request_id, model, prompt) < TOLERANCE
    return engine.events[request_id][0].cached


@pytest.mark.parametrize("tiny", WINDOWED, indirect=True)
def test_a_window_takes_the_same_pages_however_long_the_sequence(tiny):
    model, decoder = tiny
    engine = Engine(decoder, POOL_TOKENS)
    private_pages = []
    for length in (300, 900):
        engine.start(length, generation(random_prompt(length), 2))
        private_pages.append(len(engine.generator._scheduler.running[length].private_pages))
        engine.run()
        assert error_of(engine, length, model, random_prompt(length)) < TOLERANCE
    assert private_pages[0] == private_pages[1] > 0
    assert engine.generator.stats.kv_pages_used == 0


@each_kind
@pytest.mark.parametrize("on_host", [False, True])
def test_prompts_with_one_beginning_come_to_reuse_it(tiny, on_host):
    model, decoder = tiny
    engine = Engine(decoder, POOL_TOKENS, **({"cached_pages": 0, "host_tokens": POOL_TOKENS} if on_host else {}))
    beginning = random_prompt(256)
    cached = [answer(engine, seed, model, beginning + random_prompt(70, seed)) for seed in range(3)]
    # A state is kept only where a second prompt has shown that prompts part.
    assert cached == [0, 0 if decoder.cache_shape.state_size else 256, 256]


@each_kind
def test_a_pool_that_just_holds_one_sequence_serves_it_from_the_cache_or_not(tiny):
    model, decoder = tiny
    page_size = decoder.backend.page_size
    layout = Engine(decoder).generator._layout
    engine = Engine(decoder, layout.pages(256 // page_size) * page_size)
    for request_id, length in enumerate([100, 100, 250, 250]):
        answer(engine, request_id, model, random_prompt(250)[:length])


@each_kind
def test_preempted_sequences_go_on_rightly(tiny):
    model, decoder = tiny
    page_size = decoder.backend.page_size
    layout = Engine(decoder).generator._layout
    engine = Engine(decoder, 2 * layout.pages(96 // page_size) * page_size, segment_tokens=16)
    prompts = [random_prompt(20, seed) for seed in range(3)]
    for request_id, prompt in enumerate(prompts):
        engine.start(request_id, generation(prompt, 100))
    engine.run()
    assert engine.generator.stats.paused
    for request_id, prompt in enumerate(prompts):
        assert len(engine.answer(request_id)) == 100
        assert error_of(engine, request_id, model, prompt) < TOLERANCE


@each_kind
def test_later_turns_are_handed_off_in_part(tiny):
    model, decoder = tiny
    prefill = Engine(decoder, POOL_TOKENS)
    decode = Engine(decoder, POOL_TOKENS)
    for turn, length in enumerate([200, 230, 500, 500]):
        prompt = random_prompt(500)[:length]
        hand_off(prefill, decode, turn, generation(prompt, 3))
        assert error_of(decode, turn, model, prompt) < TOLERANCE
        assert bool(decode.events[turn][0].cached) == bool(turn)
    assert decode.generator.stats.prefill_tokens == 0


@each_kind
def test_a_hand_off_that_lacks_its_last_byte_is_never_decoded_from(tiny):
    _, decoder = tiny
    decode = Engine(decoder, POOL_TOKENS)
    hand_off(Engine(decoder, POOL_TOKENS), decode, 0, generation(random_prompt(200)), cut_after(-1))
    assert "did not arrive" in decode.failure(0).message
    assert decode.generator.stats.kv_pages_cached == 0


@each_kind
def test_nothing_is_reused_of_a_prompt_that_has_no_token_yet(tiny):
    model, decoder = tiny
    engine = Engine(decoder, POOL_TOKENS)
    prompt = random_prompt(260)
    engine.start(0, generation(prompt))
    while engine.generator._scheduler.running[0].computed < 200:
        engine.step()
    assert not engine.logits[0]
    engine.generator.cancel(0)
    assert answer(engine, 1, model, prompt) == 0


@recurrent
def test_a_pass_that_runs_out_of_memory_half_way_is_not_repeated_on_its_state(tiny, monkeypatch):
    model, decoder = tiny
    engine = Engine(decoder, POOL_TOKENS)
    prompts = [random_prompt(9, seed) for seed in range(2)]
    for request_id, prompt in enumerate(prompts):
        engine.start(request_id, generation(prompt))
    engine.run(2)
    forward = decoder.forward

    def run_out(*arguments):
        forward(*arguments)
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patches, pytest.raises(StepOutOfMemoryError):
        patches.setattr(decoder, "forward", run_out)
        engine.step()
    for request_id, prompt in enumerate(prompts):
        assert engine.events[request_id][-1] == Paused()
        engine.start(request_id, generation(prompt, generated=engine.answer(request_id)))
    engine.run()
    assert max(error_of(engine, request_id, model, prompt) for request_id, prompt in enumerate(prompts)) < TOLERANCE


@each_kind
def test_draft_tokens_are_tried_only_where_they_can_be_taken_back(tiny):
    model, decoder = tiny
    engine = Engine(decoder, POOL_TOKENS, prompt_lookup=True)
    every_pair = [token for first in range(3, 23) for second in range(3, 13) for token in (first, second)]
    engine.start(0, generation(every_pair, 20, sampling=_only(range(3, 13))))
    engine.run()
    assert error_of(engine, 0, model, every_pair) < TOLERANCE
    assert bool(engine.generator.stats.guessed_tokens) != bool(decoder.cache_shape.state_size)


def _only(tokens):
    return Sampling(temperature=0, logit_bias=dict.fromkeys(tokens, 100.0))
