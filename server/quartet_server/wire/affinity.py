"""Sending work to where it was done before. The gateway chooses among pods this way, and a pod among its groups."""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from quartet_server.wire.messages import Encode, Generation
from quartet_server.wire.prefixes import extend_digests, media_rows, media_starts

BLOCK_TOKENS = 64
TOKENS_PER_REQUEST = 256  # a cached prefix this long is worth queueing behind one more request
MOST_REQUESTS = 4  # or all who share a long system prompt would crowd into one pod
MOST_MARKS = 16_384


@dataclass(frozen=True)
class PrefixHashes:
    """What a piece of work leaves in a cache."""

    digests: Sequence[bytes] = ()
    worth: float = 0.0
    """Of finding one of them, counted in requests of load."""
    most: float = 0.0

    @classmethod
    def of_prompt(cls, generation: Generation) -> Self:
        if not generation.cache:
            return cls()
        digests = [generation.fingerprint.encode()]  # stands for a first block, so that models share no digest
        starts = {at + BLOCK_TOKENS: key for at, key in media_starts(generation, media_rows(generation)).items()}
        extend_digests(digests, [0] * BLOCK_TOKENS + generation.prompt + generation.generated, starts, BLOCK_TOKENS)
        return cls(digests[1:], BLOCK_TOKENS / TOKENS_PER_REQUEST, MOST_REQUESTS)

    @classmethod
    def of_file(cls, request: Encode) -> Self:
        """A repeat costs the pod that has it nothing, however busy that pod is."""
        return cls([content_digest(request)], math.inf, math.inf) if request.cache else cls()


def content_digest(request: Encode) -> bytes:
    digest = hashlib.sha256(repr(replace(request, model="", data=b"")).encode())
    digest.update(request.data)
    return digest.digest()


class AffinityIndex:
    """The marks that were sent to one place lately. It may have dropped them since, which costs only time."""

    def __init__(self) -> None:
        self._seen: OrderedDict[bytes, None] = OrderedDict()

    def note(self, marks: PrefixHashes) -> None:
        for digest in reversed(marks.digests):  # so that a prefix outlasts what follows it
            self._seen[digest] = None
            self._seen.move_to_end(digest)
        while len(self._seen) > MOST_MARKS:
            self._seen.popitem(last=False)

    def cost(self, load: int, marks: PrefixHashes) -> tuple[float, int]:
        """The place with the least should get the work."""
        found = next((at for at, digest in enumerate(marks.digests) if digest not in self._seen), len(marks.digests))
        return load - (min(found * marks.worth, marks.most) if found else 0), -found
