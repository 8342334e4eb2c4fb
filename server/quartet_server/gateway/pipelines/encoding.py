"""From an image or a recording to what an encoder is asked."""

from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.routing.catalog import Catalog
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.failover import with_retries
from quartet_server.gateway.routing.stages import encoded_media
from quartet_server.gateway.text.conversation import Image, Recording
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import ENCODER_STAGES, Encode, MediaKind


def media_kind(file: Image | Recording) -> MediaKind:
    return "image" if isinstance(file, Image) else "audio"


def encode_request(
    catalog: Catalog, context: RequestContext, model: ServedModel, file: Image | Recording, use_cache: bool
) -> Encode:
    """Returns the request for a file, with the model's settings and the request's limits for its kind."""
    fingerprint = model.card.fingerprint
    if isinstance(file, Recording):
        seconds_limit = context.limits.audio_seconds
        return Encode(model.name, fingerprint, "audio", file.data, cache=use_cache, seconds_limit=seconds_limit)
    settings = catalog.settings(model.name)
    return Encode(
        model.name,
        fingerprint,
        "image",
        file.data,
        detail=file.detail or settings.image_detail,
        max_pixels=settings.max_image_pixels,
        cache=use_cache,
        pixel_limit=context.limits.image_pixels,
    )


async def encode_only(
    dispatcher: Dispatcher,
    context: RequestContext,
    model_name: str,
    file: Image | Recording,
    use_cache: bool,
    param: str,
) -> int:
    """Passes a file through the model's encoder and no further. Returns the number of its embeddings' rows."""
    kind = media_kind(file)
    stage = ENCODER_STAGES[kind]

    async def attempt() -> int:
        model = await dispatcher.catalog.model(model_name, [stage])
        if kind not in encoded_media(model.card):
            raise ServingError(400, f'Model "{model.name}" has no {stage} encoder.', param=param)
        request = encode_request(dispatcher.catalog, context, model, file, use_cache)
        async with dispatcher.encode(context, model, request) as call:
            await call.wait_until_encoded()
            return sum(reference.rows for reference in call.media)

    return await with_retries(dispatcher, model_name, attempt)
