"""An answer's blocks as the content of a message, and as the events that build it up."""

import uuid
from collections.abc import Iterator

import msgspec

from quartet_server.gateway.agents.blocks import Block, Change, Closed, Grew, Opened
from quartet_server.gateway.agents.seals import seal
from quartet_server.gateway.agents.sending import BlockShaper, Json
from quartet_server.gateway.anthropic.errors import error_body
from quartet_server.gateway.pipelines.events import Finish, Usage
from quartet_server.wire.errors import ServingError

_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageShaper(BlockShaper):
    """A broken call gets no `content_block_stop`, and no place in a whole message."""

    def __init__(self, model: str, shows_thoughts: bool) -> None:
        self._shows_thoughts = shows_thoughts
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._closed: list[Block] = []
        self._index = -1
        self._ending: Json = {}

    def begin(self, prompt_tokens: int) -> Iterator[Json]:
        """How much of the prompt was cached is told at the end, by usage that replaces this."""
        usage = _usage(Usage(prompt_tokens, completion_tokens=0, cached_tokens=0))
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def change(self, change: Change) -> Iterator[Json]:
        block = change.block
        match change:
            case Opened():
                self._index += 1
                yield {"type": "content_block_start", "index": self._index, "content_block": _empty(block)}
            case Grew() if block.kind != "thought" or self._shows_thoughts:
                delta_type, key = _DELTAS[block.kind]
                yield self._delta({"type": delta_type, key: change.text})
            case Closed():
                self._closed.append(block)
                if block.kind == "thought":
                    yield self._delta({"type": "signature_delta", "signature": self._signature(block)})
                yield {"type": "content_block_stop", "index": self._index}

    def end(self, finish: Finish, has_broken_call: bool, usage: Usage) -> Iterator[Json]:
        # Only `max_tokens` tells a client that the last block is unfinished, whatever broke it.
        if finish.reason == "length" or has_broken_call:
            reason = "max_tokens"
        elif any(block.kind == "call" for block in self._closed):
            reason = "tool_use"
        else:
            reason = "end_turn" if finish.stop_string is None else "stop_sequence"
        stop = {"stop_reason": reason, "stop_sequence": finish.stop_string if reason == "stop_sequence" else None}
        self._ending = {**stop, "usage": _usage(usage)}
        yield {"type": "message_delta", "delta": stop, "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def fail(self, error: ServingError) -> Iterator[Json]:
        yield error_body(error)

    def whole(self) -> Json:
        return {**self._head, "content": map(self._filled, self._closed), **self._ending}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _signature(self, thought: Block) -> str:
        """Clients drop a thought that has no signature. One that is not shown comes back to the model in it."""
        return seal("" if self._shows_thoughts else thought.content)

    def _filled(self, block: Block) -> Json:
        content: Json
        if block.kind == "thought":
            content = {"thinking": block.content if self._shows_thoughts else "", "signature": self._signature(block)}
        elif block.kind == "text":
            content = {"text": block.content}
        else:
            content = {"input": msgspec.Raw(bytes(block.data))}
        return _empty(block) | content


def _empty(block: Block) -> Json:
    if block.kind == "thought":
        return {"type": "thinking", "thinking": "", "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}


def _usage(usage: Usage) -> Json:
    """Unlike OpenAI's, these `input_tokens` leave out the cached ones."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
