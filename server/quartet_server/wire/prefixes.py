"""Where a prompt's media lies, and hashes of its prefixes that cover that media's content."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence

from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Generation


def media_rows(generation: Generation) -> list[list[int]]:
    """The positions in the prompt that the embedding rows of each of the generation's media fill.

    Media with the same placeholder token take that token's positions in order.
    """
    positions: dict[int | None, list[int]] = {media.token: [] for media in generation.media if media.token is not None}
    if positions:
        for position, token in enumerate(generation.prompt):
            if token in positions:
                positions[token].append(position)
    for placeholder, places in positions.items():
        rows = sum(media.rows for media in generation.media if media.token == placeholder)
        if len(places) != rows:
            message = f"The prompt has places for {len(places)} embedding rows, and its media has {rows}."
            raise ServingError(400, message)
    filled = []
    for media in generation.media:
        unfilled = positions.get(media.token, [])
        filled.append(unfilled[: media.rows])
        del unfilled[: media.rows]
    return filled


def media_starts(generation: Generation, rows: Sequence[Sequence[int]]) -> dict[int, str]:
    """The key of each of the media, by the position of its first row. `rows` is what `media_rows` returned.

    The cache's salt and the adapter count as a key at the first position, and so change every digest.
    """
    starts = {places[0]: media.key for media, places in zip(generation.media, rows, strict=True) if places}
    if generation.cache_salt:
        starts[0] = f"salt {generation.cache_salt} {starts.get(0, '')}"
    if generation.adapter:
        starts[0] = f"adapter {generation.adapter} {starts.get(0, '')}"
    return starts


def extend_digests(digests: list[bytes], tokens: Sequence[int], starts: Mapping[int, str], block: int) -> None:
    """Appends a digest for each whole block of tokens that has none yet.

    A digest covers all blocks up to its own, and the keys of the media that start in them, since placeholder tokens
    are the same for every file.
    """
    for start in range(len(digests) * block, len(tokens) - block + 1, block):
        digest = hashlib.blake2b(digests[-1] if digests else b"", digest_size=16)
        digest.update(array("q", tokens[start : start + block]))
        for position, key in starts.items():
            if start <= position < start + block:
                digest.update(f"{position}:{key};".encode())
        digests.append(digest.digest())
