"""What one request has used, of the things that its caller is charged for."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

TokenKind = Literal["prompt", "completion", "cached"]
"""The cached tokens are some of the prompt's."""


@dataclass
class UsageAccount:
    """The numbers are those of the response's `usage`, or what they had come to when it broke off."""

    tokens: Counter[TokenKind] = field(default_factory=Counter)
    audio_seconds: int = 0

    def add_tokens(self, prompt: int, completion: int = 0, cached: int = 0) -> None:
        self.tokens["prompt"] += prompt
        self.tokens["completion"] += completion
        self.tokens["cached"] += cached

    @property
    def total_tokens(self) -> int:
        return self.tokens["prompt"] + self.tokens["completion"]
