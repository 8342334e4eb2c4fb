"""Sending a request's answers, whole or as events. Chat and completions differ only in a choice's shape."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from quartet_server.gateway.concurrency import side_by_side
from quartet_server.gateway.http.exchange import Exchange, event, json_response
from quartet_server.gateway.openai.generation_request import GenerationRequest
from quartet_server.gateway.pipelines.choices import Choices, Piece, Pieces
from quartet_server.wire.errors import ServingError

Json = dict[str, object]


class Shapes(ABC):
    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    @abstractmethod
    def whole(self, index: int, piece: Piece) -> Json: ...

    @abstractmethod
    def deltas(self, index: int, piece: Piece, first: bool) -> list[tuple[Json, Piece]]:
        """Each with the part of the piece that it stands for."""


def check_choices(exchange: Exchange, count: int) -> None:
    if count > (limit := exchange.limits.choices):
        message = f"`n`: the request asks for {count} answers, and the limit is {limit}."
        raise ServingError(400, message, code="invalid_value", param="n")


async def send_answers(
    exchange: Exchange, request: GenerationRequest, shapes: Shapes, prompts: Sequence[Choices], answers: list[Pieces]
) -> None:
    """`answers` has `n` for each prompt."""
    head = {"id": f"{shapes.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}
    chunk = {**head, "object": shapes.CHUNK, **({"usage": None} if request.stream_options.include_usage else {})}
    kept: dict[int, list[Piece]] = {}

    def choice(index: int, content: Json, piece: Piece) -> Json:
        ids = {"token_ids": piece.ids} if request.return_token_ids else {}
        return {"index": index, **content, "finish_reason": piece.finish, **ids}

    def prompt_ids() -> Json:
        return (
            {"prompt_token_ids": prompts[0].generation.prompt} if request.return_token_ids and not prompts[1:] else {}
        )

    try:
        async with side_by_side(answers) as pieces:
            async for index, piece in pieces:
                once = {} if kept else prompt_ids()
                if not kept:
                    exchange.metrics.first_token.labels(exchange.model).observe(exchange.seconds)
                first, earlier = index not in kept, kept.setdefault(index, [])
                if not request.stream:
                    earlier.append(piece)
                    continue
                events = b""
                for content, part in shapes.deltas(index, piece, first):
                    events, once = events + event({**chunk, "choices": [choice(index, content, part)], **once}), {}
                if events:
                    await exchange.stream(events)
    finally:
        usage = _usage([prompts[number] for number in {index // request.n for index in kept}])
        for kind in ("prompt", "completion") if kept else ():
            exchange.metrics.tokens.labels(exchange.model, kind).inc(usage[f"{kind}_tokens"])
    timings = {"timings": exchange.timeline.spans} if request.return_timings else {}
    if request.stream:
        last = ({"usage": usage} if request.stream_options.include_usage else {}) | timings
        await exchange.end_stream((event({**chunk, "choices": [], **last}) if last else b"") + b"data: [DONE]\n\n")
        return
    wholes = ((index, Piece.joined(pieces)) for index, pieces in sorted(kept.items()))
    choices = [choice(index, shapes.whole(index, piece), piece) for index, piece in wholes]
    body = {**head, "object": shapes.WHOLE, "choices": choices, "usage": usage, **prompt_ids(), **timings}
    await exchange.respond(json_response(body))


def _usage(prompts: Sequence[Choices]) -> dict[str, Any]:
    prompt, completion = sum(len(it.generation.prompt) for it in prompts), sum(it.completion_tokens for it in prompts)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(it.cached_tokens for it in prompts)},
    }
