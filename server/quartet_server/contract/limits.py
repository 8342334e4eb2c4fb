"""The most that one request may ask for. docs/api.md states them."""

MAX_BODY_BYTES = 64 << 20
MAX_JSON_DEPTH = 64
MAX_MEDIA_ITEMS = 32
MAX_IMAGE_PIXELS = 128_000_000
MAX_AUDIO_SECONDS = 1800
