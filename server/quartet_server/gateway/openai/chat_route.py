"""`POST /v1/chat/completions`: the request becomes a `Conversation`, and the answer's events become its choices."""

import base64
import time
import uuid
from collections import Counter, defaultdict
from dataclasses import replace

from quartet_server.gateway.http.exchange import Exchange
from quartet_server.gateway.openai.chat_messages import links_in
from quartet_server.gateway.openai.chat_request import FIELD_NAMES, ChatRequest
from quartet_server.gateway.openai.streaming import ChoiceShaper, Json, logprob_entry, send_answer
from quartet_server.gateway.pipelines.chat import answer_chat
from quartet_server.gateway.pipelines.events import (
    AudioDelta,
    ChoiceEvent,
    Finish,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)
from quartet_server.gateway.pipelines.whole_choice import WholeChoice
from quartet_server.gateway.routing.dispatch import Dispatcher

_NO_TEXT = TextDelta("", [], [])
_AUDIO_GROUP_BYTES = 6  # whole groups of base64, which are 3 bytes, and whole 16-bit samples


async def complete_chat(dispatcher: Dispatcher, exchange: Exchange) -> None:
    request = await exchange.read(ChatRequest)
    request.check_choices(exchange.context.limits)
    parts = (part for message in request.messages for part in message.content)
    await exchange.fetch(links_in(parts), FIELD_NAMES.messages)
    answer = await answer_chat(dispatcher, exchange.context, request.to_conversation())
    await send_answer(exchange, request, _ChatShaper(request), answer)


class _ChatShaper(ChoiceShaper):
    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, request: ChatRequest) -> None:
        super().__init__(request.return_token_ids)
        self._with_logprobs = request.logprobs
        self._with_audio = request.wants_audio
        self._with_reasoning = request.include_reasoning
        self._calls_sent: Counter[int] = Counter()
        self._unsent_audio: defaultdict[int, bytes] = defaultdict(bytes)

    def whole(self, index: int, choice: WholeChoice) -> Json:
        text = choice.text
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if choice.reasoning and self._with_reasoning:
            message |= _reasoning(choice.reasoning)
        if choice.calls:
            message |= {"content": text or None, "tool_calls": [_tool_call(call) for call in choice.calls]}
        if self._with_audio:
            message["audio"] = _audio_id() | _audio_content(text, choice.sound) | _audio_end(choice.finish)
        return self._chat_choice(index, "message", message, choice, choice.finish)

    def chunks(self, index: int, events: list[ChoiceEvent], first: bool) -> list[Json]:
        """The role and the finish each get a chunk of their own, around the chunk for the content."""
        choices = []
        if first:
            opening: Json = {"role": "assistant", "content": ""}
            if self._with_audio:
                opening["audio"] = _audio_id()
            choices.append(self._chat_choice(index, "delta", opening))

        text = _NO_TEXT
        sound = b""
        finish = None
        delta: Json = {}
        for event in events:
            if isinstance(event, TextDelta):
                text = event if text is _NO_TEXT else replace(text, text=text.text + event.text)
                if text.text or text.logprobs or (self._return_token_ids and text.token_ids):
                    delta["content"] = text.text
            elif isinstance(event, ReasoningDelta) and self._with_reasoning:
                delta |= _reasoning(delta.get("reasoning", "") + event.text)
            elif isinstance(event, ToolCallDelta):
                delta.setdefault("tool_calls", []).append({"index": self._calls_sent[index], **_tool_call(event)})
                self._calls_sent[index] += 1
            elif isinstance(event, AudioDelta):
                sound += event.data
            elif isinstance(event, Finish):
                finish = event
        if self._with_audio:
            sound = self._sendable_audio(index, sound, is_last=finish is not None)
            if sound or text.text:
                delta["audio"] = _audio_content(text.text, sound)
        if delta:
            choices.append(self._chat_choice(index, "delta", delta, text))

        if finish:
            closing = {"audio": _audio_end(finish)} if self._with_audio else {}
            choices.append(self._chat_choice(index, "delta", closing, finish=finish))
        return choices

    def _sendable_audio(self, index: int, sound: bytes, is_last: bool) -> bytes:
        """Clients join the deltas' base64, or play each alone. So none but the last is padded, or cuts a sample."""
        sound = self._unsent_audio[index] + sound
        length = len(sound) if is_last else len(sound) // _AUDIO_GROUP_BYTES * _AUDIO_GROUP_BYTES
        self._unsent_audio[index] = sound[length:]
        return sound[:length]

    def _chat_choice(
        self,
        index: int,
        key: str,
        content: Json,
        text: TextDelta | WholeChoice = _NO_TEXT,
        finish: Finish | None = None,
    ) -> Json:
        logprobs = None
        if self._with_logprobs:
            logprobs = {"content": map(logprob_entry, text.logprobs), "refusal": None}
        return self._choice(index, {key: content, "logprobs": logprobs}, text.token_ids, finish)


def _reasoning(text: str) -> Json:
    """Clients know one name or the other."""
    return {"reasoning_content": text, "reasoning": text}


def _tool_call(call: ToolCallDelta) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _audio_id() -> Json:
    return {"id": f"audio_{uuid.uuid4().hex}"}


def _audio_content(text: str, sound: bytes | bytearray) -> Json:
    return {"transcript": text, "data": base64.b64encode(sound).decode()}


def _audio_end(finish: Finish) -> Json:
    """Nothing is stored, so the audio expires at once."""
    return {"expires_at": int(time.time()), "finish_reason": "length" if finish.speech_capped else "stop"}
