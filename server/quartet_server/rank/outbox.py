"""The events that the leading rank has yet to send to its worker.

With many streams and quick steps, the worker and the gateway would spend most of their time on one write for each
token. So a stream's tokens are then kept back for a moment, and leave together. An answer's first and last never wait.
"""

import time

from quartet_server.wire.engine_events import Admitted
from quartet_server.wire.joining import can_join, join
from quartet_server.wire.messages import Tokens
from quartet_server.wire.rank_messages import MOST_HELD_TOKENS, Outcome

SECONDS_PER_WRITE = 0.0004
"""Each stream that waits adds this much to the wait, so that a few streams never do."""
MOST_HELD_SECONDS = 0.1


class Outbox:
    """Only the inference thread uses it. One request's events keep their order."""

    def __init__(self) -> None:
        self.due: list[tuple[int, Outcome]] = []
        self._held: dict[int, Tokens] = {}
        self._before_first_token: set[int] = set()
        self._released_at = 0.0

    def add(self, request_id: int, event: Outcome) -> None:
        held = self._held.pop(request_id, None)
        if isinstance(event, Tokens):
            if held and can_join(held, event):
                event = join(held, event)
                held = None
            is_plain = not (event.finish or event.latents or event.sound or request_id in self._before_first_token)
            if is_plain and not held and len(event.ids) < MOST_HELD_TOKENS:
                self._held[request_id] = event
                return
            self._before_first_token.discard(request_id)
        elif isinstance(event, Admitted):
            self._before_first_token.add(request_id)
        if held:
            self.due.append((request_id, held))
        self.due.append((request_id, event))

    def forget(self, request_id: int) -> None:
        self._held.pop(request_id, None)
        self._before_first_token.discard(request_id)

    def take(self, *, everything: bool = False) -> list[tuple[int, Outcome]]:
        """Returns what is to be sent now."""
        events = self.due
        self.due = []
        now = time.monotonic()
        wait = min(len(self._held) * SECONDS_PER_WRITE, MOST_HELD_SECONDS)
        if self._held and (everything or now - self._released_at >= wait):
            events += self._held.items()
            self._held = {}
            self._released_at = now
        return events
