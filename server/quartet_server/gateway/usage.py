"""What one request has used, of the things that its caller is charged for."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

TokenKind = Literal["prompt", "completion", "cached"]
"""The cached tokens are some of the prompt's."""


class TokenCounts(NamedTuple):
    prompt: int
    completion: int = 0
    cached: int = 0

    def by_kind(self) -> dict[TokenKind, int]:
        return {"prompt": self.prompt, "completion": self.completion, "cached": self.cached}


@dataclass
class UsageAccount:
    """The numbers are those of the response's `usage`, or what they had come to when it broke off."""

    tokens: Counter[TokenKind] = field(default_factory=Counter)
    audio_seconds: int = 0
    _under_way: list[Callable[[], TokenCounts | None]] = field(default_factory=list)

    def add_tokens(self, prompt: int, completion: int = 0, cached: int = 0) -> None:
        self.tokens.update(TokenCounts(prompt, completion, cached).by_kind())

    @contextmanager
    def counting(self, count: Callable[[], TokenCounts | None]) -> Iterator[None]:
        """Adds what `count` gives when the block is left, however that happens. It gives None before work has begun."""
        self._under_way.append(count)
        try:
            yield
        finally:
            if count in self._under_way:
                self._under_way.remove(count)
                counts = count()
                if counts:
                    self.add_tokens(*counts)

    def waive(self) -> None:
        """Forgets the work so far, which was begun ahead of a refusal, or was lost and is now done again."""
        self.audio_seconds = 0
        self.tokens.clear()
        self._under_way.clear()

    def tokens_so_far(self) -> Counter[TokenKind]:
        """Returns `tokens`, with those of the work that is still being counted."""
        tokens = self.tokens.copy()
        for counts in filter(None, (count() for count in self._under_way)):
            tokens.update(counts.by_kind())
        return tokens

    @property
    def total_tokens(self) -> int:
        return self.tokens["prompt"] + self.tokens["completion"]
