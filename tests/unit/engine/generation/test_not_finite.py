"""A model with one embedding set to infinity fails the requests that hold that token, and no others."""

import math

import pytest
import torch

from quartet_server.kernels.choice import select_backend
from quartet_server.wire.engine_events import Handoff
from quartet_server.wire.messages import Sampling, Tokens
from tests.support.engine import (
    Engine,
    generation,
    load_decoder,
    random_prompt,
    save_tiny,
    tiny_config,
    torch_backend,
)

BROKEN_TOKEN = 205  # which no random prompt has
NEVER_BROKEN = {BROKEN_TOKEN: -math.inf}  # or a sound request could generate it
BACKENDS = {
    "native": lambda: select_backend(torch.device("cpu"), None, torch.float32),
    "torch": lambda: torch_backend(page_size=16),
    "overlapping": lambda: torch_backend(page_size=16, asynchronous=True),
}


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def folders(request, tmp_path_factory):
    """The sound checkpoint, and the broken one. If the weights are tied, every row of logits has a NaN."""
    sound = tmp_path_factory.mktemp("sound")
    broken = tmp_path_factory.mktemp("broken")
    model = save_tiny(sound, tiny_config("llama", tie_word_embeddings=request.param))
    model.get_input_embeddings().weight.data[BROKEN_TOKEN] = torch.inf
    model.save_pretrained(broken)
    return sound, broken


@pytest.fixture(scope="module", params=BACKENDS)
def decoders(request, folders):
    return [load_decoder(folder, BACKENDS[request.param]()) for folder in folders]


def sound_answer(decoder, prompt, sampling):
    engine = Engine(decoder)
    engine.start(0, generation(prompt, sampling=sampling))
    engine.run()
    return engine.answer(0)


@pytest.mark.parametrize("temperature", [0, 1])
def test_only_the_request_with_the_broken_token_fails_and_it_leaves_nothing_behind(decoders, temperature):
    """The broken token spoils the rows before it in its chunk too, whose tokens two later prompts share."""
    sound, broken = decoders
    sampling = Sampling(temperature=temperature, logit_bias=NEVER_BROKEN)
    shared = random_prompt(65)
    prompts = {1: random_prompt(5), 2: shared, 3: random_prompt(3), 4: shared}
    engine = Engine(broken)
    engine.start(1, generation(prompts[1], sampling=sampling, top_logprobs=3))
    engine.step()
    engine.start(0, generation([*shared, BROKEN_TOKEN, *random_prompt(150)], sampling=sampling))
    engine.step()
    engine.start(2, generation(prompts[2], sampling=sampling))
    engine.run()
    for request_id in (3, 4):  # these get the failed request's pages
        engine.start(request_id, generation(prompts[request_id], sampling=sampling))
    engine.run()

    assert engine.failure(0).code == "non_finite_output"
    assert engine.generator.stats.kv_pages_used == 0
    for request_id, prompt in prompts.items():
        assert engine.answer(request_id) == sound_answer(sound, prompt, sampling)
    scores = [event.logprobs[0].chosen for event in engine.events[1] if isinstance(event, Tokens)]
    assert all(map(math.isfinite, scores))


def test_a_broken_last_token_fails_in_a_step_that_only_decodes(decoders):
    sound, broken = decoders
    engine = Engine(broken)
    greedy = Sampling(temperature=0, logit_bias=NEVER_BROKEN)
    engine.start(0, generation([BROKEN_TOKEN]))
    engine.start(1, generation([7], sampling=greedy))
    engine.run()
    assert engine.failure(0).code == "non_finite_output"
    assert engine.answer(1) == sound_answer(sound, [7], greedy)


def test_a_prefill_pod_sends_the_cause_in_place_of_the_first_token(decoders):
    _, broken = decoders
    engine = Engine(broken)
    engine.start(0, generation([5, BROKEN_TOKEN, *random_prompt(70)]), Handoff.SEND)
    engine.run()
    assert engine.events[0][-1].code == "non_finite_output"
    assert engine.generator.stats.kv_pages_cached == 0
