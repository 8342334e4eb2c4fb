"""Turns the items that a client writes into those of the conversation."""

from quartet_server.gateway.realtime.client_events import ClientItem, ContentPart
from quartet_server.gateway.realtime.config import AudioFormat
from quartet_server.gateway.realtime.history import Item, Part, Utterance, new_id
from quartet_server.gateway.text.conversation import Image, Text
from quartet_server.media.live_sound import LiveDecoder, as_wav
from quartet_server.wire.errors import ServingError


def item_of(given: ClientItem, sound_format: AudioFormat, most_seconds: int) -> Item:
    item_id = given.id or new_id("item")
    if given.type == "item_reference":
        message = "`item.type`: a reference can be only in a response's `input`."
        raise ServingError(400, message, code="invalid_value", param="item.type")
    if given.type == "function_call":
        call_id = given.call_id or new_id("call")
        return Item(given.type, item_id, role="assistant", call_id=call_id, name=given.name or "", text=given.arguments)
    if given.type == "function_call_output":
        return Item(given.type, item_id, call_id=given.call_id or "", text=given.output)
    if sum(len(part.audio) for part in given.content) > 1000 * most_seconds * sound_format.bytes_per_ms:
        message = f"The item's sound is longer than the limit of {most_seconds} seconds."
        raise ServingError(400, message, code="invalid_audio", param="item.content")
    role = "system" if given.role == "developer" else given.role or "user"
    return Item("message", item_id, role=role, parts=[_part_of(part, sound_format) for part in given.content])


def _part_of(part: ContentPart, sound_format: AudioFormat) -> Part:
    if part.type == "input_image":
        return Image(part.image_url, None if part.detail == "auto" else part.detail)
    if part.type != "input_audio":
        return Text(part.text or part.transcript or "")
    samples = LiveDecoder(sound_format.coding).push(part.audio)
    return Utterance(as_wav(samples.tobytes())) if len(samples) else Utterance(None, part.transcript or "")
