"""Sending an answer's events, whole or as server-sent events. Chat and completions differ only in a choice's shape."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import aclosing
from typing import Any, ClassVar

from quartet_server.gateway.http.exchange import Exchange
from quartet_server.gateway.http.json_pieces import PIECE_BYTES, send_json
from quartet_server.gateway.http.responses import sse_event
from quartet_server.gateway.openai.generation_request import GenerationRequest
from quartet_server.gateway.pipelines.answer import Answer
from quartet_server.gateway.pipelines.events import ChoiceEvent, Finish, Usage
from quartet_server.gateway.pipelines.whole_choice import WholeChoice
from quartet_server.gateway.text.logprobs import TokenLogprob

Json = dict[str, Any]

END_OF_STREAM = b"data: [DONE]\n\n"
MIN_LOGPROB = -9999.0  # JSON has no infinity


class ChoiceShaper(ABC):
    """Turns events into the entries of a response's `choices`. One shaper serves all the choices of one request."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, return_token_ids: bool) -> None:
        self._return_token_ids = return_token_ids

    @abstractmethod
    def whole(self, index: int, choice: WholeChoice) -> Json:
        """Returns a choice of an answer that is not streamed. Its long lists are iterators, as `send_json` takes."""

    @abstractmethod
    def chunks(self, index: int, events: list[ChoiceEvent], first: bool) -> Iterable[Json]:
        """Returns a choice for each chunk that one batch of events is streamed as. A `first` batch has at least one."""

    def _choice(self, index: int, content: Json, token_ids: list[int], finish: Finish | None) -> Json:
        choice = {"index": index, **content, "finish_reason": finish.reason if finish else None}
        if self._return_token_ids:
            choice["token_ids"] = token_ids
        return choice


async def send_answer(exchange: Exchange, request: GenerationRequest, shaper: ChoiceShaper, answer: Answer) -> None:
    """Runs an answer to its end, and sends it in the way that the request asks for."""
    head = {"id": f"{shaper.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}
    send = _send_chunks if request.stream else _send_whole
    await send(exchange, request, shaper, answer, head)


async def _send_chunks(
    exchange: Exchange, request: GenerationRequest, shaper: ChoiceShaper, answer: Answer, head: Json
) -> None:
    include_usage = request.stream_options.include_usage
    chunk = {**head, "object": shaper.CHUNK_OBJECT}
    if include_usage:
        chunk["usage"] = None
    trailer: Json = {}
    begun: set[int] = set()
    async with aclosing(answer.events()) as updates:
        async for update in updates:
            if isinstance(update, Usage):
                if include_usage:
                    trailer["usage"] = _usage(update)
                continue
            choices = shaper.chunks(update.index, update.events, first=update.index not in begun)
            data = b""
            for choice in choices:
                body = {**chunk, "choices": [choice]}
                if not begun:  # the response's very first chunk
                    body |= _prompt_ids(request, answer)
                begun.add(update.index)
                data += sse_event(body)
                if len(data) >= PIECE_BYTES:  # as with a long prompt's log-probabilities
                    await exchange.stream(data)
                    data = b""
                    await asyncio.sleep(0)  # sending waits only for a client that is behind
            if data:
                await exchange.stream(data)
    trailer |= _timings(request, exchange)
    last_chunk = sse_event({**chunk, "choices": [], **trailer}) if trailer else b""
    await exchange.end_stream(last_chunk + END_OF_STREAM)


async def _send_whole(
    exchange: Exchange, request: GenerationRequest, shaper: ChoiceShaper, answer: Answer, head: Json
) -> None:
    choices, usage = await answer.whole()
    body = {
        **head,
        "object": shaper.WHOLE_OBJECT,
        "choices": (shaper.whole(index, choice) for index, choice in enumerate(choices)),
        "usage": _usage(usage),
        **_prompt_ids(request, answer),
        **_timings(request, exchange),
    }
    await send_json(exchange, body)


def finish_of(events: list[ChoiceEvent]) -> Finish | None:
    last = events[-1]
    return last if isinstance(last, Finish) else None


def logprob_entry(token: TokenLogprob) -> Json:
    """Returns a token's log-probability as an item of a chat's `logprobs.content`."""
    top = [_token_entry(data, logprob) for data, logprob in token.top]
    return _token_entry(token.data, token.logprob) | {"top_logprobs": top}


def _token_entry(data: bytes, logprob: float) -> Json:
    return {"token": token_text(data), "logprob": finite(logprob), "bytes": list(data)}


def token_text(data: bytes) -> str:
    return data.decode(errors="replace")


def finite(logprob: float) -> float:
    return max(logprob, MIN_LOGPROB)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _prompt_ids(request: GenerationRequest, answer: Answer) -> Json:
    if request.return_token_ids and answer.prompt_ids is not None:
        return {"prompt_token_ids": answer.prompt_ids}
    return {}


def _timings(request: GenerationRequest, exchange: Exchange) -> Json:
    return {"timings": exchange.context.timeline.steps} if request.return_timings else {}
