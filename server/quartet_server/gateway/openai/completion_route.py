"""`POST /v1/completions`: a text goes on, with no chat template."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from quartet_server.gateway.http.exchange import Exchange
from quartet_server.gateway.http.validation import Integer
from quartet_server.gateway.openai.generation_request import GenerationRequest
from quartet_server.gateway.openai.streaming import Json, Shapes, check_choices, send_answers
from quartet_server.gateway.pipelines.choices import Choices, Piece
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.text.prompts import ServedModel, raw_prompt, require_task
from quartet_server.wire.messages import Generation

Prompt = str | list[int]


class CompletionRequest(GenerationRequest):
    HARMLESS = frozenset({"user", "cache_prompt"})
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"suffix": ()}

    prompt: Annotated[list[Any], Field(min_length=1)]
    max_tokens: Integer = Field(default=16, ge=1)
    logprobs: Integer | None = Field(default=None, ge=0, le=20)
    echo: bool = False
    best_of: Integer = 1
    allow_special_tokens: bool = False

    @field_validator("prompt", mode="before", json_schema_input_type=Prompt | list[str] | list[list[int]])
    @classmethod
    def _as_prompts(cls, value: object) -> object:
        def is_one(it: object) -> bool:
            return isinstance(it, str) or (isinstance(it, list) and all(type(x) is int and 0 <= x < 2**31 for x in it))

        prompts = [value] if is_one(value) else value
        if not (isinstance(prompts, list) and all(map(is_one, prompts))):
            raise ValueError("input should be a text, a list of token ids, or a list of either")
        return prompts

    def check(self) -> None:
        if self.best_of not in (1, self.n):
            raise self.wrong("best_of", "it is not supported, except as 1 or as `n`")
        if self.echo and self.logprobs is not None:
            raise self.wrong("echo", "the log-probabilities of a prompt are not computed, so it cannot go with them")


async def complete(dispatcher: Dispatcher, exchange: Exchange) -> None:
    request = await asyncio.to_thread(exchange.parse, CompletionRequest)
    exchange.model = dispatcher.catalog.settings(request.model).name
    check_choices(exchange, request.n * len(request.prompt))
    dispatcher.expect_prompt()
    model = await dispatcher.catalog.model(request.model, [])
    require_task(model, "chat")

    def tokenised(model: ServedModel, texts: list[Prompt]) -> list[list[int]]:
        return [raw_prompt(model, text, request.allow_special_tokens) for text in texts]

    ids = await asyncio.to_thread(tokenised, model, request.prompt)  # all of them, before any stream's header

    async def draft(number: int, begun: ServedModel | None, _: AsyncExitStack) -> tuple[ServedModel, Generation]:
        now = begun or await dispatcher.catalog.model(request.model, [])
        prompt = ids[number] if now is model else (await asyncio.to_thread(tokenised, now, [request.prompt[number]]))[0]
        return now, Generation(
            now.name,
            now.card.fingerprint,
            prompt,
            min(request.max_tokens, now.card.context - len(prompt)),
            request.sampling,
            ignore_eos=request.ignore_eos,
            top_logprobs=request.logprobs,
            cache=not request.disable_prompt_cache,
        )

    prompts = [Choices(dispatcher, request, partial(draft, number), continues=True) for number in range(len(ids))]
    texts = [it if isinstance(it, str) else model.vocabulary.decode(it) for it in request.prompt]
    answers = [choices.pieces(index) for choices in prompts for index in range(request.n)]
    await send_answers(exchange, request, _Shapes(request, texts), prompts, answers)


class _Shapes(Shapes):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, prompts: list[str]) -> None:
        self._request = request
        self._prompts = prompts
        self._written: Counter[int] = Counter()

    def whole(self, index: int, piece: Piece) -> Json:
        return self.deltas(index, piece, first=True)[0][0]

    def deltas(self, index: int, piece: Piece, first: bool) -> list[tuple[Json, Piece]]:
        prompt = self._prompts[index // self._request.n]
        if first and self._request.echo:
            piece = replace(piece, text=prompt + piece.text)
        if not (first or piece.text or piece.finish or piece.scores or self._request.return_token_ids):
            return []
        logprobs = None if self._request.logprobs is None else self._logprobs(index, len(prompt), piece.scores)
        return [({"text": piece.text, "logprobs": logprobs}, piece)]

    def _logprobs(self, index: int, start: int, scores: list[dict[str, Any]]) -> Json:
        offsets = []
        for score in scores:
            offsets.append(start + self._written[index])
            self._written[index] += sum(byte & 0xC0 != 0x80 for byte in score["bytes"])  # the characters that begin
        return {
            "tokens": [score["token"] for score in scores],
            "token_logprobs": [score["logprob"] for score in scores],
            "top_logprobs": [
                {it["token"]: it["logprob"] for it in (*score["top_logprobs"], score)} for score in scores
            ],
            "text_offset": offsets,
        }
