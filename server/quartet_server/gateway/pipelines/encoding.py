"""From an image, a recording or a video to what an encoder is asked."""

from msgspec.structs import replace

from quartet_server.contract.roles import Role
from quartet_server.gateway.concurrency import together
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.failover import with_retries
from quartet_server.gateway.routing.stages import encoded_media
from quartet_server.gateway.text.conversation import Image, MediaFile, Recording
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode, VideoOptions
from quartet_server.wire.modalities import MODALITIES

_MOST_SHARES = 8  # each is sent the whole file


def encode_requests(
    dispatcher: Dispatcher, context: RequestContext, model: ServedModel, file: MediaFile, use_cache: bool, param: str
) -> list[Encode]:
    """Returns the requests for a file, with the model's settings and the request's limits for its kind.

    A video has one for each visual pod, so that they decode and encode its frames side by side. Any other has one.
    """
    limits = context.limits
    request = Encode(model.name, model.card.fingerprint, file.KIND, file.data, cache=use_cache)
    if isinstance(file, Recording):
        return [replace(request, seconds_limit=limits.audio_seconds)]
    settings = dispatcher.catalog.settings(model.name)
    detail = file.detail or settings.image_detail
    request = replace(request, detail=detail, max_pixels=settings.max_image_pixels, pixel_limit=limits.image_pixels)
    if isinstance(file, Image):
        return [request]
    if file.frames and file.frames > limits.video_frames:
        message = f"{file.frames} frames of a video are asked for, and the limit is {limits.video_frames}."
        raise ServingError(400, message, param=param)
    most_frames = min(file.most_frames or limits.video_frames, limits.video_frames)
    shares = max(1, min(dispatcher.ready_pods(model, Role.VISUAL), _MOST_SHARES))
    options = VideoOptions(file.fps, file.frames, most_frames, limits.video_megapixels, shares=shares)
    return [replace(request, video=replace(options, share=share)) for share in range(shares)]


async def encode_only(
    dispatcher: Dispatcher,
    context: RequestContext,
    model_name: str,
    file: MediaFile,
    use_cache: bool,
    param: str,
) -> int:
    """Passes a file through the model's encoder and no further. Returns the number of its embeddings' rows."""
    modality = MODALITIES[file.KIND]

    async def encode(model: ServedModel, request: Encode) -> int:
        async with dispatcher.encode(context, model, request) as call:
            await call.wait_until_encoded()
            return sum(reference.rows for reference in call.media)

    async def attempt() -> int:
        model = await dispatcher.catalog.model(model_name, [modality.stage])
        kinds = encoded_media(model.card)
        if all(MODALITIES[kind].stage is not modality.stage for kind in kinds):
            raise ServingError(400, f'Model "{model.name}" has no {modality.stage} encoder.', param=param)
        if file.KIND not in kinds:
            raise ServingError(400, f'Model "{model.name}" takes no {modality.name}.', param=param)
        requests = encode_requests(dispatcher, context, model, file, use_cache, param)
        return sum(await together(encode(model, request) for request in requests))

    return await with_retries(dispatcher, model_name, attempt)
