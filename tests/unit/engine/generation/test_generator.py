import pytest
import torch
from msgspec.structs import replace

from quartet_server.engine.kvcache.transfer import pack_embedding, pack_kv
from quartet_server.kernels.choice import select_backend
from quartet_server.wire.engine_events import Admitted, Handoff
from quartet_server.wire.messages import KvChunk, MediaRef, Sampling, Tokens
from tests.support.engine import Engine, generation, load_decoder, random_prompt, save_tiny, tiny_config, torch_backend


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny(folder, tiny_config("llama"))


@pytest.fixture
def decoder(tiny):
    return load_decoder(tiny[0], select_backend(torch.device("cpu"), None, torch.float32))


def greedy(model, prompt, count=6):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, eos_token_id=None)[0, len(prompt) :].tolist()


def hand_off(decoder, request):
    prefill = Engine(decoder)
    prefill.start(0, request, Handoff.SEND)
    prefill.run()
    assert prefill.generator.stats.kv_pages_used == 0
    return [event for event in prefill.events[0] if not isinstance(event, Admitted)]


@pytest.mark.parametrize("length", [1, 32, 256, 512, 601])
@pytest.mark.parametrize("native_first", [True, False])
def test_a_hand_off_between_page_sizes_gives_transformers_answer(tiny, decoder, length, native_first):
    sender, receiver = [decoder, load_decoder(tiny[0], torch_backend())][:: 1 if native_first else -1]
    request, decode = generation(random_prompt(length)), Engine(receiver)
    decode.start(0, request, Handoff.RECEIVE, hand_off(sender, request))
    decode.run()
    assert decode.answer(0) == greedy(tiny[1], request.prompt)
    assert decode.generator.stats.prefill_tokens == 0


def test_a_seeded_answer_is_the_same_alone_batched_and_handed_off(decoder):
    options = Sampling(seed=5, temperature=1.5, top_p=0.95, repetition_penalty=1.2, frequency_penalty=0.4)
    request = generation(random_prompt(40), 30, options)
    alone, crowd = Engine(decoder), Engine(decoder)
    alone.start(0, request)
    alone.run()
    crowd.start(0, generation(random_prompt(280), 30, replace(options, seed=6)))
    crowd.start(1, request)
    crowd.start(2, request, Handoff.RECEIVE, hand_off(decoder, request))
    crowd.start(3, replace(request, sampling=replace(options, seed=6)))
    crowd.run()
    assert alone.answer(0) == crowd.answer(1) == crowd.answer(2) != crowd.answer(3)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda frames: frames[:1] + frames[2:],
        lambda frames: frames[:-2] + frames[-1:],
        lambda frames: frames[:1] + frames,
        lambda frames: [KvChunk(0, frames[0].tensors[:-8]), *frames[1:]],
        lambda frames: [pack_kv(0, *torch.zeros(2, 3, 600, 2, 12)), frames[-1]],
        lambda frames: [*frames[:-1], Tokens([10**6])],
    ],
    ids=["a gap", "cut short", "a repeat", "damaged", "another model's", "an unknown token"],
)
def test_a_bad_hand_off_is_never_decoded_from(tiny, decoder, spoil):
    request, decode = generation(random_prompt(600)), Engine(decoder)
    decode.start(0, request, Handoff.RECEIVE, spoil(hand_off(decoder, request)))
    decode.start(1, generation([5, 6]))
    decode.run()
    assert decode.failure(0).code == "bad_handoff"
    assert not any(isinstance(event, Tokens) for event in decode.events[0])
    assert decode.answer(1) == greedy(tiny[1], [5, 6])
    assert (decode.generator.stats.kv_pages_used, decode.generator.stats.kv_pages_cached) == (0, 0)


def test_an_embedding_of_the_wrong_length_fails_its_request_alone(tiny, decoder):
    engine = Engine(decoder)
    rows = tiny[1].get_input_embeddings().weight.data[[20, 21, 22]]
    request = generation([5, 9, 9, 6, 9], media=[MediaRef("a", 2, token=9), MediaRef("b", 1, token=9)])
    engine.start(0, request, feed=[pack_embedding(rows[:2]), pack_embedding(rows[:2])])
    engine.start(1, request, feed=[pack_embedding(rows[:2]), pack_embedding(rows[2:])])
    engine.run()
    assert "places for 1 embedding rows, and 2 came" in engine.failure(0).message
    assert engine.answer(1) == greedy(tiny[1], [5, 20, 21, 6, 22])


def test_an_end_token_ends_the_answer_unless_it_is_ignored(tiny, decoder):
    expected = greedy(tiny[1], prompt := random_prompt(9))
    engine = Engine(decoder, end_tokens={expected[2]})
    engine.start(0, generation(prompt))
    engine.start(1, generation(prompt, ignore_eos=True))
    engine.run()
    assert (engine.answer(0), engine.events[0][-1].finish) == (expected[:3], "stop")
    assert (engine.answer(1), engine.events[1][-1].finish) == (expected, "length")


def test_requests_take_turns_in_a_small_pool_and_are_clamped_to_it(tiny, decoder):
    engine = Engine(decoder, tokens=64)
    for number in range(5):
        engine.start(number, generation(random_prompt(50, number), 1000))
    engine.start(5, generation(random_prompt(64)))
    engine.run()
    assert [engine.answer(n) for n in range(5)] == [greedy(tiny[1], random_prompt(50, n), 14) for n in range(5)]
    assert engine.failure(5).code == "context_length_exceeded"


@pytest.mark.parametrize("prompt", [[], [-1], [211]])
def test_a_prompt_that_the_model_cannot_take_is_a_400(decoder, prompt):
    engine = Engine(decoder)
    engine.start(0, generation(prompt))
    assert engine.failure(0).status == 400
    assert not engine.step()


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_cancelling_stops_the_work_and_changes_no_other_answer(tiny, decoder, steps):
    engine = Engine(decoder)
    engine.generator.cancel(0)
    engine.start(0, generation(random_prompt(600), 400))
    engine.start(1, generation(prompt := random_prompt(20)))
    for _ in range(steps):
        engine.step()
    said = len(engine.events[0])
    engine.generator.cancel(0)
    engine.generator.cancel(0)
    engine.run()
    assert len(engine.events[0]) == said
    assert engine.answer(1) == greedy(tiny[1], prompt)
    assert engine.generator.stats.kv_pages_used == 0


def test_the_engine_outlives_a_step_that_fails(tiny, decoder, monkeypatch):
    engine = Engine(decoder)
    engine.start(0, generation([5]))
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "forward", lambda step, pool: torch.ones(2) @ torch.ones(3))
        engine.run()
    engine.start(1, generation([5]))
    engine.run()
    assert engine.failure(0).status == 500
    assert engine.answer(1) == greedy(tiny[1], [5])
