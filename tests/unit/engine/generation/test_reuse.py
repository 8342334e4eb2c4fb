"""The prefix cache, segments and preemption change how much is computed, and never an answer."""

from typing import NamedTuple

import pytest
import torch
from msgspec.structs import replace

from quartet_server.engine.kvcache.transfer import pack_embedding
from quartet_server.wire.messages import MediaRef, Sampling
from tests.support.engine import Engine, generation, random_prompt, reference_logits, torch_backend
from tests.support.handoffs import hand_off

RANDOM_SAMPLING = Sampling(seed=5, temperature=1.5, top_p=0.95, repetition_penalty=1.2, frequency_penalty=0.4)


@pytest.fixture(params=["native", "pages of 256"])
def decoder(load_llama, request):
    return load_llama() if request.param == "native" else load_llama(torch_backend())


class Reply(NamedTuple):
    answer: list[int]
    logits: torch.Tensor
    cached_tokens: int


def ask(engine, request, **options):
    request_id = len(engine.events)
    engine.start(request_id, request, **options)
    engine.run()
    return Reply(
        engine.answer(request_id), torch.stack(engine.logits[request_id]), engine.events[request_id][-1].cached
    )


def cached_tokens(reference, engine, prompt, equivalent_prompt=None, feed=(), **options):
    """Checks an answer's logits against transformers', and returns how many tokens came from the prefix cache."""
    reply = ask(engine, generation(prompt, **options), feed=feed)
    expected = reference_logits(reference, equivalent_prompt or prompt, reply.answer)
    torch.testing.assert_close(reply.logits, expected, atol=2e-3, rtol=0)
    return reply.cached_tokens


@pytest.mark.parametrize("length", [511, 512, 513])
def test_a_prompt_that_is_wholly_cached_gives_transformers_answer(reference, decoder, length):
    engine = Engine(decoder)
    prompt = random_prompt(length)
    page_size = decoder.backend.page_size
    cacheable = (length - 1) // page_size * page_size
    assert cached_tokens(reference, engine, prompt) == 0
    assert cached_tokens(reference, engine, prompt) == cacheable
    assert engine.generator.stats.prefill_tokens == 2 * length - cacheable


def test_the_next_turn_finds_the_answer_too_and_another_start_finds_nothing(reference, decoder):
    engine = Engine(decoder)
    prompt = random_prompt(500)
    answer = ask(engine, generation(prompt, 14)).answer
    assert cached_tokens(reference, engine, [*prompt, *answer, 5, 6]) == 512
    other_first_token = prompt[0] + 1
    assert cached_tokens(reference, engine, [other_first_token, *prompt[1:]]) == 0


def test_a_request_that_bypasses_the_cache_neither_reads_nor_fills_it(reference, decoder):
    engine = Engine(decoder)
    prompt = random_prompt(257)
    counts = [cached_tokens(reference, engine, prompt, cache=cache) for cache in (False, True, False, True)]
    assert counts == [0, 0, 0, 256]


def test_the_same_text_with_another_image_gets_its_own_answer(reference, decoder):
    engine = Engine(decoder)
    embedding_table = reference.get_input_embeddings().weight.data
    text = [token + 10 for token in random_prompt(300)]

    def cached_with_image(key, words, is_fed=True):
        """The image's embedding is that of three words, so transformers can be given those words instead."""
        prompt = [*text, 9, 9, 9, *text]
        feed = [pack_embedding(embedding_table[words])] if is_fed else []
        return cached_tokens(reference, engine, prompt, [*text, *words, *text], feed, media=[MediaRef(key, 3, token=9)])

    page_size = decoder.backend.page_size
    assert cached_with_image("a", [20, 21, 22]) == 0
    assert cached_with_image("b", [30, 31, 32]) == 300 // page_size * page_size
    assert cached_with_image("a", [20, 21, 22], is_fed=False) == 602 // page_size * page_size


@pytest.mark.parametrize(("host_tokens", "expected"), [(0, 0), (2048, 512)])
def test_the_hosts_pool_brings_back_what_the_first_dropped(reference, decoder, host_tokens, expected):
    prompts = [random_prompt(513, seed) for seed in range(3)]
    engine = Engine(decoder, tokens=768, host_tokens=host_tokens)
    assert [cached_tokens(reference, engine, prompt) for prompt in prompts] == [0, 0, 0]
    assert [cached_tokens(reference, engine, prompt) for prompt in prompts] == [expected] * 3


@pytest.mark.parametrize("same_prefill_pod", [True, False])
def test_a_hand_off_sends_only_what_decode_lacks(reference, decoder, same_prefill_pod):
    prefill = Engine(decoder)
    decode = Engine(decoder)
    sent_tokens = []
    for request_id, prompt in enumerate([random_prompt(900)[:513], random_prompt(900)]):
        if not same_prefill_pod:
            prefill = Engine(decoder)
        offer = hand_off(prefill, decode, request_id, generation(prompt))
        sent_tokens.append(offer.end - offer.start)
        answer = decode.answer(request_id)
        assert answer == reference_logits(reference, prompt, answer).argmax(-1).tolist()
    assert sent_tokens == [513, 900 - 512]
    assert decode.events[1][-1].cached == (512 if same_prefill_pod else 0)


def test_a_generation_goes_on_from_any_token_in_another_engine(decoder):
    request = generation(random_prompt(30), 40, RANDOM_SAMPLING)
    whole = ask(Engine(decoder), request).answer
    for done in (1, 17, 39):
        rest = ask(Engine(decoder), replace(request, generated=whole[:done])).answer
        assert rest == whole[done:]


def test_a_segment_renews_in_place(decoder):
    request = generation(random_prompt(30), 70, RANDOM_SAMPLING)
    engine = Engine(decoder, segment_tokens=16)
    assert ask(engine, request).answer == ask(Engine(decoder), request).answer
    assert engine.generator.stats.prefill_tokens == 30
    assert engine.generator.stats.paused == 0


@pytest.mark.parametrize("segment_tokens", [16, 2048])
def test_answers_that_outgrow_the_pool_together_are_paused_and_unchanged(decoder, segment_tokens):
    requests = [generation(random_prompt(20, seed), 330, replace(RANDOM_SAMPLING, seed=seed)) for seed in range(3)]
    roomy = Engine(decoder)
    tight = Engine(decoder, tokens=1024 if decoder.backend.page_size > 32 else 512, segment_tokens=segment_tokens)
    tight.generator.observe([1] * 200)  # so that it admits too many
    for engine in (roomy, tight):
        for request_id, request in enumerate(requests):
            engine.start(request_id, request)
        engine.run()
    for request_id in range(3):
        assert tight.answer(request_id) == roomy.answer(request_id)
    assert tight.generator.stats.paused > 0
    assert roomy.generator.stats.paused == 0
    assert tight.generator.stats.kv_pages_used == 0


def test_only_generations_with_the_same_salt_share_a_prefix(decoder):
    engine = Engine(decoder)
    for request_id, salt in enumerate(["a", "b", "", "a", ""]):
        engine.start(request_id, generation(random_prompt(300), cache_salt=salt))
        engine.run()
    assert [engine.events[request_id][0].cached > 0 for request_id in range(5)] == [False, False, False, True, True]
