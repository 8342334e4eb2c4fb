from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_server.gateway.text.detokenizer import AnswerText
from quartet_server.gateway.text.tokenizer import ModelTokenizer
from tests.unit.gateway.tokenizers_for_tests import byte_level, sentence_piece

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
LETTERS = "ab c\n日本é🙂"


@pytest.fixture(scope="module", params=[byte_level, sentence_piece])
def pair(request):
    """The library's tokenizer, as the reference, and the gateway's."""
    tokenizer = request.param()
    return tokenizer, ModelTokenizer(tokenizer.to_str())


@cache
def outputs(tokenizer):
    """Returns a strategy for real text, among stray bytes, special tokens and ids beyond the vocabulary."""
    size = tokenizer.get_vocab_size()
    text = st.text(LETTERS, max_size=6).map(lambda text: tokenizer.encode(text).ids)
    stray = st.lists(st.integers(0, size) | st.integers(size - 12, size + 1), max_size=3)
    return st.lists(text | stray, max_size=8).map(lambda runs: [token for run in runs for token in run])


def streamed(model_tokenizer, ids, stops=()):
    """Returns the text, the number of tokens that it took, and whether a stop string ended it."""
    answer = AnswerText(model_tokenizer, stops)
    deltas = []
    for token in ids:
        deltas.append(answer.push(token))
        if answer.stopped:
            break
    return "".join(deltas) + answer.rest(), len(deltas), answer.stopped


def by_decoding_every_prefix(tokenizer, ids, stops):
    for count in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[:count])
        for start in range(len(text)):
            if text.startswith(tuple(stops), start):
                return text[:start], count, True
    return tokenizer.decode(ids), len(ids), False


@seeded
@given(st.data())
def test_streamed_text_equals_the_whole_decoded_at_once(pair, data):
    tokenizer, model_tokenizer = pair
    ids = data.draw(outputs(tokenizer))
    assert streamed(model_tokenizer, ids) == (tokenizer.decode(ids, skip_special_tokens=True), len(ids), False)


@seeded
@given(st.data(), st.lists(st.text(LETTERS + "\ufffd", min_size=1, max_size=3), max_size=3))
def test_a_stop_ends_the_text_at_the_token_that_completes_it(pair, data, stops):
    tokenizer, model_tokenizer = pair
    ids = data.draw(outputs(tokenizer))
    text = tokenizer.decode(ids)
    if text:  # random stops seldom occur, so add one that does, or nearly does
        start = data.draw(st.integers(0, len(text) - 1))
        stops = [*stops, text[start : start + data.draw(st.integers(1, 6))] + data.draw(st.sampled_from(["", "b"]))]
    assert streamed(model_tokenizer, ids, stops) == by_decoding_every_prefix(tokenizer, ids, stops)


def test_a_long_run_of_bytes_is_given_out_as_it_goes(pair):
    tokenizer, model_tokenizer = pair
    emoji = tokenizer.encode("🦆" * 200).ids
    assert streamed(model_tokenizer, emoji) == ("🦆" * 200, len(emoji), False)
    stray = [tokenizer.encode("🦆").ids[-1]] * 1000
    answer = AnswerText(model_tokenizer, [])
    given_out = "".join(map(answer.push, stray))
    assert len(given_out) > 700
    assert given_out + answer.rest() == tokenizer.decode(stray)


def test_only_what_may_begin_a_stop_is_held_back():
    tokenizer = byte_level()
    answer = AnswerText(ModelTokenizer(tokenizer.to_str()), ["xyz", ""])
    assert [answer.push(tokenizer.token_to_id(letter)) for letter in "axyxqx"] == ["a", "", "", "xy", "xq", ""]
    assert answer.rest() == "x"
