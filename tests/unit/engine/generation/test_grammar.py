"""Grammars in the engine: their answers are llguidance's own, and a costly one holds up nobody else."""

import json
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from quartet_server.engine.generation import grammar_cache
from quartet_server.engine.generation.grammar import GrammarCompiler
from quartet_server.engine.generation.grammar_cache import ALL_GRAMMARS_BYTES, IDLE_GRAMMARS_BYTES, grammars_to_close
from quartet_server.engine.generation.sampler import TokenSampler
from quartet_server.runtime.sandbox import Sandbox
from quartet_server.wire.messages import Failure, Tokens
from tests.support import schemas
from tests.support.engine import TINY, Engine, generation, random_prompt, reference_answer

pytestmark = pytest.mark.timeout(120)

END = 0
PROMPT = random_prompt(9)
LETTERS = "start: /[ab]{24}/"


def tokenizer_json():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())[: TINY["vocab_size"] - 1]
    tokenizer = Tokenizer(models.BPE({text: number for number, text in enumerate(["<end>", *letters])}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer.to_str()


class GrammarEngine(Engine):
    """An engine that, like a rank's loop, sleeps until a mask wakes it."""

    def __init__(self, decoder, grammars, **options):
        compiler, self._woken = grammars
        super().__init__(decoder, sampler=TokenSampler(decoder, {END}, compiler), **options)

    def finish(self, *request_ids):
        while not all(map(self._has_ended, request_ids)):
            self._woken.clear()
            if not self.step():
                assert self._woken.wait(60)

    def _has_ended(self, request_id):
        events = self.events[request_id]
        return any(isinstance(event, Failure) or (isinstance(event, Tokens) and event.finish) for event in events)


@pytest.fixture(scope="module")
def grammars():
    woken = threading.Event()
    return GrammarCompiler(tokenizer_json, TINY["vocab_size"], {END}, woken.set), woken


@pytest.fixture
def calls(monkeypatch):
    """The requests that sandboxes have been sent."""
    requests = []
    call = Sandbox.call
    monkeypatch.setattr(Sandbox, "call", lambda *arguments: requests.append(arguments[1]) or call(*arguments))
    return requests


@torch.inference_mode()
def constrained_answer(reference, prompt, grammar):
    """transformers' greedy answer, under masks that llguidance computes in this process."""
    matcher = LLMatcher(LLTokenizer(tokenizer_json(), eos_token=END), grammar)
    answer = []
    while answer[-1:] != [END]:
        allowed = torch.tensor(list(matcher.compute_logit_bias()), dtype=torch.bool)
        logits = reference(torch.tensor([prompt + answer])).logits[0, -1]
        answer.append(int(logits.masked_fill(~allowed, -torch.inf).argmax()))
        matcher.consume_token(answer[-1])
    return answer


@pytest.mark.parametrize("masks_are_late", [False, True])
@pytest.mark.parametrize("mode", ["plain", "speculation", "overlap"])
def test_answers_are_those_of_masking_in_place(decoder, reference, grammars, monkeypatch, mode, masks_are_late):
    if masks_are_late:
        monkeypatch.setattr(grammar_cache, "SLOW_MASK_SECONDS", 0)
    decoder.backend.asynchronous = mode == "overlap"
    engine = GrammarEngine(decoder, grammars, prompt_lookup=mode == "speculation")
    expected = constrained_answer(reference, PROMPT, LETTERS)
    engine.start("new", generation(PROMPT, 40, grammar=LETTERS))
    engine.start("resumed", generation(PROMPT, 40, grammar=LETTERS, generated=expected[:7]))
    engine.start("free", generation(PROMPT, 6))
    engine.finish("new", "resumed", "free")
    assert engine.answer("new") == expected
    assert engine.answer("resumed") == expected[7:]
    assert engine.answer("free") == reference_answer(reference, PROMPT)


def test_a_grammar_is_compiled_once_for_its_choices_and_for_later_requests(decoder, grammars, calls):
    engine = GrammarEngine(decoder, grammars)
    for request_ids in (range(16), [16]):
        for request_id in request_ids:
            engine.start(request_id, generation(PROMPT, 8, grammar='start: "once"'))
        engine.finish(*request_ids)
    assert [len(engine.answer(request_id)) for request_id in range(17)] == [5] * 17
    assert [request for request in calls if request[0] == "compile"] == [["compile", 'start: "once"']]


@pytest.mark.parametrize("schema", [schemas.anchor_chain(2000), schemas.BILLION_LETTERS], ids=["crash", "no end"])
def test_a_grammar_that_ends_its_compiler_fails_alone(decoder, reference, grammars, schema):
    engine = GrammarEngine(decoder, grammars)
    engine.start("bad", generation(PROMPT, 40, grammar=f"start: %json {json.dumps(schema)}"))
    engine.start("good", generation(PROMPT, 40, grammar=LETTERS))
    engine.finish("bad", "good")
    assert engine.failure("bad").status == 400
    assert "more than the limit" in engine.failure("bad").message
    assert engine.answer("good") == constrained_answer(reference, PROMPT, LETTERS)


def test_others_finish_while_a_grammar_compiles_and_the_compiling_ends_with_its_request(
    decoder, reference, grammars, monkeypatch
):
    began = threading.Event()
    ended = threading.Event()
    call = Sandbox.call

    def never_finish_heavy_calls(sandbox, request, allowance):
        if allowance is grammar_cache.HEAVY_COMPILE:
            connection = sandbox.start()
            began.set()
            connection.recv(1)  # nothing was asked, so this returns only when the process ends
            ended.set()
        return call(sandbox, request, allowance)

    monkeypatch.setattr(Sandbox, "call", never_finish_heavy_calls)
    engine = GrammarEngine(decoder, grammars)
    engine.start("heavy", generation(PROMPT, 40, grammar=f"start: %json {json.dumps(schemas.anchor_chain(2001))}"))
    engine.step()
    assert began.wait(60)
    engine.start("small", generation(PROMPT, 40, grammar="start: /[xy]{5}/"))
    engine.finish("small")
    assert engine.answer("small") == constrained_answer(reference, PROMPT, "start: /[xy]{5}/")
    assert not ended.is_set()
    engine.generator.cancel("heavy")
    assert ended.wait(60)


SIZES = st.lists(st.integers(1, 128).map(lambda mebibytes: mebibytes << 20), max_size=8)


@given(SIZES, SIZES)
def test_the_grammars_that_stay_are_within_the_bounds_and_those_in_use_go_last(idle_sizes, used_sizes):
    idle = {f"idle {number}": size for number, size in enumerate(idle_sizes)}
    in_use = {f"used {number}": size for number, size in enumerate(used_sizes)}
    closed = set(grammars_to_close(idle, in_use))
    idle_bytes = sum(idle[name] for name in idle.keys() - closed)
    assert idle_bytes <= IDLE_GRAMMARS_BYTES
    assert idle_bytes + sum(in_use[name] for name in in_use.keys() - closed) <= ALL_GRAMMARS_BYTES
    assert bool(closed & in_use.keys()) == (sum(used_sizes) > ALL_GRAMMARS_BYTES)
