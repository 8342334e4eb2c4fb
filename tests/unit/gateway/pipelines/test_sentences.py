import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.gateway.pipelines.sentences import Sentences, pieces_of, sentences_of

TEXTS = st.lists(st.sampled_from(["Go", "on", "Dr", "3", ".", "!", '"', ",", " ", "\n", "。", "猫"]), max_size=40).map(
    "".join
)


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        (
            'Dr. Lee paid 3.50. "Why?" she asked. So did I. Fine!',
            ["Dr. Lee paid 3.50.", '"Why?" she asked.', "So did I.", "Fine!"],
        ),
        ("1. Boil water\n2. Add tea\n\n---\n", ["1. Boil water", "2. Add tea"]),
        ("猫です。犬です。", ["猫です。", "犬です。"]),
    ],
)
def test_a_text_is_cut_where_a_reader_would_pause(text, sentences):
    assert sentences_of(text) == sentences


@given(TEXTS, st.integers(1, 5))
def test_sentences_are_the_same_however_the_text_arrives(text, size):
    reader = Sentences()
    found = [it for at in range(0, len(text), size) for it in reader.push(text[at : at + size])]
    assert found + reader.rest() == sentences_of(text)


@given(TEXTS, st.integers(1, 30), st.booleans())
def test_pieces_fit_and_lose_no_letter(text, most, join):
    pieces = pieces_of(sentences_of(text), lambda piece: len(piece) <= most, join)
    assert all(0 < len(piece) <= most for piece in pieces)
    assert list(filter(str.isalnum, "".join(pieces))) == list(filter(str.isalnum, text))
