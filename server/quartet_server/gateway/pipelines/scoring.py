"""From texts to the inputs of a model that answers in one pass."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from quartet_server.contract.limits import MAX_SCORE_INPUTS, MAX_SCORE_TOKENS
from quartet_server.gateway.text.prompts import ServedModel
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Score

_CHARACTERS_PER_TOKEN = 64  # more than any text has, so that a huge one need not be tokenised whole


@dataclass
class Inputs:
    model: ServedModel
    truncate: bool
    param: str
    ids: list[list[int]] = field(default_factory=list)
    types: list[list[int]] = field(default_factory=list)
    tokens: int = 0
    pairs: bool = False

    def request(self) -> Score:
        return Score(self.model.name, self.model.card.fingerprint, self.ids, self.types, self.pairs)

    def add(self, number: int, *texts: str) -> None:
        """One text, or a pair. Of a pair that is too long, the longer text is cut first."""
        vocabulary, context = self.model.vocabulary, self.model.card.context
        self.pairs = len(texts) == 2
        sides = [vocabulary.side(vocabulary.quote(self._bounded(number, text))) for text in texts]
        room = context - vocabulary.framing(self.pairs)
        if (length := sum(map(len, sides))) > room:
            self._may_cut(number, str(length + context - room))
            for count, side in enumerate(sorted(sides, key=len)):
                most = room // (len(sides) - count)
                # An encoding keeps what the last cut took, and framing would pair all of that with the other side's.
                side.truncate(most + 1)
                side.truncate(most)
                room -= len(side)
        self._append(*vocabulary.framed(*sides))

    def add_labelled(self, number: int, text: str, labels: Iterable[str], marks: tuple[str, str], first: bool) -> None:
        """Only the text is ever cut."""
        vocabulary = self.model.vocabulary
        listed = "".join(marks[0] + vocabulary.quote(label) for label in labels) + marks[1]
        text = vocabulary.quote(self._bounded(number, text))
        ids, _ = vocabulary.framed(side := vocabulary.side(listed + text if first else text + listed))
        if (excess := len(ids) - self.model.card.context) > 0:
            self._may_cut(number, str(len(ids)))
            if excess >= len(side) - (label_tokens := len(vocabulary.side(listed))):
                raise ServingError(
                    400, f"The labels alone take {label_tokens} tokens, and leave no room.", param="labels"
                )
            end = ids.index(side.ids[0]) + len(side) - (0 if first else label_tokens)
            del ids[end - excess : end]
        self._append(ids, [0] * len(ids))

    def _bounded(self, number: int, text: str) -> str:
        if len(text) > (most := _CHARACTERS_PER_TOKEN * self.model.card.context):
            self._may_cut(number, "far more")
        return text[:most]

    def _may_cut(self, number: int, tokens: str) -> None:
        if not self.truncate:
            message = (
                f'Model "{self.model.name}" reads {self.model.card.context} tokens, and item {number} of '
                f"`{self.param}` makes {tokens}. Shorten it, or set `truncate` to true."
            )
            raise ServingError(400, message, code="context_length_exceeded", param=self.param)

    def _append(self, ids: list[int], types: list[int]) -> None:
        self.ids.append(ids)
        self.types.append(types)
        self.tokens += len(ids)
        if len(self.ids) > MAX_SCORE_INPUTS or self.tokens > MAX_SCORE_TOKENS:
            message = f"A request may make at most {MAX_SCORE_INPUTS:,} inputs, of {MAX_SCORE_TOKENS:,} tokens in all."
            raise ServingError(400, message, code="invalid_value", param=self.param)
