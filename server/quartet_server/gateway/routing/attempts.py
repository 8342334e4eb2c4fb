"""How often, and how, a request is sent again after its pods have failed.

The request itself may be what kills them. So after a loss it is isolated in the stage where that happened: the next
worker runs it alone, and if that worker dies too, the request fails (see `worker.ranks.isolation`).

| What was lost with the request in it | The request is isolated                                                   |
|--------------------------------------|---------------------------------------------------------------------------|
| A rank                               | At once.                                                                  |
| A whole pod                          | From the second loss, since pods often go for reasons of their own.       |
"""

from collections import Counter

from quartet_server.contract.roles import Role
from quartet_server.gateway.metrics import GatewayMetrics
from quartet_server.gateway.routing.dispatch import AttemptError
from quartet_server.wire.claim import Claim, current_claim
from quartet_server.wire.errors import ServingError

ATTEMPTS = 5
"""The most attempts in a row that may fail without a token between them."""


class Attempts:
    """The failed attempts in a row of one generation, or of one call that has a single result."""

    def __init__(self, metrics: GatewayMetrics, model: str) -> None:
        self.failed = 0
        self._retries = metrics.retries
        self._model = model
        self._claim = current_claim.get() or Claim()
        self._has_lost_a_pod = False
        """A token does not clear this, since a request may get one before each pod that it kills."""
        self._isolated_in: Counter[Role] = Counter()
        """What this has added to the claim, which the request's other generations share."""

    def fail(self, error: AttemptError) -> None:
        """Returns if another attempt may be made, and raises otherwise."""
        if error.code == "displaced":  # it made way for another request's trial, and nothing has failed
            return
        self.failed += 1
        if self.failed == ATTEMPTS:  # as a plain error, or a chat would try its transcriptions all over again
            code = "worker_lost" if error.code == "rank_lost" else error.code
            raise ServingError(503, error.message, code=code) from error
        self._retries.labels(self._model).inc()
        if error.code in ("rank_lost", "worker_lost") and error.param:
            if error.code == "rank_lost" or self._has_lost_a_pod:
                self._isolated_in[Role(error.param)] += 1
                self._claim.isolated_in[Role(error.param)] += 1
            self._has_lost_a_pod = True

    def succeed(self) -> None:
        """Notes a token or a result, which begins the count anew and ends any isolation."""
        if self.failed:
            self.failed = 0
            self._claim.isolated_in.subtract(self._isolated_in)
            self._isolated_in.clear()
