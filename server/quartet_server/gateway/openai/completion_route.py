"""`POST /v1/completions`: a text goes on, with no chat template."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from quartet_server.gateway.http.exchange import Exchange
from quartet_server.gateway.http.validation import Integer
from quartet_server.gateway.openai.generation_request import GenerationRequest
from quartet_server.gateway.openai.streaming import ChoiceShaper, Json, finish_of, finite, send_answer, token_text
from quartet_server.gateway.pipelines.completion import Completion, answer_completion
from quartet_server.gateway.pipelines.events import ChoiceEvent, Finish, TextDelta
from quartet_server.gateway.pipelines.whole_choice import WholeChoice
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.text.logprobs import TokenLogprob


class CompletionRequest(GenerationRequest):
    """The body of `POST /v1/completions`."""

    HARMLESS = frozenset({"user", "cache_prompt"})
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"suffix": ()}

    prompt: Annotated[list[Any], Field(min_length=1)]
    max_tokens: Integer = Field(default=16, ge=1)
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
        if self.echo and self.logprobs is not None:
            raise self.wrong("echo", "the log-probabilities of a prompt are not computed, so it cannot go with them")

    def to_completion(self) -> Completion:
        options = self.generation_options(self.max_tokens, self.logprobs)
        return Completion(self.model, self.prompt, options, self.allow_special_tokens, field_name="prompt")


def _is_one_prompt(value: object) -> bool:
    if isinstance(value, list):
        return all(type(token) is int and 0 <= token < 2**31 for token in value)
    return isinstance(value, str)


async def complete(dispatcher: Dispatcher, exchange: Exchange) -> None:
    request = await exchange.read(CompletionRequest)
    exchange.model = dispatcher.catalog.settings(request.model).name
    request.check_choices(exchange.context.limits, prompts=len(request.prompt))
    answer, prompt_texts = await answer_completion(dispatcher, exchange.context, request.to_completion())
    await send_answer(exchange, request, _CompletionShaper(request, prompt_texts), answer)


class _CompletionShaper(ChoiceShaper):
    ID_PREFIX = "cmpl"
    WHOLE_OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, request: CompletionRequest, prompt_texts: list[str]) -> None:
        super().__init__(request.return_token_ids)
        self._request = request
        self._prompt_texts = prompt_texts
        self._characters_sent: Counter[int] = Counter()

    def whole(self, index: int, choice: WholeChoice) -> Json:
        return self._text_choice(index, choice, choice.finish, first=True)

    def chunks(self, index: int, events: list[ChoiceEvent], first: bool) -> list[Json]:
        delta = events[0]
        assert isinstance(delta, TextDelta)  # a completion has neither calls nor audio
        finish = finish_of(events)
        if first or delta.text or finish or delta.logprobs or self._return_token_ids:
            return [self._text_choice(index, delta, finish, first)]
        return []

    def _text_choice(self, index: int, delta: TextDelta | WholeChoice, finish: Finish | None, first: bool) -> Json:
        prompt = self._prompt_texts[index // self._request.n]
        text = prompt + delta.text if first and self._request.echo else delta.text
        logprobs = None if self._request.logprobs is None else self._logprobs(index, len(prompt), delta.logprobs)
        return self._choice(index, {"text": text, "logprobs": logprobs}, delta.token_ids, finish)

    def _logprobs(self, index: int, prompt_length: int, tokens: Iterable[TokenLogprob]) -> Json:
        """Returns log-probabilities in the older shape that this route has, with a list for each field."""
        return {
            "tokens": (token_text(token.data) for token in tokens),
            "token_logprobs": (finite(token.logprob) for token in tokens),
            "top_logprobs": map(_candidates, tokens),
            "text_offset": self._offsets(index, prompt_length, tokens),
        }

    def _offsets(self, index: int, prompt_length: int, tokens: Iterable[TokenLogprob]) -> Iterator[int]:
        for token in tokens:
            yield prompt_length + self._characters_sent[index]
            self._characters_sent[index] += _characters_begun(token.data)


def _candidates(token: TokenLogprob) -> dict[str, float]:
    """Returns the likeliest tokens in a token's place, and the token itself."""
    return {token_text(data): finite(logprob) for data, logprob in (*token.top, (token.data, token.logprob))}


def _characters_begun(data: bytes) -> int:
    """Counts the characters that begin in some UTF-8, by the bytes that are not continuation bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
