"""What pipelines and routing know of a request besides its content, whatever protocol brought it."""

from dataclasses import dataclass, field
from typing import Self

from quartet_server.contract.limits import Limits
from quartet_server.gateway.callers import CallerPolicy
from quartet_server.gateway.memory import DEFAULT_MEMORY_BYTES, MemoryAccount, MemoryBudget
from quartet_server.gateway.timeline import Timeline
from quartet_server.gateway.usage import UsageAccount
from quartet_server.runtime import logs
from quartet_server.wire.claim import Claim, current_claim


@dataclass(frozen=True)
class RequestContext:
    """One request's id and caller, its limits, the memory that it holds, and the records of its time and its usage.

    A request has no deadline: it lasts until it is answered or its task is cancelled.
    """

    id: str
    limits: Limits
    timeline: Timeline
    memory: MemoryAccount
    """Whatever grows with what the request asks for is charged here before it is made."""
    policy: CallerPolicy = field(default_factory=CallerPolicy)
    usage: UsageAccount = field(default_factory=UsageAccount)

    @classmethod
    def begin(
        cls, request_id: str, limits: Limits, memory: MemoryAccount | None = None, policy: CallerPolicy | None = None
    ) -> Self:
        """Starts the request's clock. This task's log lines get its id, and its calls to workers a claim as well.

        Without `memory`, the request has a default gateway's budget to itself.
        """
        logs.request_id.set(request_id)
        policy = policy or CallerPolicy()
        current_claim.set(Claim(caller=policy.caller))
        return cls(
            request_id, limits, Timeline(), memory or MemoryAccount(MemoryBudget(DEFAULT_MEMORY_BYTES // 2)), policy
        )
