"""The routes that the kubelet, the operator and Prometheus read: the probes, `/status` and `/metrics`."""

from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from quartet_server.contract.roles import Role
from quartet_server.gateway.http.limits import RequestLimiter
from quartet_server.gateway.http.routes import Documentation, HttpRoute
from quartet_server.gateway.metrics import GatewayMetrics
from quartet_server.gateway.routing.discovery import PodDirectory
from quartet_server.gateway.routing.names import ModelNames
from quartet_server.wire.errors import ServingError


def _version(_: Request) -> Response:
    return JSONResponse({"version": version("quartet")})


class Monitoring:
    """Tells how the gateway, its pods and its models are doing."""

    def __init__(
        self, names: ModelNames, directory: PodDirectory, metrics: GatewayMetrics, limiter: RequestLimiter
    ) -> None:
        self.draining = False
        self._names = names
        self._catalog = names.catalog
        self._directory = directory
        self._metrics = metrics
        self._limiter = limiter

    def routes(self) -> list[HttpRoute]:
        return [
            HttpRoute(["GET"], "/healthz", self._liveness, access="public"),
            HttpRoute(["GET"], "/readyz", self._readiness, access="public"),
            HttpRoute(["GET"], "/health", self._readiness, access="public"),  # as vLLM names it
            HttpRoute(["GET"], "/version", _version, access="public"),
            HttpRoute(["GET"], "/status", self._status, access="key or token", documentation=Documentation()),
            HttpRoute(["GET"], "/metrics", self._scrape, access="public"),
        ]

    @property
    def _is_ready(self) -> bool:
        return self._catalog.has_been_ready and not self.draining

    async def _liveness(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _readiness(self, _: Request) -> Response:
        if not self._is_ready:
            reason = "The gateway is stopping." if self.draining else "No model is ready yet. See /status."
            raise ServingError(503, reason, code="not_ready")
        return JSONResponse({"status": "ok"})

    async def _status(self, _: Request) -> Response:
        pods = [
            {"address": pod.address, "report": pod.report.model_dump(mode="json") if pod.report else None}
            for pod in self._directory.pods
        ]
        models = {name: self._catalog.availability(name)._asdict() for name in self._catalog.names}
        for name, model in models.items():
            notes = self._catalog.notes(name)
            if notes:
                model["notes"] = notes
            adapters = self._catalog.settings(name).adapters
            if adapters:
                model["adapters"] = {adapter: self._catalog.availability(adapter)._asdict() for adapter in adapters}
        aliases = {
            alias: [
                {"name": target.name, "weight": target.weight, **self._names.availability(target)._asdict()}
                for target in targets
            ]
            for alias, targets in self._names.aliases.items()
        }
        return JSONResponse(
            {
                "ready": self._is_ready,
                "pods": pods,
                "models": models,
                "aliases": aliases,
                "wanted": self._directory.wanted,
                "open_requests": self._limiter.open_requests,
            }
        )

    async def _scrape(self, _: Request) -> Response:
        wanted = self._directory.wanted
        for stage in Role:
            self._metrics.wanted.labels(stage).set(stage in wanted)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)
