"""Tells whether a window's text loops, and where the loop begins.

Whisper's authors take text that compresses too well for a loop. People repeat themselves too, and their words must be
kept. Two things tell them apart: the model was sure of a real phrase the first time, and a real one takes time to say.
"""

import operator
import zlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean

Decode = Callable[[Sequence[int]], str]

MAX_COMPRESSION_RATIO = 2.4
_TAIL_TOKENS = (48, 96, 192)  # good text before a loop would hide it for long, so these endings are tried on their own
_LEAST_SURE_LOGPROB = -0.6
_MOST_CHARACTERS_PER_SECOND = 25  # quick English has 20
_PHRASE_TOKENS = 3
_STAMMER_ROUNDS = 4
_MOST_STAMMER_TOKENS = 16  # so many rounds of a longer phrase compress too well


def repeated_tokens(tokens: Sequence[int], decode: Decode) -> int:
    """Returns the length of the shortest ending that compresses too well, or 0."""
    lengths = [*(length for length in _TAIL_TOKENS if length < len(tokens)), len(tokens)]
    return next((length for length in lengths if _compresses_too_well(decode(tokens[-length:]))), 0)


def stammers(tokens: Sequence[int]) -> bool:
    """Tells whether any phrase comes four times in a row, which a short one can do without compressing too well."""
    for period in range(1, _MOST_STAMMER_TOKENS + 1):
        is_repeat = bytes(map(operator.eq, tokens, tokens[period:]))
        if b"\1" * (period * (_STAMMER_ROUNDS - 1)) in is_repeat:
            return True
    return False


def may_be_spoken(tokens: Sequence[int], logprobs: Sequence[float], repeated: int, text: str, seconds: float) -> bool:
    """Tells whether a text whose last `repeated` tokens compress too well may be what was said in that time."""
    if len(text) > _MOST_CHARACTERS_PER_SECOND * seconds:
        return False
    first_logprobs: dict[tuple[int, int], float] = {}
    for pair, logprob in zip(pairwise([-1, *tokens]), logprobs, strict=True):
        first_logprobs.setdefault(pair, logprob)
    repeated_pairs = set(pairwise([-1, *tokens][-repeated - 1 :]))
    return fmean(first_logprobs[pair] for pair in repeated_pairs) >= _LEAST_SURE_LOGPROB


def length_before_loop(tokens: Sequence[int], decode: Decode) -> int:
    """Returns how many tokens to keep, so that they end with the first round of the loop."""
    phrases = [tuple(tokens[start : start + _PHRASE_TOKENS]) for start in range(len(tokens) - _PHRASE_TOKENS + 1)]
    length = len(tokens)
    for start in reversed(range(len(phrases))):
        if phrases.index(phrases[start]) == start and not repeated_tokens(tokens[:length], decode):
            break
        length = start
    return length


def _compresses_too_well(text: str) -> bool:
    """Each character counts as one byte. In UTF-8, any text in Thai or Tamil would come near the limit."""
    data = bytes(ord(character) & 0xFF for character in text.strip())
    return len(data) > MAX_COMPRESSION_RATIO * len(zlib.compress(data))
