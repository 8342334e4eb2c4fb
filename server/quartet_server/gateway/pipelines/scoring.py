"""From texts to the outputs of a model that answers in one pass: embeddings, or a classifier's logits."""

import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec.structs import replace
from tokenizers import Encoding

from quartet_server.contract.limits import MAX_SCORE_INPUTS, MAX_SCORE_TOKENS
from quartet_server.contract.settings import Task
from quartet_server.gateway import pools
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.pipelines.scoring_prompts import PromptChoice, Prompting
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.failover import with_retries
from quartet_server.gateway.routing.stages import request_stages
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.gateway.text.token_cost import ID_BYTES, LONG_CHARACTERS, measured_size, presumed_size
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import InputForm, Score, ScoringCard

_MAX_CHARACTERS_PER_TOKEN = 64  # more than any text has, so that a huge one need not be tokenised whole
_INPUT_CHARACTERS = 64  # an input costs as much as this much text does, however short it is
_TOKEN_BYTES = ID_BYTES + 16  # with its type, and both in the call's body
_OUTPUT_BYTES = 12  # a float32, in the connection's buffer, in the reply and in its row


@dataclass(frozen=True)
class ScoringJob:
    """What a caller wants scored."""

    model: str
    task: Task
    texts: Sequence[str]
    """The texts of which each makes one input or more."""
    shared_texts: Sequence[str]
    """What goes with each of those: a prompt, a query, or labels."""
    add_inputs: Callable[["ScoringInputs"], None]
    """Makes the inputs of those texts. It is called on a thread."""
    truncate: bool
    param: str
    prompt: PromptChoice
    most_tokens: int | None = None
    """The length to which inputs are truncated, if that is less than the model reads."""

    @property
    def size(self) -> int:
        """The most characters that making the inputs goes through."""
        own = sum(len(text) + _INPUT_CHARACTERS for text in self.texts)
        return own * max(len(self.shared_texts), 1) + len(self.texts) * sum(map(len, self.shared_texts))


