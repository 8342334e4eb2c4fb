import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.gateway.pipelines.sentences import SentenceSplitter, sentences_of, utterances_of

FRAGMENTS = ["Go", "on", "Dr", "3", ".", "!", '"', ",", " ", "\n", "。", "猫"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=40).map("".join)


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        (
            'Dr. Lee paid 3.50. "Why?" she asked. So did I. Fine!',
            ["Dr. Lee paid 3.50.", '"Why?" she asked.', "So did I.", "Fine!"],
        ),
        ("1. Boil water\n2. Add tea\n\n---\n", ["1. Boil water", "2. Add tea"]),
        ("Ask Prof. Wu" + "." * 9000 + "\n" * 9000, ["Ask Prof. Wu" + "." * 9000]),
        ("Try AProf. Then go.", ["Try AProf.", "Then go."]),
        ("猫です。犬です。", ["猫です。", "犬です。"]),
    ],
)
def test_a_text_is_cut_where_a_reader_would_pause(text, sentences):
    assert sentences_of(text) == sentences


@given(TEXTS, st.integers(1, 5))
def test_sentences_are_the_same_however_the_text_arrives(text, size):
    splitter = SentenceSplitter()
    deltas = [text[start : start + size] for start in range(0, len(text), size)]
    sentences = [sentence for delta in deltas for sentence in splitter.push(delta)]
    assert sentences + splitter.rest() == sentences_of(text)


@given(TEXTS, st.integers(1, 30), st.booleans())
def test_utterances_fit_and_lose_no_letter(text, max_length, join):
    utterances = utterances_of(sentences_of(text), lambda utterance: len(utterance) <= max_length, join)
    assert all(0 < len(utterance) <= max_length for utterance in utterances)
    assert list(filter(str.isalnum, "".join(utterances))) == list(filter(str.isalnum, text))
