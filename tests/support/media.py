"""Real photos and speech, from a folder beside the checkout."""

import re
from pathlib import Path

import pytest

MEDIA = Path(__file__).parents[3] / "shared" / "media"


def sample(name: str) -> Path:
    """Returns the path of a file, or skips the test if the file is not there."""
    if not (MEDIA / name).is_file():
        pytest.skip(f"../shared/media/{name} is not there")
    return MEDIA / name


def _words(text):
    return re.findall(r"[a-z']+", text.lower())


def word_error_rate(text, truth):
    """Returns the edit distance in words, as a share of the true words. Case and punctuation are ignored."""
    heard = _words(text)
    said = _words(truth)
    distances = list(range(len(heard) + 1))  # from the true words so far to each prefix of `heard`
    for said_word in said:
        previous = distances
        distances = [previous[0] + 1]
        for index, heard_word in enumerate(heard):
            substitution = previous[index] + (heard_word != said_word)
            distances.append(min(substitution, previous[index + 1] + 1, distances[index] + 1))
    return distances[-1] / len(said)
