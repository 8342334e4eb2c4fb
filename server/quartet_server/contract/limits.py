"""The most that requests may ask for. docs/api.md states them."""

MAX_BODY_BYTES = 64 << 20
MAX_JSON_DEPTH = 64
MAX_MEDIA_ITEMS = 32
MAX_IMAGE_PIXELS = 128_000_000
MAX_AUDIO_SECONDS = 1800
MAX_SCORE_INPUTS = 4096
MAX_SCORE_TOKENS = 500_000

MAX_OPEN_REQUESTS = 4096
MAX_OPEN_BYTES = 1 << 30
"""The bodies of all requests that one gateway has open."""
MAX_QUEUE_SECONDS = 300
