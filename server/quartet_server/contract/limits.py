"""The most that requests may ask for. docs/limits.md states them."""

from pydantic import BaseModel, ConfigDict

MAX_SCORE_INPUTS = 4096
MAX_SCORE_TOKENS = 500_000

MAX_OPEN_REQUESTS = 4096
MAX_QUEUE_SECONDS = 300
"""The longest that a request waits for room in a gateway, or in a worker for its model to load or for its turn."""


class Limits(BaseModel):
    """The limits that a user can set. The resource's `gateway.limits` describes each one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    body_bytes: int = 64 << 20
    json_depth: int = 64
    media_items: int = 32
    image_pixels: int = 128_000_000
    video_frames: int = 256
    video_megapixels: int = 50_000
    audio_seconds: int = 1800
    transcription_seconds: int = 4 * 3600
    schema_bytes: int = 256 << 10
    speech_characters: int = 16_384
    choices: int = 128
    fetch_seconds: int = 10
    fetch_redirects: int = 3
    session_seconds: int = 3600
    session_idle_seconds: int = 900


DEFAULT_LIMITS = Limits()
