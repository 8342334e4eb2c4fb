"""An answer's log-probabilities. Their tokens' bytes join to the answer's text."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from quartet_server.gateway.text.tokenizer import ModelTokenizer
from quartet_server.wire.messages import Logprobs


class TokenLogprob(NamedTuple):
    """One token of an answer, with its log-probability."""

    data: bytes
    """The token's text in UTF-8, which may begin or end inside a character."""
    logprob: float
    top: list[tuple[bytes, float]]
    """The likeliest tokens in its place, with theirs."""


class PackedLogprobs:
    """Many tokens' log-probabilities, in a sixth of the memory that they take as objects."""

    _OVERHEAD_BYTES = 64
    _ENTRY_BYTES = 20

    def __init__(self) -> None:
        self._tokens: list[bytes] = []

    @classmethod
    def usual_bytes(cls, top_logprobs: int) -> int:
        """Returns what a token takes, with this many of the likeliest, unless their texts are unusually long."""
        return cls._OVERHEAD_BYTES + (1 + top_logprobs) * cls._ENTRY_BYTES

    def append(self, token: TokenLogprob) -> int:
        """Keeps one more, and returns the bytes that it takes."""
        self._tokens.append(_pack(token))
        return self._OVERHEAD_BYTES + len(self._tokens[-1])

    def __iter__(self) -> Iterator[TokenLogprob]:
        return map(_unpack, self._tokens)


def _pack(token: TokenLogprob) -> bytes:
    return bytes(memoryview(msgspec.msgpack.encode(token)))  # a copy, which has none of the encoder's spare room


_unpack = msgspec.msgpack.Decoder(TokenLogprob).decode


class LogprobBuffer:
    """Keeps each token's log-probability until the token's text can be sent."""

    def __init__(self, tokenizer: ModelTokenizer, begins_text: bool = True) -> None:
        self._tokenizer = tokenizer
        self._pending: list[tuple[bytes, Logprobs]] = []
        self._begins_text = begins_text

    def push(self, token: int, logprobs: Logprobs) -> None:
        if self._tokenizer.has_text(token):
            self._pending.append((self._tokenizer.token_bytes(token, first=self._begins_text), logprobs))
            self._begins_text = False

    def discard(self) -> None:
        """Drops all that are pending, since their text is no part of the answer."""
        self._pending = []

    def take(self, cut_bytes: int = 0) -> list[TokenLogprob]:
        """Returns all that are pending, less the last `cut_bytes` of their text, which a stop string has removed."""
        room = sum(len(data) for data, _ in self._pending) - cut_bytes
        taken = []
        for data, logprobs in self._pending:
            if room > 0 or not cut_bytes:
                top = [(self._tokenizer.token_bytes(token), logprob) for token, logprob in logprobs.top]
                taken.append(TokenLogprob(data[:room], logprobs.chosen, top))
            room -= len(data)
        self._pending = []
        return taken
