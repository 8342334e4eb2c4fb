"""A place in a text that is still arriving. Its methods are coroutines, which yield to wait for more."""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import Any, TypeVar

import regex

T = TypeVar("T")
Waiting = Generator[None, None, T]
Match = Any

_NEVER = "\ud800"  # no decoded text has half of a surrogate pair


@lru_cache(maxsize=1024)
def _compiled(pattern: str) -> tuple[Any, Any]:
    """The second pattern never matches whole. So it matches in part just where more text could change the first.

    A pattern may look ahead only at its end. The second reads that text, since a lookahead cannot match in part.
    """
    undecided = f"(?:{pattern.replace('(?=', '(?:')}){_NEVER}"
    return regex.compile(pattern, regex.DOTALL), regex.compile(undecided, regex.DOTALL)


class Cursor:
    """Holds only the text that has not been read, and any that is being recorded."""

    def __init__(self) -> None:
        self.unread = ""
        self.has_ended = False
        self._recorded: list[str] | None = None

    def record(self, already_read: str = "") -> None:
        self._recorded = [already_read]

    def stop_recording(self) -> str:
        recorded = "".join(self._recorded or ())
        self._recorded = None
        return recorded

    def take(self, length: int) -> str:
        taken = self.unread[:length]
        self.unread = self.unread[length:]
        if self._recorded is not None:
            self._recorded.append(taken)
        return taken

    def match(self, pattern: str) -> Waiting[Match | None]:
        """Reads the pattern if the text goes on with it."""
        whole, undecided = _compiled(pattern)
        while not self.has_ended and undecided.match(self.unread, partial=True):
            yield
        found = whole.match(self.unread)
        if found:
            self.take(found.end())
        return found

    def until(self, pattern: str, give: Callable[[str], object]) -> Waiting[Match | None]:
        """Reads through the pattern's next match, or to the end. What lies before it is given out once that is sure."""
        whole, undecided = _compiled(pattern)
        while True:
            found = whole.search(self.unread)
            doubt = None if self.has_ended else undecided.search(self.unread, partial=True)
            is_sure = found and not (doubt and doubt.start() <= found.start())
            before = min((match.start() for match in (found, doubt) if match), default=len(self.unread))
            if before:
                give(self.take(before))
            if is_sure:
                self.take(found.end() - before)
                return found
            if self.has_ended:
                return None
            yield
