"""What pipelines and routing know of a request besides its content, whatever protocol brought it."""

from dataclasses import dataclass
from typing import Self

from quartet_server.contract.limits import Limits
from quartet_server.gateway.memory import DEFAULT_MEMORY_BYTES, MemoryAccount, MemoryBudget
from quartet_server.gateway.timeline import Timeline
from quartet_server.runtime import logs
from quartet_server.wire.claim import Claim, current_claim


@dataclass(frozen=True)
class RequestContext:
    """One request's id, the limits that apply to it, the memory that it holds, and the record of where its time went.

    A request has no deadline: it lasts until it is answered or its task is cancelled.
    """

    id: str
    limits: Limits
    timeline: Timeline
    memory: MemoryAccount
    """Whatever grows with what the request asks for is charged here before it is made."""

    @classmethod
    def begin(cls, request_id: str, limits: Limits, memory: MemoryAccount | None = None) -> Self:
        """Starts the request's clock. This task's log lines get its id, and its calls to workers a claim as well.

        Without `memory`, the request has a default gateway's budget to itself.
        """
        logs.request_id.set(request_id)
        current_claim.set(Claim())
        return cls(request_id, limits, Timeline(), memory or MemoryAccount(MemoryBudget(DEFAULT_MEMORY_BYTES // 2)))
