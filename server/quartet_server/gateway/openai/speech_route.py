"""`POST /v1/audio/speech`, and the list of voices."""

import base64
from collections.abc import AsyncIterator
from contextlib import aclosing
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from quartet_server.gateway import pools
from quartet_server.gateway.http.auth import policy_of
from quartet_server.gateway.http.exchange import Exchange
from quartet_server.gateway.http.responses import sse_event
from quartet_server.gateway.openai.speech_request import SpeechRequest, voice_choice
from quartet_server.gateway.pipelines.sentences import sentences_of
from quartet_server.gateway.pipelines.speech import Speaker, SpeechUsage, speech_model
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.names import ModelNames
from quartet_server.gateway.usage import TokenCounts
from quartet_server.wire.errors import ServingError

_MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}  # the others are audio/ and the format's name


async def create_speech(dispatcher: Dispatcher, exchange: Exchange) -> None:
    """Streams the sound as it is made, either as the file itself or in server-sent events."""
    request = await exchange.read(SpeechRequest)
    speaker = await Speaker.of(dispatcher, exchange.context, request.model, voice_choice(request.voice))
    if "seed" in request.model_fields_set and not speaker.card.talker:
        message = f'`seed` is not supported by model "{request.model}": a Piper voice draws its own noise.'
        raise ServingError(400, message, code="unsupported_parameter", param="seed")

    async def utterances() -> AsyncIterator[str]:
        for text in await pools.prompts.run(
            len(request.input), lambda: speaker.utterances(sentences_of(request.input))
        ):
            yield text

    file_format = request.response_format
    as_events = request.stream_format == "sse"
    usage = SpeechUsage()
    with exchange.context.usage.counting(lambda: TokenCounts(usage.text_tokens, usage.frames)):
        async with aclosing(speaker.say(utterances(), file_format, request.seed, usage, request.speed)) as sound:
            async for data in sound:
                if not as_events:
                    await exchange.stream(data, _MEDIA_TYPES.get(file_format, f"audio/{file_format}"))
                elif data:
                    delta = {"type": "speech.audio.delta", "audio": base64.b64encode(data).decode()}
                    await exchange.stream(sse_event(delta))
    await exchange.end_stream(_done_event(usage) if as_events else b"")


def _done_event(usage: SpeechUsage) -> bytes:
    tokens = {
        "input_tokens": usage.text_tokens,
        "output_tokens": usage.frames,
        "total_tokens": usage.text_tokens + usage.frames,
    }
    finish_reason = "length" if usage.capped else "stop"
    return sse_event({"type": "speech.audio.done", "usage": tokens, "finish_reason": finish_reason})


async def list_voices(names: ModelNames, request: Request) -> Response:
    """Lists the voices of the model that the query names, or else of all the models whose cards are known."""
    name = request.query_params.get("model")
    policy = policy_of(request)
    if not name:
        models = [model for model in names.catalog.served() if policy.may_use(model.name)]
    elif names.is_alias(name, policy):
        target = names.main_target(name)
        if target.deployment:
            return JSONResponse(await names.peers.get(target, f"/v1/audio/voices?{urlencode({'model': target.model})}"))
        models = [await speech_model(names.catalog, target.model)]
    else:
        names.check(name, policy)
        models = [await speech_model(names.catalog, name)]
    voices = [
        {"id": voice, "object": "audio.voice", "name": voice, "model": model.name, "default": number == 0}
        for model in models
        if model.card.speech
        for number, voice in enumerate(model.card.speech.voices)
    ]
    return JSONResponse({"object": "list", "data": voices})
