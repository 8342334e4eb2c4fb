"""Cache-aware routing: sending work to where it was done before.

The gateway chooses among pods this way, and a pod among its data-parallel replicas.
"""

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
MOST_REQUESTS = 4  # no prefix is worth more, or all who share a long system prompt would crowd into one pod
MOST_HASHES = 16_384  # that one index remembers


@dataclass(frozen=True)
class PrefixHashes:
    """Names for what a request leaves in a cache: a hash for each block of its prompt, or one for its file."""

    digests: Sequence[bytes] = ()
    worth: float = 0.0
    """What a hit on one hash is worth, counted in requests of load."""
    most: float = 0.0
    """The most that all hits together are worth."""

    @classmethod
    def of_prompt(cls, generation: Generation) -> Self:
        """The hashes of a generation's tokens so far, which cover the content of its media too."""
        if not generation.cache:
            return cls()
        # The fingerprint stands for a first block, so that models share no hash. All else moves along by one block.
        digests = [generation.fingerprint.encode()]
        starts = {start + BLOCK_TOKENS: key for start, key in media_starts(generation, media_rows(generation)).items()}
        extend_digests(digests, [0] * BLOCK_TOKENS + generation.prompt + generation.generated, starts, BLOCK_TOKENS)
        return cls(digests[1:], BLOCK_TOKENS / TOKENS_PER_REQUEST, MOST_REQUESTS)

    @classmethod
    def of_file(cls, request: Encode) -> Self:
        """The hash of a file to encode. A hit outweighs any load, since a repeat costs the pod that has it nothing."""
        return cls([content_digest(request)], math.inf, math.inf) if request.cache else cls()


def content_digest(request: Encode) -> bytes:
    """A hash of the file and of all the options that decide its embeddings. The model's name is not among them."""
    digest = hashlib.sha256(repr(replace(request, model="", data=b"")).encode())
    digest.update(request.data)
    return digest.digest()


class AffinityIndex:
    """The prefix hashes lately sent to one pod or replica. It may have dropped them since, which costs only time."""

    def __init__(self) -> None:
        self._seen: OrderedDict[bytes, None] = OrderedDict()

    def note(self, hashes: PrefixHashes) -> None:
        """Records that work with these hashes was sent here."""
        for digest in reversed(hashes.digests):  # so that a prefix outlasts what follows it
            self._seen[digest] = None
            self._seen.move_to_end(digest)
        while len(self._seen) > MOST_HASHES:
            self._seen.popitem(last=False)

    def cost(self, load: int, hashes: PrefixHashes) -> tuple[float, int]:
        """The cost of sending work here: the load, less what the cached prefix is worth. The lowest should get it.

        Between equal costs, the longer prefix wins.
        """
        hits = 0
        for digest in hashes.digests:
            if digest not in self._seen:
                break
            hits += 1
        discount = min(hits * hashes.worth, hashes.most) if hits else 0  # zero times an infinite worth is not a number
        return load - discount, -hits
