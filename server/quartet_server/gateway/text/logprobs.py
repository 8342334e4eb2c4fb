"""An answer's log-probabilities, in OpenAI's shape. Their bytes join to the answer's text."""

from typing import Any

from quartet_server.gateway.text.tokenizer import ChatTokenizer
from quartet_server.wire.messages import Logprobs

LEAST = -9999.0  # JSON has no infinity

Score = dict[str, Any]


class Scores:
    """Keeps each token's score until its text can be sent."""

    def __init__(self, vocabulary: ChatTokenizer, first: bool = True) -> None:
        self._vocabulary = vocabulary
        self._pending: list[tuple[bytes, Logprobs]] = []
        self._first = first

    def push(self, token: int, logprobs: Logprobs) -> None:
        if self._vocabulary.has_text(token):
            self._pending.append((self._vocabulary.token_bytes(token, first=self._first), logprobs))
            self._first = False

    def take(self, cut: int = 0) -> list[Score]:
        """All that are pending, less the last `cut` bytes."""
        room, scores = sum(len(data) for data, _ in self._pending) - cut, []
        for data, logprobs in self._pending:
            if room > 0 or not cut:
                top = [_score(self._vocabulary.token_bytes(token), value) for token, value in logprobs.top]
                scores.append(_score(data[:room], logprobs.chosen) | {"top_logprobs": top})
            room -= len(data)
        self._pending = []
        return scores


def _score(data: bytes, logprob: float) -> Score:
    return {"token": data.decode(errors="replace"), "logprob": max(logprob, LEAST), "bytes": list(data)}
