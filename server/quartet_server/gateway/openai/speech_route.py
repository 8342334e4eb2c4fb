"""`POST /v1/audio/speech`, and the list of voices."""

import asyncio
import base64
from collections.abc import AsyncIterator
from contextlib import aclosing

from quartet_server.contract.roles import Role
from quartet_server.gateway.http.exchange import Exchange, event
from quartet_server.gateway.openai.speech_request import SpeechRequest
from quartet_server.gateway.pipelines.sentences import sentences_of
from quartet_server.gateway.pipelines.speech import Recital, Speaker
from quartet_server.gateway.routing.catalog import Catalog
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.text.prompts import require_task
from quartet_server.wire.errors import ServingError

_MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}


async def create_speech(dispatcher: Dispatcher, exchange: Exchange) -> None:
    request = await asyncio.to_thread(exchange.parse, SpeechRequest)
    exchange.model = dispatcher.catalog.settings(request.model).name
    speaker, recital = await Speaker.of(dispatcher, request.model, request.voice), Recital()
    if "seed" in request.model_fields_set and not speaker.card.talker:
        message = f'`seed` is not supported by model "{request.model}": a Piper voice draws its own noise.'
        raise ServingError(400, message, code="unsupported_parameter", param="seed")

    async def texts() -> AsyncIterator[str]:
        for text in await asyncio.to_thread(lambda: speaker.pieces(sentences_of(request.input))):
            yield text

    form = request.response_format
    async with aclosing(speaker.say(texts(), form, request.seed, recital, request.speed)) as sounds:
        async for sound in sounds:
            if request.stream_format == "audio":
                await exchange.stream(sound, _MEDIA_TYPES.get(form, f"audio/{form}"))
            elif sound:
                await exchange.stream(event({"type": "speech.audio.delta", "audio": base64.b64encode(sound).decode()}))
    given, made = recital.text_tokens, recital.frames
    usage = {"input_tokens": given, "output_tokens": made, "total_tokens": given + made}
    done = {"type": "speech.audio.done", "usage": usage, "finish_reason": "length" if recital.capped else "stop"}
    await exchange.end_stream(event(done) if request.stream_format == "sse" else b"")


async def list_voices(catalog: Catalog, name: str | None) -> dict[str, object]:
    """Of one model, or of all whose cards are known."""
    models = [await catalog.model(name, [Role.AUDIO])] if name else catalog.known()
    if name:
        require_task(models[0], "speak")
    data = [
        {"id": voice, "object": "audio.voice", "name": voice, "model": model.name, "default": not number}
        for model in models
        for number, voice in enumerate(model.card.speech.voices if model.card.speech else ())
    ]
    return {"object": "list", "data": data}
