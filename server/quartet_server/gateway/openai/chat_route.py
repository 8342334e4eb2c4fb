"""`POST /v1/chat/completions`."""

import asyncio
import base64
import time
import uuid
from collections import Counter, defaultdict
from dataclasses import replace

from quartet_server.gateway.http.exchange import Exchange
from quartet_server.gateway.http.fetch import Fetcher, Link
from quartet_server.gateway.http.validation import derived_seed
from quartet_server.gateway.openai.chat_request import AudioOptions, ChatRequest
from quartet_server.gateway.openai.streaming import Json, Shapes, check_choices, send_answers
from quartet_server.gateway.pipelines.chat import Chat
from quartet_server.gateway.pipelines.choices import Piece
from quartet_server.gateway.pipelines.speech import Speaker
from quartet_server.gateway.pipelines.spoken_answers import spoken
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.text.tool_parser import Call
from quartet_server.wire.errors import ServingError


async def complete_chat(dispatcher: Dispatcher, fetcher: Fetcher, exchange: Exchange) -> None:
    request = await asyncio.to_thread(exchange.parse, ChatRequest)
    exchange.model = dispatcher.catalog.settings(request.model).name
    check_choices(exchange, request.n)
    await fetcher.fill((it.source for it in request.media if isinstance(it.source, Link)), exchange.count)
    chat = Chat(dispatcher, request)
    answers = [chat.pieces(index) for index in range(request.n)]
    if "audio" in request.modalities:
        options = request.audio or AudioOptions()
        speaker, form = await _speaker(dispatcher, request.model, options), options.format.removesuffix("16")
        answers = [
            spoken(pieces, speaker, form, derived_seed(request.seed, index), whole=not request.stream)
            for index, pieces in enumerate(answers)
        ]
    await send_answers(exchange, request, _Shapes(request), [chat.choices], answers)


async def _speaker(dispatcher: Dispatcher, name: str, options: AudioOptions) -> Speaker:
    message = f'Model "{name}" gives no audio. Set its speakWith to the name of a model that speaks.'
    mute = ServingError(400, message, code="unsupported_parameter", param="modalities")
    if (voice := dispatcher.catalog.settings(name).speak_with) is None:
        raise mute
    try:
        return await Speaker.of(dispatcher, voice, options.voice)
    except ServingError as error:
        raise mute if error.code == "wrong_task" else error from None


class _Shapes(Shapes):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self._aloud = "audio" in request.modalities
        self._calls: Counter[int] = Counter()
        self._sound: defaultdict[int, bytes] = defaultdict(bytes)

    def whole(self, index: int, piece: Piece) -> Json:
        message: Json = {"role": "assistant", "content": piece.text, "refusal": None}
        if piece.calls:
            message |= {"content": piece.text or None, "tool_calls": [_call(call) for call in piece.calls]}
        if self._aloud:
            message["audio"] = _audio_id() | _heard(piece.text, piece.sound) | _audio_end(piece)
        return self._choice("message", message, piece)[0]

    def deltas(self, index: int, piece: Piece, first: bool) -> list[tuple[Json, Piece]]:
        deltas, delta = [], dict[str, object]()
        if first:
            opening = {"role": "assistant", "content": "", **({"audio": _audio_id()} if self._aloud else {})}
            deltas.append(self._choice("delta", opening, Piece()))
        if piece.text or piece.scores or (self._request.return_token_ids and piece.ids):
            delta["content"] = piece.text
        if piece.calls:
            delta["tool_calls"] = [{"index": at, **_call(it)} for at, it in enumerate(piece.calls, self._calls[index])]
            self._calls[index] += len(piece.calls)
        if self._aloud and ((sound := self._whole_groups(index, piece)) or piece.text):
            delta["audio"] = _heard(piece.text, sound)
        if delta:
            deltas.append(self._choice("delta", delta, replace(piece, finish=None)))
        if piece.finish:
            closing = {"audio": _audio_end(piece)} if self._aloud else {}
            deltas.append(self._choice("delta", closing, Piece(finish=piece.finish)))
        return deltas

    def _whole_groups(self, index: int, piece: Piece) -> bytes:
        """Clients join the deltas' base64, or play each alone. So none but the last is padded, or cuts a sample."""
        sound = self._sound[index] + piece.sound
        cut = len(sound) if piece.finish else len(sound) // 6 * 6
        self._sound[index] = sound[cut:]
        return sound[:cut]

    def _choice(self, key: str, content: object, piece: Piece) -> tuple[Json, Piece]:
        logprobs = {"content": piece.scores, "refusal": None} if self._request.logprobs else None
        return {key: content, "logprobs": logprobs}, piece


def _call(call: Call) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _audio_id() -> Json:
    return {"id": f"audio_{uuid.uuid4().hex}"}


def _heard(text: str, sound: bytes) -> Json:
    return {"transcript": text, "data": base64.b64encode(sound).decode()}


def _audio_end(piece: Piece) -> Json:
    """Nothing is stored, so it expires at once."""
    return {"expires_at": int(time.time()), "finish_reason": "length" if piece.capped else "stop"}
