"""An answer as a list of blocks, each a thought, a text or a call, which open, grow and close one after another."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from quartet_server.gateway.pipelines.events import (
    ArgumentsDelta,
    CallStart,
    ChoiceEvent,
    Finish,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)

_CHECKS_EACH_DOUBLING = 64  # each check reads all the arguments, so the pieces grow with them to keep the cost linear


@dataclass(eq=False)
class Block:
    """A thought, a text, or a call, whose content is its arguments."""

    kind: Literal["thought", "text", "call"]
    call_id: str = ""
    name: str = ""
    data: bytearray = field(default_factory=bytearray)
    """The content that has been given out so far, as UTF-8."""

    @property
    def content(self) -> str:
        return self.data.decode()


@dataclass(frozen=True)
class Opened:
    block: Block


@dataclass(frozen=True)
class Grew:
    block: Block
    text: str


@dataclass(frozen=True)
class Closed:
    """A block has ended. A call that is broken or cut short is never closed, since that is when clients run one."""

    block: Block
    is_cut: bool = False
    """The limit on tokens ended this thought or text."""


Change = Opened | Grew | Closed


class BlockReader:
    """Turns one choice's events into the changes to its blocks."""

    finish: Finish
    """This is set by the last event."""

    def __init__(self) -> None:
        self.has_broken_call = False
        self._block: Block | None = None
        self._held = ""
        """What the block has not given out yet. A block is not opened until it gives something out."""
        self._checked_length = 0
        """How long the open call's arguments were when they were last read as JSON."""

    def push(self, event: ChoiceEvent) -> Iterator[Change]:
        match event:
            case TextDelta(text=text) | ReasoningDelta(text=text) if text:
                yield from self._write("text" if isinstance(event, TextDelta) else "thought", text)
            case CallStart():
                yield from self._begin(Block("call", event.id, event.name))
            case ArgumentsDelta():
                yield from self._write_arguments(event.text)
            case ToolCallDelta():
                yield from self._complete(event)
            case Finish():
                self.finish = event
                yield from self._end(is_cut=event.reason == "length")

    def _write(self, kind: Literal["thought", "text"], text: str) -> Iterator[Change]:
        """White space alone, such as that between two calls, makes no block."""
        if self._block is None or self._block.kind != kind:
            yield from self._begin(Block(kind))
        assert self._block
        self._held += text
        if self._block.data or not text.isspace():
            yield from self._give_out(len(self._held))

    def _write_arguments(self, text: str) -> Iterator[Change]:
        """Until a call is whole, it gives out only what begins valid JSON and does not complete it.

        Some clients run any call whose arguments parse, and Anthropic's SDK raises at those that never could.
        """
        assert self._block
        self._held += text
        length = len(self._block.data) + len(self._held)
        if (length - self._checked_length) * _CHECKS_EACH_DOUBLING < length:
            return
        self._checked_length = length
        ready = self._held.rstrip("} \t\r\n")
        if _is_unfinished_json(self._block.content + ready):
            yield from self._give_out(len(ready))

    def _complete(self, call: ToolCallDelta) -> Iterator[Change]:
        if self._block is None or self._block.call_id != call.id:
            yield from self._begin(Block("call", call.id, call.name))
        block = self._block
        assert block
        self._held = call.arguments[len(block.content) :]
        yield from self._give_out(len(self._held))
        self._block = None
        yield Closed(block)

    def _give_out(self, length: int) -> Iterator[Change]:
        block = self._block
        assert block
        text = self._held[:length]
        self._held = self._held[length:]
        if text:
            if not block.data:
                yield Opened(block)
            block.data += text.encode()
            yield Grew(block, text)

    def _begin(self, block: Block) -> Iterator[Change]:
        yield from self._end()
        self._block = block
        self._checked_length = 0

    def _end(self, is_cut: bool = False) -> Iterator[Change]:
        block = self._block
        self._block = None
        self._held = ""
        if block and block.kind == "call":
            self.has_broken_call = True
        elif block and block.data:
            yield Closed(block, is_cut)


def _is_unfinished_json(text: str) -> bool:
    """Tells whether a text is sure to begin valid JSON. One that stops inside `true` or an escape is not sure yet."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return error.pos == len(text) or error.msg.startswith("Unterminated string")
    except (ValueError, RecursionError):  # a number that is too long, or nesting that is too deep
        pass
    return False
