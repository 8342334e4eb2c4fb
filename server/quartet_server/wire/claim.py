"""On whose behalf a call between pods is made.

One request of a client can become many calls: one for each choice, image or sentence, and more from pod to pod. They
all carry the request's claim, so that a pod can count them as one. It travels in headers, as the request's id does.
That id cannot stand in for it, since a client may choose its own, and give the same to many requests.
"""

import secrets
from collections import Counter
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

from quartet_server.contract.roles import Role

_CLAIMANT_HEADER = "x-quartet-claimant"
_ISOLATED_HEADER = "x-quartet-isolated-in"
_CALLER_HEADER = "x-quartet-caller"
_PRIORITY_HEADER = "x-quartet-priority"


class Caller(NamedTuple):
    """Whose key a request came with. All requests that have no named key are one caller's."""

    name: str = ""
    priority: int = 0
    """The highest goes first."""


UNNAMED = Caller()


@dataclass(frozen=True)
class Claim:
    """The request that a call belongs to."""

    claimant: str = field(default_factory=lambda: secrets.token_hex(8))
    """The same in all of a request's calls. Queues are bounded, and ranks shared, by claimant and not by call."""
    isolated_in: Counter[Role] = field(default_factory=Counter)
    """The stages in which the request is to run alone, because it may be what crashed them.

    Each has the number of the request's calls that were lost there and have not yet been made good.
    """
    caller: Caller = UNNAMED

    def is_isolated_in(self, *stages: Role) -> bool:
        return any(self.isolated_in[stage] > 0 for stage in stages)

    def headers(self) -> dict[str, str]:
        headers = {_CLAIMANT_HEADER: self.claimant, _ISOLATED_HEADER: ",".join(+self.isolated_in)}
        if self.caller != UNNAMED:
            headers |= {_CALLER_HEADER: quote(self.caller.name), _PRIORITY_HEADER: str(self.caller.priority)}
        return headers

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> Self:
        """Reads a call's claim. A call that has none, as from a pod of an older release, is a claimant by itself."""
        if _CLAIMANT_HEADER not in headers:
            return cls()
        names = headers.get(_ISOLATED_HEADER, "").split(",")
        caller = Caller(unquote(headers.get(_CALLER_HEADER, "")), int(headers.get(_PRIORITY_HEADER, 0)))
        return cls(headers[_CLAIMANT_HEADER], Counter(stage for stage in Role if stage in names), caller)


current_claim: ContextVar[Claim | None] = ContextVar("current_claim", default=None)
"""The claim of the request that this task works for. `WorkerClient` passes it on with every call."""
