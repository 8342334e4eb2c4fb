"""`POST /v1/encode`: files pass through a model's encoders and no further, to size those or to fill their caches."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import Field

from quartet_server.gateway.concurrency import together
from quartet_server.gateway.http.exchange import Exchange
from quartet_server.gateway.http.responses import json_response
from quartet_server.gateway.http.validation import RequestSchema
from quartet_server.gateway.openai.chat_messages import (
    CONTENT_TAGS,
    AudioUrlPart,
    ImagePart,
    InputAudioPart,
    VideoPart,
    links_in,
)
from quartet_server.gateway.openai.chat_request import FIELD_NAMES, MAX_PARTS
from quartet_server.gateway.pipelines.encoding import encode_only
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.wire.errors import ServingError

_Media = Annotated[ImagePart | InputAudioPart | AudioUrlPart | VideoPart, Field(discriminator="type")]


class EncodeRequest(RequestSchema):
    """The body of `POST /v1/encode`, whose `content` is the media parts of a chat message."""

    TAGGED_LISTS: ClassVar[Mapping[str, str]] = CONTENT_TAGS

    model: str
    content: list[_Media] = Field(min_length=1, max_length=MAX_PARTS, fail_fast=True)
    disable_prompt_cache: bool = False


async def encode(dispatcher: Dispatcher, exchange: Exchange) -> None:
    request = await exchange.read(EncodeRequest)
    context = exchange.context
    limit = context.limits.media_items
    if len(request.content) > limit:
        raise ServingError(400, f"There are {len(request.content)} files, and the limit is {limit}.", param="content")
    await exchange.fetch(links_in(request.content), FIELD_NAMES.messages)
    use_cache = not request.disable_prompt_cache
    rows = await together(
        encode_only(dispatcher, context, request.model, part.to_part(), use_cache, param="content")
        for part in request.content
    )
    context.usage.add_tokens(sum(rows))
    usage = {"prompt_tokens": sum(rows), "total_tokens": sum(rows)}
    await exchange.respond(json_response({"model": request.model, "tokens": rows, "usage": usage}))
