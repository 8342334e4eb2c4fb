"""The input buffer and the spoken text, by themselves."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_server.gateway.pipelines.sentences import SentenceSplitter
from quartet_server.gateway.realtime.config import AudioInput, TurnDetection
from quartet_server.gateway.realtime.history import Clause, Speech
from quartet_server.gateway.realtime.input_buffer import (
    InputBuffer,
    SpeechPaused,
    SpeechResumed,
    SpeechStarted,
    SpeechStopped,
)
from tests.unit.gateway.realtime.calls import silence, tone, words_in

DETECTING = AudioInput(turn_detection=TurnDetection())


def heard_in(sound, sizes, most_seconds=100):
    buffer = InputBuffer(most_seconds)
    heard = []
    start = 0
    while start < len(sound):
        size = sizes()
        heard += buffer.append(sound[start : start + size], DETECTING)
        start += size
    return heard, buffer


@pytest.mark.parametrize("seed", range(20))
def test_turns_are_the_same_however_the_sound_is_cut_and_a_pause_announces_its_turns_recording(seed):
    rng = random.Random(seed)
    gaps = [rng.choice([0.05, 0.2, 0.4, 0.6, 2]) for _ in range(8)] + [1]
    sound = b"".join(tone("cat") + silence(gap) for gap in gaps)
    whole, buffer = heard_in(sound, lambda: len(sound))
    in_pieces, _ = heard_in(sound, lambda: rng.choice([1, 333, 960, 5000]))
    assert [each for each in in_pieces if isinstance(each, SpeechStarted | SpeechStopped)] == whole
    assert [type(each) for each in whole] == [SpeechStarted, SpeechStopped] * sum(gap > 0.5 for gap in gaps)
    for earlier, later in itertools.pairwise(in_pieces):
        if isinstance(earlier, SpeechPaused):
            assert isinstance(later, SpeechResumed) or later.recording == earlier.recording
    assert buffer.nbytes < 16_000


def test_a_click_starts_no_turn_and_an_endless_speaker_is_cut_with_no_gap():
    assert heard_in(tone("cat", 0.03) + silence(1), lambda: 960)[0] == []
    heard, _ = heard_in(tone("cat", 1.5) + tone("mat", 1.5) + silence(1), lambda: 960, most_seconds=2)
    assert [words_in(each.recording) for each in heard if isinstance(each, SpeechStopped)] == ["cat mat", "mat"]
    assert heard[2].start_ms == heard[1].end_ms


@pytest.mark.parametrize(
    ("heard_ms", "text"),
    [
        (0, ""),
        (400, "One"),
        (1000, "One two,"),
        (1500, "One two, 日本"),
        (2000, "One two, 日本語で"),
        (9000, "One two, 日本語で"),
    ],
)
def test_only_whole_words_count_as_heard(heard_ms, text):
    assert Speech([Clause(0, "One two, "), Clause(1000, "日本語で")], 2000, heard_ms).text == text


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.sampled_from(["One", " two", ", ", ". ", "\n", "1,000", "\u3001", "Dr. ", "*"]), max_size=20))
def test_clauses_join_to_the_text_and_do_not_depend_on_how_it_arrives(pieces):
    splitter, at_once = SentenceSplitter(from_first_clause=True), SentenceSplitter(from_first_clause=True)
    clauses = [clause for piece in pieces for clause in splitter.cut(piece)]
    assert "".join(clauses) + splitter.held == "".join(pieces)
    assert clauses == at_once.cut("".join(pieces))
