"""Charges a request that has ended to its caller, and puts it in the metrics and the log."""

import time
from typing import Any, NamedTuple

from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.metrics import GatewayMetrics
from quartet_server.gateway.usage import UsageAccount
from quartet_server.runtime import logs

CLIENT_LEFT = 499  # nginx's status for a request whose client did not wait for the end


class Ending(NamedTuple):
    """What a request was, and how it ended. The names are labels, so each is empty or is from the settings."""

    route: str
    model: str
    alias: str
    status: int

    @property
    def fields(self) -> dict[str, Any]:
        """What the request's span and its log line have in common."""
        fields = {"route": self.route, "model": self.model, "status": self.status}
        return fields | ({"alias": self.alias} if self.alias else {})


def account_for(metrics: GatewayMetrics, context: RequestContext, ending: Ending, **log_fields: object) -> None:
    route, model, alias, status = ending
    caller = context.policy.caller.name
    timeline = context.timeline
    usage = UsageAccount(context.usage.tokens_so_far(), context.usage.audio_seconds)
    context.policy.quota.charge(usage.total_tokens, time.monotonic())
    metrics.count_usage(caller, model, status, usage)
    metrics.requests.labels(route, model, status).inc()
    if alias:
        metrics.alias_requests.labels(alias, model, status).inc()
    if status == 200:
        metrics.duration.labels(route, model).observe(timeline.seconds)
        for step in timeline.steps:
            metrics.stages.labels(step.model or model, step.stage).observe(step.end - step.start)

    fields = ending.fields | log_fields | {"seconds": round(timeline.seconds, 3)}
    fields |= {f"{kind}_tokens": tokens for kind, tokens in usage.tokens.items()}
    fields |= {"audio_seconds": usage.audio_seconds} if usage.audio_seconds else {}
    fields |= {"caller": caller} if caller else {}
    logs.requests.info("A request ended.", extra={"fields": fields})
