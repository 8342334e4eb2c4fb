"""The prefix cache, segments and preemption change how much is computed, and never an answer."""

import pytest
import torch
from msgspec.structs import replace

from quartet_server.engine.kvcache.transfer import pack_embedding, unpack_kv
from quartet_server.kernels.choice import select_backend
from quartet_server.wire.engine_events import Admitted, Handoff
from quartet_server.wire.messages import KvChunk, MediaRef, Sampling
from tests.support.engine import (
    Engine,
    generation,
    load_decoder,
    random_prompt,
    reference_logits,
    save_tiny,
    tiny_config,
    torch_backend,
)

WILD = Sampling(seed=5, temperature=1.5, top_p=0.95, repetition_penalty=1.2, frequency_penalty=0.4)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny(folder, tiny_config("llama"))


@pytest.fixture(params=["native", "pages of 256"])
def decoder(tiny, request):
    native = request.param == "native"
    return load_decoder(
        tiny[0], select_backend(torch.device("cpu"), None, torch.float32) if native else torch_backend()
    )


def ask(engine, request, **options):
    """The answer's logits, and how many tokens were cached."""
    engine.start(number := len(engine.events), request, **options)
    engine.run()
    return engine.answer(number), torch.stack(engine.logits[number]), engine.events[number][-1].cached


def check(model, engine, prompt, meant=None, feed=(), **options):
    answer, logits, cached = ask(engine, generation(prompt, **options), feed=feed)
    torch.testing.assert_close(logits, reference_logits(model, meant or prompt, answer), atol=2e-3, rtol=0)
    return cached


@pytest.mark.parametrize("length", [511, 512, 513])
def test_a_prompt_that_is_wholly_cached_gives_transformers_answer(tiny, decoder, length):
    engine, prompt, size = Engine(decoder), random_prompt(length), decoder.backend.page_size
    assert [check(tiny[1], engine, prompt) for _ in range(2)] == [0, (length - 1) // size * size]
    assert engine.generator.stats.prefill_tokens == 2 * length - (length - 1) // size * size


def test_the_next_turn_finds_the_answer_too_and_another_start_finds_nothing(tiny, decoder):
    engine, prompt = Engine(decoder), random_prompt(500)
    answer, _, _ = ask(engine, generation(prompt, 14))
    assert check(tiny[1], engine, [*prompt, *answer, 5, 6]) == 512
    assert check(tiny[1], engine, [3 + prompt[0] % 2 - (prompt[0] == 4), *prompt[1:]]) == 0


def test_a_request_that_bypasses_the_cache_neither_reads_nor_fills_it(tiny, decoder):
    engine, prompt = Engine(decoder), random_prompt(257)
    assert [check(tiny[1], engine, prompt, cache=cache) for cache in (False, True, False, True)] == [0, 0, 0, 256]


def test_the_same_text_with_another_image_gets_its_own_answer(tiny, decoder):
    engine, table = Engine(decoder), tiny[1].get_input_embeddings().weight.data
    before, after = ([token + 10 for token in random_prompt(length)] for length in (300, 300))

    def cached(key, words, feed=True):
        media, rows = [MediaRef(key, 3, token=9)], [pack_embedding(table[words])] if feed else []
        return check(tiny[1], engine, [*before, 9, 9, 9, *after], [*before, *words, *after], rows, media=media)

    size = decoder.backend.page_size
    assert cached("a", [20, 21, 22]) == 0
    assert cached("b", [30, 31, 32]) == 300 // size * size
    assert cached("a", [20, 21, 22], feed=False) == 602 // size * size


def test_the_hosts_pool_brings_back_what_the_first_dropped(tiny, decoder):
    prompts = [random_prompt(513, seed) for seed in range(3)]
    for host_tokens, found in ((0, False), (2048, True)):
        engine = Engine(decoder, tokens=768, host_tokens=host_tokens)
        assert [check(tiny[1], engine, prompt) for prompt in prompts] == [0, 0, 0]
        assert [check(tiny[1], engine, prompt) for prompt in prompts] == [512 * found] * 3


@pytest.mark.parametrize("prefill_remembers", [True, False])
def test_a_hand_off_sends_only_what_decode_lacks(tiny, decoder, prefill_remembers):
    prefill, decode, sent = Engine(decoder), Engine(decoder), []
    for number, prompt in enumerate([random_prompt(900)[:513], random_prompt(900)]):
        prefill = prefill if prefill_remembers else Engine(decoder)
        decode.start(number, request := generation(prompt), Handoff.RECEIVE)
        prefill.start(number, request, Handoff.SEND, skip=decode.events[number][0].cached)
        prefill.run()
        decode.feed(number, frames := [event for event in prefill.events[number] if not isinstance(event, Admitted)])
        decode.run()
        sent.append(sum(unpack_kv(it, decoder.kv_shape)[0].shape[1] for it in frames if isinstance(it, KvChunk)))
        answer = decode.answer(number)
        assert answer == reference_logits(tiny[1], prompt, answer).argmax(-1).tolist()
    assert sent == [513, 900 - 512]
    assert decode.events[1][-1].cached == 512 * prefill_remembers


def test_a_generation_goes_on_from_any_token_in_another_engine(decoder):
    whole, _, _ = ask(Engine(decoder), request := generation(random_prompt(30), 40, WILD))
    for done in (1, 17, 39):
        rest, _, _ = ask(Engine(decoder), replace(request, generated=whole[:done]))
        assert rest == whole[done:]


def test_a_segment_renews_in_place(decoder):
    request, engine = generation(random_prompt(30), 70, WILD), Engine(decoder, segment_tokens=16)
    assert ask(engine, request)[0] == ask(Engine(decoder), request)[0]
    assert (engine.generator.stats.prefill_tokens, engine.generator.stats.paused) == (30, 0)


@pytest.mark.parametrize("segment_tokens", [16, 2048])
def test_answers_that_outgrow_the_pool_together_are_paused_and_unchanged(decoder, segment_tokens):
    requests = [generation(random_prompt(20, n), 330, replace(WILD, seed=n)) for n in range(3)]
    roomy, tight = (
        Engine(decoder),
        Engine(decoder, tokens=1024 if decoder.backend.page_size > 32 else 512, segment_tokens=segment_tokens),
    )
    tight.generator.observe([1] * 200)
    for engine in (roomy, tight):
        for number, request in enumerate(requests):
            engine.start(number, request)
        engine.run()
    assert [tight.answer(n) for n in range(3)] == [roomy.answer(n) for n in range(3)]
    assert tight.generator.stats.paused > 0 == roomy.generator.stats.paused
    assert tight.generator.stats.kv_pages_used == 0