@dataclass
class ScoringInputs:
    """One request's inputs, tokenised for one version of a model. `number` is always an item's place in `param`."""

    model: ServedModel
    truncate: bool
    """An input that is too long is cut instead of refused."""
    param: str
    prompt: PromptChoice = field(default_factory=PromptChoice)
    most_tokens: int | None = None
    ids: list[list[int]] = field(default_factory=list)
    token_types: list[list[int]] = field(default_factory=list)
    token_count: int = 0
    pairs: bool = False

    @property
    def card(self) -> ScoringCard:
        return self.model.card.scoring or ScoringCard()

    @cached_property
    def _prompting(self) -> Prompting:
        return Prompting(self.model, self.prompt, self.param)

    @cached_property
    def form(self) -> InputForm:
        form = self._prompting.form
        return replace(form, context=min(form.context, self.most_tokens or form.context))

    @cached_property
    def skipped_tokens(self) -> int:
        """How many tokens the pooling leaves out. They are those of the prompt alone, without its end token."""
        if not (self.form.skips_prompt and self._prompting.prompt):
            return 0
        ids, _ = self._with_special_tokens([self.model.tokenizer.encoding(self._prompting.prompt)])
        return len(ids) - (bool(ids) and not self.model.tokenizer.has_text(ids[-1]))

    def add(self, number: int, text: str) -> None:
        """Adds a text as an input."""
        if self.form.template:
            self._add_shown(number, [self._quoted(number, text)])
            return
        encoding = self._encoding(self._prompting.prompt + self._quoted(number, text))
        self._add_encodings(number, [encoding], [len(encoding)])

    def add_pairs(self, first: str, seconds: Sequence[tuple[int, str]], tokens_each: int | None = None) -> None:
        """Adds an input for each numbered text of `seconds`, paired with `first`, which is tokenised only once.

        Of each second text, only the first `tokens_each` are read.
        """
        self.pairs = True
        first = self._quoted(seconds[0][0], first)
        if self.form.template:
            for number, second in seconds:
                self._add_shown(number, [first, self._beginning(self._quoted(number, second), tokens_each)])
            return
        shared = self._encoding(self._prompting.prompt + first)
        shared_length = len(shared)
        self._truncate(shared, self.form.context)
        for done, (number, second) in enumerate(seconds, 1):
            own = self._encoding(self._beginning(self._quoted(number, second), tokens_each))
            self._add_encodings(number, [Encoding.merge([shared]), own], [shared_length, len(own)])  # a copy, to be cut
            self.check_room(len(seconds) - done, tokens_each=len(shared))

    def request(self) -> Score:
        """Returns the call that has a pod score these inputs."""
        return Score(
            self.model.name,
            self.model.card.fingerprint,
            self.ids,
            self.token_types,
            self.pairs,
            route=self.form.route,
            prompt_tokens=self.skipped_tokens,
        )

    def check_room(self, inputs: int, tokens_each: int = 0) -> None:
        """Refuses the request if this many more inputs, of at least this length, would take it past the limits."""
        if len(self.ids) + inputs > MAX_SCORE_INPUTS or self.token_count + inputs * tokens_each > MAX_SCORE_TOKENS:
            message = f"A request may make at most {MAX_SCORE_INPUTS:,} inputs, of {MAX_SCORE_TOKENS:,} tokens in all."
            raise ServingError(400, message, code="invalid_value", param=self.param)

    def add_labelled(self, number: int, text: str, labels: Iterable[str]) -> None:
        """Adds a text with the caller's labels listed beside it, as GLiClass takes them. Only the text is ever cut."""
        tokenizer = self.model.tokenizer
        labels_first = self.card.labels_first
        assert self.card.label_marks is not None
        before_each, after_all = self.card.label_marks
        listed = "".join(before_each + tokenizer.quote(label) for label in labels) + after_all
        if len(listed) > _MAX_CHARACTERS_PER_TOKEN * self.model.card.context:
            raise ServingError(
                400, f"The labels alone have {len(listed)} characters, and leave no room.", param="labels"
            )
        text = tokenizer.quote(self._bounded(number, text))
        encoding = tokenizer.encoding(listed + text if labels_first else text + listed)
        ids, _ = tokenizer.add_special_tokens(encoding)
        excess = len(ids) - min(self.model.card.context, self.most_tokens or sys.maxsize)
        if excess > 0:
            self._refuse_unless_truncating(number, str(len(ids)))
            label_tokens = len(tokenizer.encoding(listed))
            if excess >= len(encoding) - label_tokens:
                message = f"The labels alone take {label_tokens} tokens, and leave no room."
                raise ServingError(400, message, param="labels")
            text_end = ids.index(encoding.ids[0]) + len(encoding) - (0 if labels_first else label_tokens)
            del ids[text_end - excess : text_end]
        self._append(number, ids, [0] * len(ids))

    def _add_shown(self, number: int, texts: list[str]) -> None:
        """Adds quoted texts as the chat template shows them."""
        form = self.form
        assert form.template is not None
        ending = self._template_ending[-form.context :] if form.template.keeps_ending else []
        ids = self.model.tokenizer.encode(self._prompting.show(texts))
        if len(ids) > form.context:
            self._refuse_unless_truncating(number, str(len(ids)))
            ids = ids[-form.context :] if form.cuts_start else ids[: form.context - len(ending)] + ending
        self._append(number, ids, [0] * len(ids))

    @cached_property
    def _template_ending(self) -> list[int]:
        return self._prompting.ending(2 if self.pairs else 1)

    def _quoted(self, number: int, text: str) -> str:
        return self.model.tokenizer.quote(self._bounded(number, text))

    def _beginning(self, quoted: str, tokens: int | None) -> str:
        return quoted if tokens is None else self.model.tokenizer.beginning(quoted, tokens)

    def _encoding(self, quoted: str) -> Any:
        return self.model.tokenizer.encoding(quoted.lower() if self.card.lower_case else quoted)

    def _add_encodings(self, number: int, encodings: list[Any], lengths: list[int]) -> None:
        """Adds one text or a pair. `lengths` are those of the whole texts."""
        special_tokens = self.model.tokenizer.special_token_count(self.pairs) if self.form.special_tokens else 0
        length = sum(lengths) + special_tokens
        if length > self.form.context:
            self._refuse_unless_truncating(number, str(length))
            # The shorter text keeps up to half of the room, and the longer has the rest.
            room = self.form.context - special_tokens
            if room < len(encodings):
                message = (
                    f"Truncated to {self.form.context} tokens, item {number} of `{self.param}` would have no text."
                )
                raise ServingError(400, message, code="invalid_value", param=self.param)
            for done, encoding in enumerate(encodings if lengths[0] <= lengths[-1] else encodings[::-1]):
                self._truncate(encoding, room // (len(encodings) - done))
                room -= len(encoding)
        self._append(number, *self._with_special_tokens(encodings))

    def _with_special_tokens(self, encodings: list[Any]) -> tuple[list[int], list[int]]:
        """Returns the ids of one text or two, with any special tokens that go around them, and their types."""
        if self.form.special_tokens:
            return self.model.tokenizer.add_special_tokens(*encodings)
        ids = [token for encoding in encodings for token in encoding.ids]
        return ids, [place for place, encoding in enumerate(encodings) for _ in range(len(encoding))]

    def _truncate(self, encoding: Any, length: int) -> None:
        direction = "left" if self.form.cuts_start else "right"
        # An encoding keeps what its last cut took as overflow, all of which would be paired with the other text's.
        encoding.truncate(length + 1, direction=direction)
        encoding.truncate(length, direction=direction)

    def _bounded(self, number: int, text: str) -> str:
        """Returns no more of a text than could possibly fit."""
        context = self.form.context

        def kept(characters: int) -> str:
            return text[-characters:] if self.form.cuts_start else text[:characters]

        part = kept(_MAX_CHARACTERS_PER_TOKEN * context)
        if len(part) > LONG_CHARACTERS:
            part = kept(measured_size(self.model.tokenizer, [part], 2 * context, sys.maxsize).characters)
        if len(part) < len(text):
            self._refuse_unless_truncating(number, "far more")
        return part

    def _refuse_unless_truncating(self, number: int, tokens: str) -> None:
        if not self.truncate:
            message = (
                f'Model "{self.model.name}" reads {self.form.context} tokens, and item {number} of '
                f"`{self.param}` makes {tokens}. Shorten it, or set `truncate` to true."
            )
            raise ServingError(400, message, code="context_length_exceeded", param=self.param)

    def _append(self, number: int, ids: list[int], token_types: list[int]) -> None:
        if len(ids) <= self.skipped_tokens:
            besides = ", besides the prompt's" if self.skipped_tokens else ""
            message = f"Item {number} of `{self.param}` makes no token{besides}."
            raise ServingError(400, message, code="invalid_value", param=self.param)
        self.ids.append(ids)
        self.token_types.append(token_types if self.form.token_types else [0] * len(ids))
        self.token_count += len(ids)
        self.check_room(0)
        pools.stop_if_abandoned()


async def score(
    dispatcher: Dispatcher, context: RequestContext, job: ScoringJob
) -> tuple[ScoringInputs, Iterator[tuple[float, ...]]]:
    """Runs the model over a job's inputs. Returns them, and a row for each, which is unpacked as it is read."""
    memory = context.memory

    async def attempt() -> tuple[ScoringInputs, list[bytes]]:
        model = await dispatcher.catalog.model(job.model, request_stages(job.task))
        model.require_task(job.task)
        inputs = ScoringInputs(model, job.truncate, job.param, job.prompt, job.most_tokens)
        # The estimate is generous. It may have a request wait for others, but is no reason to refuse it.
        async with memory.borrowing(min(_tokenizing_bytes(job, model), memory.most // 2), "Tokenising", job.param):
            await pools.scoring.run(job.size, job.add_inputs, inputs)
        request = inputs.request()
        size = inputs.token_count * _TOKEN_BYTES + len(inputs.ids) * inputs.card.width * _OUTPUT_BYTES
        memory.charge(size, f"Its {len(inputs.ids)} inputs and their results", job.param)
        try:
            return inputs, await dispatcher.score(model, request)
        except ServingError:  # another attempt may follow
            memory.release(size)
            raise

    inputs, rows = await with_retries(dispatcher, job.model, attempt)
    dispatcher.metrics.tokens.labels(job.model, "prompt").inc(inputs.token_count)
    context.usage.add_tokens(inputs.token_count)
    return inputs, (struct.unpack(f"<{len(row) // 4}f", row) for row in rows)


def _tokenizing_bytes(job: ScoringJob, model: ServedModel) -> int:
    """Returns the memory for tokenising the job's longest input, and for keeping the ids of all."""
    most_characters = _MAX_CHARACTERS_PER_TOKEN * model.card.context
    longest = [text[:most_characters] for text in (max(job.texts, key=len), *job.shared_texts)]
    return presumed_size(longest).tokenizing_bytes + min(job.size, MAX_SCORE_TOKENS) * _TOKEN_BYTES
