"""`POST /v1/encode`: files pass through a model's encoders and no further, to size those or to fill their caches."""

import asyncio
from functools import partial
from typing import Annotated

from pydantic import Field

from quartet_server.contract.roles import Role
from quartet_server.gateway.concurrency import together
from quartet_server.gateway.http.exchange import Exchange, json_response
from quartet_server.gateway.http.fetch import Fetcher, Link
from quartet_server.gateway.http.validation import Fields
from quartet_server.gateway.openai.chat_messages import AudioUrlPart, ImagePart, InputAudioPart, MediaPart
from quartet_server.gateway.pipelines.encoding import encode_request
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.failover import persist
from quartet_server.wire.errors import ServingError


class EncodeRequest(Fields):
    model: str
    content: list[Annotated[ImagePart | InputAudioPart | AudioUrlPart, Field(discriminator="type")]] = Field(
        min_length=1, max_length=4096, fail_fast=True
    )
    disable_prompt_cache: bool = False


async def encode(dispatcher: Dispatcher, fetcher: Fetcher, exchange: Exchange) -> None:
    request = await asyncio.to_thread(exchange.parse, EncodeRequest)
    exchange.model = dispatcher.catalog.settings(request.model).name
    if len(request.content) > (limit := exchange.limits.media_items):
        raise ServingError(400, f"There are {len(request.content)} files, and the limit is {limit}.", param="content")
    await fetcher.fill((it.source for it in request.content if isinstance(it.source, Link)), exchange.count)

    async def rows(part: MediaPart) -> int:
        stage = Role.VISUAL if isinstance(part, ImagePart) else Role.AUDIO
        card = (model := await dispatcher.catalog.model(request.model, [stage])).card
        if not (card.image_token if stage is Role.VISUAL else card.audio_token or card.transcription):
            raise ServingError(400, f'Model "{model.name}" has no {stage} encoder.', param="content")
        async with dispatcher.encode(
            model, encode_request(dispatcher, model, part, not request.disable_prompt_cache)
        ) as it:
            await it.done()
            return sum(ref.rows for ref in it.media)

    counts = await together(persist(dispatcher, request.model, partial(rows, part)) for part in request.content)
    usage = {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
    await exchange.respond(json_response({"model": request.model, "tokens": counts, "usage": usage}))
