"""What the gateway counts. A `model` label is always a configured name, or empty."""

from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from quartet_server.gateway.memory import MemoryBudget
from quartet_server.gateway.usage import UsageAccount

_SECONDS_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class GatewayMetrics:
    """The gateway's Prometheus metrics, in a registry of their own."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "quartet_gateway_requests_total",
            "Requests that have ended. The status is 499 where the client left, and the error's where a stream broke.",
            ["route", "model", "status"],
            registry=registry,
        )
        self.open = Gauge("quartet_gateway_open_requests", "Requests being answered.", registry=registry)
        self.held = Gauge("quartet_gateway_held_requests", "Waits for a pod or a model.", registry=registry)
        self.wanted = Gauge(
            "quartet_gateway_wanted", "1 while requests want the stage, or did just now.", ["stage"], registry=registry
        )
        self.stages = Histogram(
            "quartet_gateway_stage_seconds",
            "The time of each call to a stage, its wait there included.",
            ["model", "stage"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self.retries = Counter(
            "quartet_gateway_retries_total", "Attempts made again because a pod failed.", ["model"], registry=registry
        )
        self.moves = Counter(
            "quartet_gateway_moves_total",
            "Generations sent on to a decode pod, because theirs was `full`, `draining` or `lost`.",
            ["model", "reason"],
            registry=registry,
        )
        self.capped = Counter(
            "quartet_gateway_speech_capped_total",
            "Pieces of speech that were cut off at the length that their text allows.",
            ["model"],
            registry=registry,
        )
        self.tokens = Counter(
            "quartet_gateway_tokens_total", "Tokens, as in `usage`.", ["model", "kind"], registry=registry
        )
        self.caller_requests = Counter(
            "quartet_gateway_caller_requests_total",
            "Requests that have ended, by the entry of the key Secret that they came with.",
            ["caller", "model", "status"],
            registry=registry,
        )
        self.caller_tokens = Counter(
            "quartet_gateway_caller_tokens_total",
            "Each caller's tokens, as in `usage`. The `cached` ones are among the `prompt` ones.",
            ["caller", "model", "kind"],
            registry=registry,
        )
        self.caller_audio = Counter(
            "quartet_gateway_caller_audio_seconds_total",
            "The sound that each caller has had transcribed or translated, as in `usage`.",
            ["caller", "model"],
            registry=registry,
        )
        self.alias_requests = Counter(
            "quartet_gateway_alias_requests_total",
            "Requests for an alias that have ended, by the target that they went to.",
            ["alias", "model", "status"],
            registry=registry,
        )
        self.duration = Histogram(
            "quartet_gateway_request_seconds",
            "From the arrival of a request to the end of its successful answer.",
            ["route", "model"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self.first_token = Histogram(
            "quartet_gateway_first_token_seconds",
            "From the arrival of a chat or completion request to its first token.",
            ["model"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self.sessions = Gauge("quartet_gateway_realtime_sessions", "Open Realtime sessions.", registry=registry)
        self.turn_wait = Histogram(
            "quartet_gateway_realtime_wait_seconds",
            "From the end of a turn, or from `response.create`, to the first sound or text of its answer.",
            ["model"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self.pauses = Counter(
            "quartet_gateway_realtime_pauses_total",
            "Pauses in which work on a turn began ahead. It was `kept`, or `dropped` because the speaker went on.",
            ["model", "outcome"],
            registry=registry,
        )

    def follow(self, memory: MemoryBudget) -> None:
        """Adds gauges that read the memory budget when they are scraped."""
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "memory_budget_bytes": ("The memory that requests may hold together.", lambda: memory.capacity),
            "memory_held_bytes": ("The memory that open requests are charged for.", lambda: memory.used),
            "memory_waiting_requests": ("Requests whose bodies wait for memory.", lambda: memory.waiting),
        }
        for name, (description, read) in gauges.items():
            Gauge(f"quartet_gateway_{name}", description, registry=self.registry).set_function(read)

    def count_usage(self, caller: str, model: str, status: int, usage: UsageAccount) -> None:
        self.caller_requests.labels(caller, model, status).inc()
        for kind, tokens in usage.tokens.items():
            self.caller_tokens.labels(caller, model, kind).inc(tokens)
        if usage.audio_seconds:
            self.caller_audio.labels(caller, model).inc(usage.audio_seconds)

    def add_models(self, models: Iterable[str]) -> None:
        """Starts the models' rare counters at 0, since a counter that first appears at 1 has no rate."""
        for model in models:
            self.retries.labels(model)
            for reason in ("full", "draining", "lost"):
                self.moves.labels(model, reason)
