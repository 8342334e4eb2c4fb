"""The seeds and temperatures that generations are sampled with."""

import hashlib
import secrets

_GREEDY_BELOW = 1e-5  # dividing by less overflows the logits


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
