"""From a message's part to what an encoder is asked."""

from quartet_server.contract.settings import ImageDetail
from quartet_server.gateway.openai.chat_messages import ImagePart, MediaPart
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.text.prompts import ServedModel
from quartet_server.wire.messages import Encode

_DETAILS: dict[str, ImageDetail] = {"low": "low", "high": "high", "original": "high"}


def encode_request(dispatcher: Dispatcher, model: ServedModel, part: MediaPart, cache: bool) -> Encode:
    name, fingerprint, limits = model.name, model.card.fingerprint, dispatcher.limits
    if not isinstance(part, ImagePart):
        return Encode(name, fingerprint, "audio", part.file, cache=cache, seconds_limit=limits.audio_seconds)
    settings = dispatcher.catalog.settings(name)
    detail = _DETAILS.get(part.image_url.detail, settings.image_detail)
    return Encode(name, fingerprint, "image", part.file, detail, settings.max_image_pixels, cache, limits.image_pixels)
