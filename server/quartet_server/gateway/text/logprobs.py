"""The log-probabilities of an answer or a prompt. The bytes of the tokens that have text join to its text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import msgspec

from quartet_server.gateway.text.tokenizer import ModelTokenizer
from quartet_server.wire import prompt_logprobs
from quartet_server.wire.messages import Logprobs


class TokenLogprob(NamedTuple):
    """One token of an answer, with its log-probability."""

    data: bytes
    """The token's text in UTF-8, which may begin or end inside a character."""
    logprob: float
    top: list[tuple[bytes, float]]
    """The likeliest tokens in its place, with theirs."""
    has_text: bool = True
    """It is False for a token that is named here, and left out of the text."""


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


@dataclass(frozen=True)
class PromptLogprobs:
    """A prompt's log-probabilities, which stay as the pod has packed them until they are read."""

    tokenizer: ModelTokenizer
    ids: Sequence[int]
    packed: bytes
    top: int

    def tokens(self) -> Iterator[tuple[bytes, bool]]:
        """Yields each token's bytes, and whether it is one that has text."""
        begins_text = True
        for token in self.ids:
            has_text = self.tokenizer.has_text(token)
            yield self.tokenizer.token_bytes(token, first=begins_text), has_text
            begins_text = begins_text and not has_text

    def chosen(self) -> Iterator[float | None]:
        """Yields each token's log-probability. The first has none, since nothing comes before it."""
        return chain([None], (row.chosen for row in prompt_logprobs.unpack(self.packed, self.top)))

    def entries(self) -> Iterator[TokenLogprob | None]:
        """As `chosen`, with the likeliest tokens."""
        rows = chain([None], prompt_logprobs.unpack(self.packed, self.top))
        for (data, has_text), row in zip(self.tokens(), rows, strict=True):
            yield None if row is None else TokenLogprob(data, row.chosen, _named(self.tokenizer, row), has_text)


def _named(tokenizer: ModelTokenizer, logprobs: Logprobs) -> list[tuple[bytes, float]]:
    return [(tokenizer.token_bytes(token), logprob) for token, logprob in logprobs.top]


class LogprobBuffer:
    """Keeps each token's log-probability until the token's text can be sent."""

    def __init__(self, tokenizer: ModelTokenizer, begins_text: bool = True) -> None:
        self._tokenizer = tokenizer
        self._pending: list[tuple[bytes, Logprobs, bool]] = []
        self._begins_text = begins_text

    def push(self, token: int, logprobs: Logprobs) -> None:
        if self._tokenizer.has_text(token):
            self._pending.append((self._tokenizer.token_bytes(token, first=self._begins_text), logprobs, True))
            self._begins_text = False

    def push_without_text(self, token: int, logprobs: Logprobs) -> None:
        self._pending.append((self._tokenizer.token_bytes(token), logprobs, False))

    def discard(self) -> None:
        """Drops all that are pending, since their text is no part of the answer."""
        self._pending = []

    def take(self, cut_bytes: int = 0) -> list[TokenLogprob]:
        """Returns all that are pending, less the last `cut_bytes` of their text, which a stop string has removed."""
        room = sum(len(data) for data, _, has_text in self._pending if has_text) - cut_bytes
        taken = []
        for data, logprobs, has_text in self._pending:
            if room > 0 or not cut_bytes:
                top = _named(self._tokenizer, logprobs)
                taken.append(TokenLogprob(data[:room] if has_text else data, logprobs.chosen, top, has_text))
            room -= len(data) if has_text else 0
        self._pending = []
        return taken
