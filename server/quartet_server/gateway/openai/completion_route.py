"""`POST /v1/completions`: a text goes on, with no chat template."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from quartet_server.contract.settings import RequestDefaults
from quartet_server.gateway.http.exchange import Exchange
from quartet_server.gateway.http.validation import Integer
from quartet_server.gateway.openai.generation_request import GenerationRequest
from quartet_server.gateway.openai.streaming import ChoiceShaper, Json, finish_of, finite, send_answer, token_text
from quartet_server.gateway.pipelines.answer import Answer
from quartet_server.gateway.pipelines.completion import Completion, answer_completion
from quartet_server.gateway.pipelines.events import ChoiceEvent, TextDelta
from quartet_server.gateway.pipelines.whole_choice import WholeChoice
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.text.logprobs import PromptLogprobs, TokenLogprob

_CHUNK_TOKENS = 128  # of a prompt, in one chunk of a stream

_Columns = dict[str, Iterator[object]]


class CompletionRequest(GenerationRequest):
    """The body of `POST /v1/completions`."""

    HARMLESS = frozenset({"user", "cache_prompt"})
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"suffix": ()}

    prompt: Annotated[list[Any], Field(min_length=1)]
    max_tokens: Integer = Field(default=16, ge=0)
    logprobs: Integer | None = Field(default=None, ge=0, le=20)
    echo: bool = False
    best_of: Integer = 1
    allow_special_tokens: bool = False

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[int] | list[str] | list[list[int]])
    @classmethod
    def _as_prompts(cls, value: object) -> object:
        prompts = [value] if _is_one_prompt(value) else value
        if not (isinstance(prompts, list) and all(map(_is_one_prompt, prompts))):
            raise ValueError("input should be a text, a list of token ids, or a list of either")
        return prompts

    def check(self) -> None:
        if self.best_of not in (1, self.n):
            raise self.wrong("best_of", "it is not supported, except as 1 or as `n`")
        if self.max_tokens == 0 and not self.echo:
            raise self.wrong("max_tokens", "it may be 0 only with `echo`")
        self.check_min_tokens(self.max_tokens)

    def to_completion(self, defaults: RequestDefaults) -> Completion:
        options = self.generation_options(self.max_tokens, self.logprobs)
        options = replace(options, scores_prompt=self.echo and self.logprobs is not None)
        allow_special_tokens = self.flag("allow_special_tokens", defaults.allow_special_tokens)
        return Completion(self.model, self.prompt, options, allow_special_tokens, field_name="prompt")


def _is_one_prompt(value: object) -> bool:
    if isinstance(value, list):
        return all(type(token) is int and 0 <= token < 2**31 for token in value)
    return isinstance(value, str)


async def complete(dispatcher: Dispatcher, exchange: Exchange) -> None:
    request = await exchange.read(CompletionRequest)
    settings = dispatcher.catalog.settings(request.model)
    request.check_choices(exchange.context.limits, prompts=len(request.prompt))
    completion = request.to_completion(settings.defaults)
    answer, prompt_texts = await answer_completion(dispatcher, exchange.context, completion)
    await send_answer(exchange, request, _CompletionShaper(request, answer, prompt_texts), answer)


class _CompletionShaper(ChoiceShaper):
    """Log-probabilities have an older shape on this route, with a list for each field."""

    ID_PREFIX = "cmpl"
    WHOLE_OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, request: CompletionRequest, answer: Answer, prompt_texts: list[str]) -> None:
        super().__init__(request.return_token_ids)
        self._request = request
        self._answer = answer
        self._prompt_texts = prompt_texts
        self._characters_sent: Counter[int] = Counter()

    def whole(self, index: int, choice: WholeChoice) -> Json:
        logprobs = self._logprobs(index, choice.logprobs)
        of_prompt = self._prompt_logprobs(index)
        if logprobs and of_prompt:
            logprobs = {name: chain(of_prompt[name], logprobs[name]) for name in logprobs}
        content = {"text": self._echo(index) + choice.text, "logprobs": logprobs}
        return self._choice(index, content, choice.token_ids, choice.finish)

    def chunks(self, index: int, events: list[ChoiceEvent], first: bool) -> Iterator[Json]:
        """A prompt's log-probabilities come first, in as many chunks as they take. The first has the prompt's text."""
        delta = events[0]
        assert isinstance(delta, TextDelta)  # a completion has neither calls nor audio
        echo = self._echo(index) if first else ""
        of_prompt = self._prompt_logprobs(index) if first else None
        while of_prompt:
            logprobs = {name: list(islice(values, _CHUNK_TOKENS)) for name, values in of_prompt.items()}
            if not logprobs["tokens"]:
                break
            yield self._choice(index, {"text": echo, "logprobs": logprobs}, [], None)
            echo = ""
        finish = finish_of(events)
        if first or delta.text or finish or delta.logprobs or self._return_token_ids:
            content = {"text": echo + delta.text, "logprobs": self._logprobs(index, delta.logprobs)}
            yield self._choice(index, content, delta.token_ids, finish)

    def _prompt_text(self, index: int) -> str:
        return self._prompt_texts[index // self._request.n]

    def _echo(self, index: int) -> str:
        return self._prompt_text(index) if self._request.echo else ""

    def _logprobs(self, index: int, tokens: Iterable[TokenLogprob]) -> _Columns | None:
        if self._request.logprobs is None:
            return None
        return {
            "tokens": (token_text(token.data) for token in tokens),
            "token_logprobs": (finite(token.logprob) for token in tokens),
            "top_logprobs": map(_candidates, tokens),
            "text_offset": self._offsets(index, tokens),
        }

    def _prompt_logprobs(self, index: int) -> _Columns | None:
        prompt = self._answer.prompt_logprobs(index)
        if prompt is None:
            return None
        return {
            "tokens": (token_text(data) for data, _ in prompt.tokens()),
            "token_logprobs": (logprob and finite(logprob) for logprob in prompt.chosen()),
            "top_logprobs": (token and _candidates(token) for token in prompt.entries()),
            "text_offset": _prompt_offsets(prompt, self._prompt_text(index)),
        }

    def _offsets(self, index: int, tokens: Iterable[TokenLogprob]) -> Iterator[int]:
        prompt_length = len(self._prompt_text(index))
        for token in tokens:
            yield prompt_length + self._characters_sent[index]
            self._characters_sent[index] += _characters_begun(token.data) if token.has_text else 0


def _prompt_offsets(prompt: PromptLogprobs, text: str) -> Iterator[int]:
    """A special token takes room only where the text spells it. The tokenizer adds others, such as a first one."""
    offset = 0
    for data, has_text in prompt.tokens():
        yield min(offset, len(text))
        if has_text or text.startswith(token_text(data), offset):
            offset += _characters_begun(data)


def _candidates(token: TokenLogprob) -> dict[str, float]:
    """Returns the likeliest tokens in a token's place, and the token itself.

    Parts of characters all have one name, which goes to the likeliest of them, so that the highest value is never lost.
    """
    candidates: dict[str, float] = {}
    for data, logprob in (*token.top, (token.data, token.logprob)):
        candidates.setdefault(token_text(data), finite(logprob))
    return candidates


def _characters_begun(data: bytes) -> int:
    """Counts the characters that begin in some UTF-8, by the bytes that are not continuation bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
