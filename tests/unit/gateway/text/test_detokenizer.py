from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_server.gateway.text.detokenizer import AnswerText
from quartet_server.gateway.text.tokenizer import ChatTokenizer
from tests.unit.gateway.tokenizers_for_tests import byte_level, sentence_piece

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
LETTERS = "ab c\n日本é🙂"


@pytest.fixture(scope="module", params=[byte_level, sentence_piece])
def pair(request):
    tokenizer = request.param()
    return tokenizer, ChatTokenizer(tokenizer.to_str())


@cache
def outputs(tokenizer):
    """Real text, among stray bytes, special tokens and ids beyond the vocabulary."""
    size = tokenizer.get_vocab_size()
    text = st.text(LETTERS, max_size=6).map(lambda text: tokenizer.encode(text).ids)
    stray = st.lists(st.integers(0, size) | st.integers(size - 12, size + 1), max_size=3)
    return st.lists(text | stray, max_size=8).map(lambda runs: [token for run in runs for token in run])


def streamed(vocabulary, ids, stops=()):
    answer, pieces = AnswerText(vocabulary, stops), []
    for token in ids:
        pieces.append(answer.push(token))
        if answer.stopped:
            break
    return "".join(pieces) + answer.rest(), len(pieces), answer.stopped


def by_decoding_every_prefix(tokenizer, ids, stops):
    for count in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[:count])
        for at in range(len(text)):
            if text.startswith(tuple(stops), at):
                return text[:at], count, True
    return tokenizer.decode(ids), len(ids), False


@seeded
@given(st.data())
def test_streamed_text_equals_the_whole_decoded_at_once(pair, data):
    tokenizer, vocabulary = pair
    ids = data.draw(outputs(tokenizer))
    assert streamed(vocabulary, ids) == (tokenizer.decode(ids, skip_special_tokens=True), len(ids), False)


@seeded
@given(st.data(), st.lists(st.text(LETTERS + "\ufffd", min_size=1, max_size=3), max_size=3))
def test_a_stop_ends_the_text_at_the_token_that_completes_it(pair, data, stops):
    tokenizer, vocabulary = pair
    ids = data.draw(outputs(tokenizer))
    if text := tokenizer.decode(ids):  # random stops seldom occur, so add one that does, or nearly does
        start = data.draw(st.integers(0, len(text) - 1))
        stops = [*stops, text[start : start + data.draw(st.integers(1, 6))] + data.draw(st.sampled_from(["", "b"]))]
    assert streamed(vocabulary, ids, stops) == by_decoding_every_prefix(tokenizer, ids, stops)


def test_only_what_may_begin_a_stop_is_held_back():
    tokenizer = byte_level()
    answer = AnswerText(ChatTokenizer(tokenizer.to_str()), ["xyz", ""])
    assert [answer.push(tokenizer.token_to_id(letter)) for letter in "axyxqx"] == ["a", "", "", "xy", "xq", ""]
    assert answer.rest() == "x"
