"""Stop tokens, and the least length of an answer."""

import pytest
import torch

from quartet_server.engine.generation.sampling import rule_out
from tests.support.engine import Engine, generation, random_prompt, reference_answer

PROMPT = random_prompt(9)


def answer_of(decoder, end_tokens=frozenset(), **fields):
    engine = Engine(decoder, end_tokens=end_tokens, prompt_lookup=True)
    engine.start(0, generation(PROMPT, 12, **fields))
    engine.run()
    return engine.answer(0), engine.events[0][-1].finish


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_stop_token_ends_the_answer(reference, decoder, ignore_eos):
    free = reference_answer(reference, PROMPT, 12)
    expected = free[: free.index(free[4]) + 1]
    assert answer_of(decoder, stop_tokens=[free[4]], ignore_eos=ignore_eos) == (expected, "stop")


@pytest.mark.parametrize("min_tokens", [2, 3, 7])
def test_min_tokens_gives_the_answer_of_transformers_min_new_tokens(reference, decoder, min_tokens):
    free = reference_answer(reference, PROMPT, 12)
    ends = [free[2], free[3]]
    generated = reference.generate(
        torch.tensor([PROMPT]), max_new_tokens=12, min_new_tokens=min_tokens, eos_token_id=ends
    )
    answer, _ = answer_of(decoder, {ends[0]}, stop_tokens=[ends[1]], min_tokens=min_tokens)
    assert answer == generated[0, len(PROMPT) :].tolist()
    assert (len(answer) == 3) == (min_tokens == 2)


def test_an_answer_may_end_early_if_its_grammar_leaves_nothing_else():
    logits = torch.tensor([-torch.inf, 1.0, -torch.inf])
    rule_out(logits, [1])
    assert logits.tolist() == [-torch.inf, 1.0, -torch.inf]


def test_a_stop_token_that_the_model_lacks_is_refused(decoder):
    engine = Engine(decoder)
    engine.start(0, generation(PROMPT, stop_tokens=[decoder.vocabulary]))
    assert engine.failure(0).param == "stop_token_ids"
