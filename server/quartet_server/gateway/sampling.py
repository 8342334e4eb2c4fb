"""The seeds and temperatures that generations are sampled with."""

import hashlib
import secrets
from collections.abc import Set

_GREEDY_BELOW = 1e-5  # dividing by less overflows the logits
_RECOMMENDABLE = frozenset({"temperature", "top_p", "top_k", "min_p", "repetition_penalty"})


def unsaid_options(given_fields: Set[str], top_p: float) -> frozenset[str]:
    """Returns the options of sampling that a request leaves to its model. A `top_p` of 0 says that it is greedy."""
    unsaid = _RECOMMENDABLE - given_fields
    return unsaid - {"temperature"} if top_p == 0 else unsaid


def usable_temperature(temperature: float) -> float:
    """Rounds a temperature that is too small to divide by down to greedy decoding."""
    return 0.0 if temperature < _GREEDY_BELOW else temperature


def random_seed() -> int:
    return secrets.randbits(63)


def derived_seed(seed: int, number: int) -> int:
    """Returns the seed for one of a request's several generations. The first keeps the request's own."""
    if number == 0:
        return seed
    digest = hashlib.blake2b(f"{seed % 2**64}/{number}".encode(), digest_size=8).digest()
    return int.from_bytes(digest)
