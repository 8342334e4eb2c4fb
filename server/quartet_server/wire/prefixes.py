"""Where a prompt's media lies, and names for its prefixes that cover that media's content."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence

from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Generation


def media_rows(generation: Generation) -> list[list[int]]:
    """For each of its media, the places in the prompt that its rows fill. Items with one token take turns, in order."""
    places: dict[int | None, list[int]] = {ref.token: [] for ref in generation.media if ref.token is not None}
    for index, token in enumerate(generation.prompt if places else ()):
        if token in places:
            places[token].append(index)
    for marker, found in places.items():
        if len(found) != (rows := sum(ref.rows for ref in generation.media if ref.token == marker)):
            raise ServingError(400, f"The prompt has places for {len(found)} embedding rows, and its media has {rows}.")
    taken = []
    for ref in generation.media:
        left = places.get(ref.token, [])
        taken.append(left[: ref.rows])
        del left[: ref.rows]
    return taken


def media_starts(generation: Generation, rows: Sequence[Sequence[int]]) -> dict[int, str]:
    return {places[0]: ref.key for ref, places in zip(generation.media, rows, strict=True) if places}


def extend_digests(digests: list[bytes], tokens: Sequence[int], starts: Mapping[int, str], block: int) -> None:
    """Adds one for each whole block of tokens that has none yet. A digest covers all blocks up to its own."""
    for start in range(len(digests) * block, len(tokens) - block + 1, block):
        digest = hashlib.blake2b(digests[-1] if digests else b"", digest_size=16)
        digest.update(array("q", tokens[start : start + block]))
        for place, key in starts.items():
            if start <= place < start + block:
                digest.update(f"{place}:{key};".encode())
        digests.append(digest.digest())
