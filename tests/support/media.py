"""Real photos and speech, from a folder beside the checkout."""

import re
from pathlib import Path

import pytest

MEDIA = Path(__file__).parents[3] / "shared" / "media"


def sample(name: str) -> Path:
    if not (MEDIA / name).is_file():
        pytest.skip(f"../shared/media/{name} is not there")
    return MEDIA / name


def word_error_rate(text, truth):
    heard, said = (re.findall(r"[a-z']+", it.lower()) for it in (text, truth))
    row = list(range(len(heard) + 1))
    for word in said:
        above, row = row, [row[0] + 1]
        for at, guess in enumerate(heard):
            row.append(min(above[at] + (guess != word), above[at + 1] + 1, row[at] + 1))
    return row[-1] / len(said)
