"""`POST /v1/chat/completions`: an answer in OpenAI's shapes, whole or as events."""

import asyncio
import time
import uuid

import msgspec

from quartet_server.gateway import chat
from quartet_server.gateway.body import take_json
from quartet_server.gateway.chat import Answer, Piece
from quartet_server.gateway.chat_request import ChatRequest
from quartet_server.gateway.dispatch import Dispatcher
from quartet_server.gateway.exchange import Exchange, json_response

_encode = msgspec.json.Encoder().encode


async def complete_chat(dispatcher: Dispatcher, exchange: Exchange) -> None:
    request = await asyncio.to_thread(lambda: ChatRequest.parse(take_json(exchange.body)))
    exchange.model = dispatcher.catalog.settings(request.model).name
    shapes = _Shapes(request)
    async with chat.answer(dispatcher, request) as answer:
        exchange.metrics.first_token.labels(exchange.model).observe(exchange.seconds)
        try:
            last = await (_stream(answer, shapes, exchange) if request.stream else _collect(answer))
        finally:
            exchange.metrics.tokens.labels(exchange.model, "prompt").inc(len(answer.prompt))
            exchange.metrics.tokens.labels(exchange.model, "completion").inc(answer.completion_tokens)
    if request.stream:
        await exchange.end_stream(shapes.closing(answer, last))
    else:
        await exchange.respond(json_response(shapes.whole(answer, last)))


async def _stream(answer: Answer, shapes: "_Shapes", exchange: Exchange) -> Piece:
    """Sends every piece but the last, which need not keep the decode pod waiting on a slow client."""
    await exchange.stream(shapes.opening(answer))
    while (piece := await answer.next()).finish is None:
        if event := shapes.delta(piece):
            await exchange.stream(event)
    return piece


async def _collect(answer: Answer) -> Piece:
    pieces = [await answer.next()]
    while pieces[-1].finish is None:
        pieces.append(await answer.next())
    ids = [token for piece in pieces for token in piece.ids]
    scores = [score for piece in pieces for score in piece.scores]
    return Piece("".join(piece.text for piece in pieces), ids, pieces[-1].finish, scores)


class _Shapes:
    def __init__(self, request: ChatRequest) -> None:
        self._with_ids = request.return_token_ids
        self._with_scores = request.logprobs
        self._with_usage = request.stream_options.include_usage
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}
        self._chunk = {**self._head, "object": "chat.completion.chunk", **({"usage": None} if self._with_usage else {})}

    def whole(self, answer: Answer, piece: Piece) -> dict[str, object]:
        message = {"role": "assistant", "content": piece.text, "refusal": None}
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [self._choice("message", message, piece)],
            "usage": _usage(answer),
            **self._prompt_ids(answer),
        }

    def opening(self, answer: Answer) -> bytes:
        choice = self._choice("delta", {"role": "assistant", "content": ""}, Piece("", [], None, []))
        return self._event(choices=[choice], **self._prompt_ids(answer))

    def delta(self, piece: Piece) -> bytes:
        if not (piece.text or piece.scores or (self._with_ids and piece.ids)):
            return b""
        return self._event(choices=[self._choice("delta", {"content": piece.text}, piece._replace(finish=None))])

    def closing(self, answer: Answer, last: Piece) -> bytes:
        finish = self._event(choices=[self._choice("delta", {}, Piece("", [], last.finish, []))])
        usage = self._event(choices=[], usage=_usage(answer)) if self._with_usage else b""
        return self.delta(last) + finish + usage + b"data: [DONE]\n\n"

    def _choice(self, key: str, content: object, piece: Piece) -> dict[str, object]:
        logprobs = {"content": piece.scores, "refusal": None} if self._with_scores else None
        choice = {"index": 0, key: content, "logprobs": logprobs, "finish_reason": piece.finish}
        return {**choice, "token_ids": piece.ids} if self._with_ids else choice

    def _prompt_ids(self, answer: Answer) -> dict[str, object]:
        return {"prompt_token_ids": answer.prompt} if self._with_ids else {}

    def _event(self, **fields: object) -> bytes:
        return b"data: %b\n\n" % _encode(self._chunk | fields)


def _usage(answer: Answer) -> dict[str, object]:
    prompt, completion = len(answer.prompt), answer.completion_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
    }
