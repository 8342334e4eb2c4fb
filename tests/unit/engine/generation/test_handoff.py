"""Embeddings, and KV in chunks, as pods of a release with no KV connector send them and take them."""

import pytest
import torch
from msgspec.structs import replace

from quartet_server.engine.kvcache.transfer import pack_embedding, pack_kv
from quartet_server.wire.engine_events import Admitted, Handoff
from quartet_server.wire.messages import KvChunk, MediaRef, Sampling, Tokens
from tests.support.engine import Engine, generation, random_prompt, reference_answer, torch_backend


def prefill_frames(decoder, request):
    """Returns what a prefill pod sends for a request: its KV chunks, and then its first token."""
    prefill = Engine(decoder)
    prefill.start(0, request, Handoff.SEND)
    prefill.run()
    assert prefill.generator.stats.kv_pages_used == 0
    return [event for event in prefill.events[0] if not isinstance(event, Admitted)]


@pytest.mark.parametrize("length", [1, 32, 256, 512, 601])
@pytest.mark.parametrize("native_sends", [True, False])
def test_a_hand_off_between_page_sizes_gives_transformers_answer(reference, load_llama, length, native_sends):
    native = load_llama()
    in_torch = load_llama(torch_backend())
    request = generation(random_prompt(length))
    frames = prefill_frames(native if native_sends else in_torch, request)
    decode = Engine(in_torch if native_sends else native)
    decode.start(0, request, Handoff.RECEIVE, frames)
    decode.run()
    assert decode.answer(0) == reference_answer(reference, request.prompt)
    assert decode.generator.stats.prefill_tokens == 0


def test_a_seeded_answer_is_the_same_alone_batched_and_handed_off(decoder):
    options = Sampling(seed=5, temperature=1.5, top_p=0.95, repetition_penalty=1.2, frequency_penalty=0.4)
    request = generation(random_prompt(40), 30, options)
    alone = Engine(decoder)
    alone.start(0, request)
    alone.run()
    batched = Engine(decoder)
    batched.start(0, generation(random_prompt(280), 30, replace(options, seed=6)))
    batched.start(1, request)
    batched.start(2, request, Handoff.RECEIVE, prefill_frames(decoder, request))
    batched.start(3, replace(request, sampling=replace(options, seed=6)))
    batched.run()
    assert batched.answer(1) == alone.answer(0)
    assert batched.answer(2) == alone.answer(0)
    assert batched.answer(3) != alone.answer(0)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda frames: frames[:1] + frames[2:], id="a gap"),
        pytest.param(lambda frames: frames[:-2] + frames[-1:], id="cut short"),
        pytest.param(lambda frames: frames[:1] + frames, id="a repeat"),
        pytest.param(lambda frames: [KvChunk(0, frames[0].tensors[:-8]), *frames[1:]], id="damaged"),
        pytest.param(lambda frames: [pack_kv(0, torch.zeros(3, 2, 600, 2, 12)), frames[-1]], id="another model's"),
        pytest.param(lambda frames: [*frames[:-1], Tokens([10**6])], id="an unknown token"),
    ],
)
def test_a_bad_hand_off_is_never_decoded_from(reference, decoder, damage):
    request = generation(random_prompt(600))
    decode = Engine(decoder)
    decode.start(0, request, Handoff.RECEIVE, damage(prefill_frames(decoder, request)))
    decode.start(1, generation([5, 6]))
    decode.run()
    assert decode.failure(0).code == "bad_handoff"
    assert not any(isinstance(event, Tokens) for event in decode.events[0])
    assert decode.answer(1) == reference_answer(reference, [5, 6])
    assert decode.generator.stats.kv_pages_used == 0
    assert decode.generator.stats.kv_pages_cached == 0


def test_an_embedding_of_the_wrong_length_fails_its_request_alone(reference, decoder):
    engine = Engine(decoder)
    rows = reference.get_input_embeddings().weight.data[[20, 21, 22]]
    request = generation([5, 9, 9, 6, 9], media=[MediaRef("a", 2, token=9), MediaRef("b", 1, token=9)])
    engine.start(0, request, feed=[pack_embedding(rows[:2]), pack_embedding(rows[:2])])
    engine.start(1, request, feed=[pack_embedding(rows[:2]), pack_embedding(rows[2:])])
    engine.run()
    assert "places for 1 embedding rows, and 2 came" in engine.failure(0).message
    assert engine.answer(1) == reference_answer(reference, [5, 20, 21, 6, 22])
