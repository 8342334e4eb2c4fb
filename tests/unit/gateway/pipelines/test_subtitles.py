import pytest

from quartet_server.gateway.pipelines.subtitles import Segment, split_at_timestamps, subtitles
from quartet_server.wire.messages import TranscriptionCard

CARD = TranscriptionCard(0, None, {}, first_timestamp=100, tick=1.0)


@pytest.mark.parametrize(
    ("tokens", "spans", "resume_at"),
    [
        ([100, 1, 2, 105, 106, 3, 109], [(60, 65, [1, 2]), (66, 69, [3])], None),
        ([100, 1, 105, 105], [(60, 65, [1])], 65),
        ([100, 1, 105, 105, 2], [(60, 65, [1])], 65),
        ([102, 1, 2], [(62, 80, [1, 2])], None),
        ([100, 1, 129], [(60, 80, [1])], None),
        ([100], [], None),
    ],
)
def test_a_windows_tokens_give_its_segments_and_what_must_be_transcribed_again(tokens, spans, resume_at):
    assert split_at_timestamps(tokens, CARD, 60, 80) == (spans, resume_at)


def test_what_was_said_cannot_become_a_cue_or_a_tag():
    segments = [Segment(0, 3599.5, 3723.04, " a <b>\n\n--> &", [], 0, 0, 0, 0)]
    assert subtitles(segments, web=False) == "1\n00:59:59,500 --> 01:02:03,040\na <b> -> &\n\n"
    assert subtitles(segments, web=True) == "WEBVTT\n\n00:59:59.500 --> 01:02:03.040\na &lt;b> -> &amp;\n\n"
