"""A choice that is not streamed, kept in a compact form until the whole answer can be sent."""

from array import array

from quartet_server.gateway.pipelines.events import (
    AudioDelta,
    ChoiceEvent,
    Finish,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)
from quartet_server.gateway.text.logprobs import PackedLogprobs

_CALL_BYTES = 256
_SOUND_COPIES = 4  # the sound, and its base64 as a text and as JSON


class WholeChoice:
    """The sum of one choice's events."""

    finish: Finish
    """This is set by the last event."""

    def __init__(self) -> None:
        self.logprobs = PackedLogprobs()
        self.calls: list[ToolCallDelta] = []
        self.sound = bytearray()
        self._text = bytearray()
        self._reasoning = bytearray()
        self._token_ids = array("i")

    @property
    def text(self) -> str:
        return self._text.decode()

    @property
    def reasoning(self) -> str:
        return self._reasoning.decode()

    @property
    def token_ids(self) -> list[int]:
        return self._token_ids.tolist()

    def add(self, event: ChoiceEvent) -> int:
        """Keeps an event, and returns about how many bytes that takes."""
        if isinstance(event, TextDelta):
            text = event.text.encode()
            self._text += text
            self._token_ids.extend(event.token_ids)
            logprob_bytes = sum(map(self.logprobs.append, event.logprobs))
            return len(text) + len(event.token_ids) * self._token_ids.itemsize + logprob_bytes
        if isinstance(event, ToolCallDelta):
            self.calls.append(event)
            return _CALL_BYTES + len(event.arguments)
        if isinstance(event, AudioDelta):
            self.sound += event.data
            return _SOUND_COPIES * len(event.data)
        if isinstance(event, ReasoningDelta):
            text = event.text.encode()
            self._reasoning += text
            return len(text)
        if isinstance(event, Finish):
            self.finish = event
        return 0
