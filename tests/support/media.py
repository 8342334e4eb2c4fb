"""Real photos and speech, from a folder beside the checkout."""

from pathlib import Path

import pytest

MEDIA = Path(__file__).parents[3] / "shared" / "media"


def sample(name: str) -> Path:
    if not (MEDIA / name).is_file():
        pytest.skip(f"../shared/media/{name} is not there")
    return MEDIA / name
