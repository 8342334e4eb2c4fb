"""From texts to the outputs of a model that answers in one pass: embeddings, or a classifier's logits."""

import asyncio
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from quartet_server.contract.limits import MAX_SCORE_INPUTS, MAX_SCORE_TOKENS
from quartet_server.contract.settings import Task
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.failover import with_retries
from quartet_server.gateway.routing.stages import request_stages
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Score, ScoringCard

_MAX_CHARACTERS_PER_TOKEN = 64  # more than any text has, so that a huge one need not be tokenised whole


@dataclass
class ScoringInputs:
    """One request's inputs, tokenised for one version of a model. `number` is always an item's place in `param`."""

    model: ServedModel
    truncate: bool
    """An input that is too long is cut instead of refused."""
    param: str
    ids: list[list[int]] = field(default_factory=list)
    token_types: list[list[int]] = field(default_factory=list)
    token_count: int = 0
    pairs: bool = False

    @property
    def card(self) -> ScoringCard:
        return self.model.card.scoring or ScoringCard()

    def add(self, number: int, *texts: str) -> None:
        """Adds one text, or a pair, as an input."""
        tokenizer = self.model.tokenizer
        self.pairs = len(texts) == 2
        encodings = [tokenizer.encoding(tokenizer.quote(self._bounded(number, text))) for text in texts]
        special_tokens = tokenizer.special_token_count(self.pairs)
        length = sum(map(len, encodings)) + special_tokens
        if length > self.model.card.context:
            self._refuse_unless_truncating(number, str(length))
            _truncate_longest_first(encodings, room=self.model.card.context - special_tokens)
        self._append(*tokenizer.add_special_tokens(*encodings))

    def add_labelled(self, number: int, text: str, labels: Iterable[str]) -> None:
        """Adds a text with the caller's labels listed beside it, as GLiClass takes them. Only the text is ever cut."""
        tokenizer = self.model.tokenizer
        labels_first = self.card.labels_first
        assert self.card.label_marks is not None
        before_each, after_all = self.card.label_marks
        listed = "".join(before_each + tokenizer.quote(label) for label in labels) + after_all
        text = tokenizer.quote(self._bounded(number, text))
        encoding = tokenizer.encoding(listed + text if labels_first else text + listed)
        ids, _ = tokenizer.add_special_tokens(encoding)
        excess = len(ids) - self.model.card.context
        if excess > 0:
            self._refuse_unless_truncating(number, str(len(ids)))
            label_tokens = len(tokenizer.encoding(listed))
            if excess >= len(encoding) - label_tokens:
                message = f"The labels alone take {label_tokens} tokens, and leave no room."
                raise ServingError(400, message, param="labels")
            text_end = ids.index(encoding.ids[0]) + len(encoding) - (0 if labels_first else label_tokens)
            del ids[text_end - excess : text_end]
        self._append(ids, [0] * len(ids))

    def _bounded(self, number: int, text: str) -> str:
        """Returns no more of a text than could possibly fit."""
        max_characters = _MAX_CHARACTERS_PER_TOKEN * self.model.card.context
        if len(text) > max_characters:
            self._refuse_unless_truncating(number, "far more")
        return text[:max_characters]

    def _refuse_unless_truncating(self, number: int, tokens: str) -> None:
        if not self.truncate:
            message = (
                f'Model "{self.model.name}" reads {self.model.card.context} tokens, and item {number} of '
                f"`{self.param}` makes {tokens}. Shorten it, or set `truncate` to true."
            )
            raise ServingError(400, message, code="context_length_exceeded", param=self.param)

    def _append(self, ids: list[int], token_types: list[int]) -> None:
        self.ids.append(ids)
        self.token_types.append(token_types)
        self.token_count += len(ids)
        if len(self.ids) > MAX_SCORE_INPUTS or self.token_count > MAX_SCORE_TOKENS:
            message = f"A request may make at most {MAX_SCORE_INPUTS:,} inputs, of {MAX_SCORE_TOKENS:,} tokens in all."
            raise ServingError(400, message, code="invalid_value", param=self.param)


async def score(
    dispatcher: Dispatcher,
    model_name: str,
    task: Task,
    add_inputs: Callable[[ScoringInputs], None],
    truncate: bool,
    param: str,
) -> tuple[ScoringInputs, Iterator[tuple[float, ...]]]:
    """Runs the model over what `add_inputs` adds, which it does in a thread. Returns the inputs, and a row for each.

    The rows are unpacked as they are read, so that the caller can do that in a thread too.
    """

    async def attempt() -> tuple[ScoringInputs, list[bytes]]:
        model = await dispatcher.catalog.model(model_name, request_stages(task))
        model.require_task(task)
        inputs = ScoringInputs(model, truncate, param)
        await asyncio.to_thread(add_inputs, inputs)
        request = Score(model.name, model.card.fingerprint, inputs.ids, inputs.token_types, inputs.pairs)
        return inputs, await dispatcher.score(model, request)

    inputs, rows = await with_retries(dispatcher, model_name, attempt)
    dispatcher.metrics.tokens.labels(model_name, "prompt").inc(inputs.token_count)
    return inputs, (struct.unpack(f"<{len(row) // 4}f", row) for row in rows)


def _truncate_longest_first(encodings: list[Any], room: int) -> None:
    """Cuts one text or two down to `room` tokens in all. The shorter keeps up to half, and the longer has the rest."""
    for done, encoding in enumerate(sorted(encodings, key=len)):
        share = room // (len(encodings) - done)
        # An encoding keeps what its last cut took as overflow, all of which would be paired with the other text's.
        encoding.truncate(share + 1)
        encoding.truncate(share)
        room -= len(encoding)
