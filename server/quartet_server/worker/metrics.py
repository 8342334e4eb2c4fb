"""A worker's Prometheus metrics, read from its state when they are scraped. The label `group` is a replica's index."""

from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from quartet_server.contract.report import ANSWERABLE, DeviceReport, ModelReport
from quartet_server.contract.roles import Role
from quartet_server.wire.engine_events import RunnerStats
from quartet_server.worker.embedding_cache import EmbeddingCache
from quartet_server.worker.handlers import Handlers
from quartet_server.worker.pod import Worker
from quartet_server.worker.ranks.group import DataParallelReplica
from quartet_server.worker.residency.actions import EvictionReason
from quartet_server.worker.residency.controller import ResidencyController

# Each key is a field of the decoder's `RunnerStats`, and the name of its metric.
_DECODER_COUNTERS = {
    "prefill_tokens": "Prompt tokens computed here.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "generated_tokens": "Tokens sampled here.",
    "guessed_tokens": "Tokens that prompt lookup guessed.",
    "accepted_tokens": "Those of them that were right.",
    "paused": "Generations sent back to the gateway for lack of KV.",
}
_DECODER_GAUGES = {
    "kv_pages": "Pages in the KV pool.",
    "kv_pages_used": "Pages that admitted requests hold.",
    "kv_pages_cached": "Idle pages that the prefix cache keeps.",
    "kv_host_pages_cached": "Pages in the prefix cache's second level.",
    "forecast_tokens": "The length that a new answer is expected to have.",
}
# Each key is an attribute of `ModelReport`. Its metric has `model_` before it.
_MODEL_GAUGES = {
    "resident": "1 while its weights are in memory.",
    "load_bytes": "What must be free for it to load and answer.",
    "releasable_bytes": "What a release would free.",
    "idle_seconds": "Since its last use.",
}


class PodCollector(Collector):
    """Gives Prometheus all of a worker's metrics."""

    def __init__(self, pod: Worker) -> None:
        self._pod = pod

    def collect(self) -> Iterator[Metric]:
        pod = self._pod
        yield from _runner_metrics(pod.ranks.replicas)
        yield from _replica_metrics(pod.ranks.replicas)
        report = pod.report()
        yield from _handoff_metrics(pod.handlers, report.models)
        yield from _model_metrics(pod.residency, report.models)
        yield from _adapter_metrics(pod, report.models)
        yield from _request_metrics(report.models)
        yield from _memory_metrics(report.devices)
        yield from _embedding_metrics(pod.handlers.caches)


def _runner_metrics(replicas: list[DataParallelReplica]) -> Iterator[Metric]:
    """The work that the ranks have done, and the state of their KV pools."""
    decoder_counters = {field: _counter(field, text, "model", "group") for field, text in _DECODER_COUNTERS.items()}
    decoder_gauges = {field: _gauge(field, text, "model", "group") for field, text in _DECODER_GAUGES.items()}
    decoder_metrics = decoder_counters | decoder_gauges
    steps = _counter("steps", "Forward passes.", "model", "group", "part")
    graph_steps = _counter("graph_steps", "Passes replayed from a CUDA graph.", "model", "group", "part")
    eager_steps = _counter("eager_steps", "Passes that ran without the graph meant for them.", "model", "group", "part")
    encoded_items = _counter("encoded_items", "Files encoded.", "model", "group", "stage")
    for model, group, part, stats in _each_runner(replicas):
        steps.add_metric([model, group, part], stats.steps)
        graph_steps.add_metric([model, group, part], stats.graph_steps)
        eager_steps.add_metric([model, group, part], stats.eager_steps)
        if part == "decoder":
            for field, metric in decoder_metrics.items():
                metric.add_metric([model, group], getattr(stats, field))
        elif part in ("visual", "audio"):
            encoded_items.add_metric([model, group, part], stats.encoded_items)
    yield from decoder_metrics.values()
    yield steps
    yield graph_steps
    yield eager_steps
    yield encoded_items


def _each_runner(replicas: list[DataParallelReplica]) -> Iterator[tuple[str, str, str, RunnerStats]]:
    """The stats of every runner, after its labels: model, group and part."""
    for replica in replicas:
        for model, parts in replica.runner_stats.items():
            for part, stats in parts.items():
                yield model, str(replica.index), part, stats


def _replica_metrics(replicas: list[DataParallelReplica]) -> Iterator[Metric]:
    weights = _gauge("weight_bytes", "Weights held.", "model", "group", "rank", "part")
    restarts = _counter("group_restarts", "Restarts after a rank failed.", "group")
    for replica in replicas:
        group = str(replica.index)
        restarts.add_metric([group], replica.restarts)
        for model, loaded in replica.loaded.items():
            for rank, parts in enumerate(loaded.weight_bytes):
                for part, size in parts.items():
                    weights.add_metric([model, group, str(rank), part], size)
    yield weights
    yield restarts


def _handoff_metrics(handlers: Handlers, models: Mapping[str, ModelReport]) -> Iterator[Metric]:
    handoff_bytes = _counter("handoff_bytes", "KV between pods.", "model", "direction")
    for (model, direction), size in handlers.handoff_bytes.items():
        handoff_bytes.add_metric([model, direction], size)
    yield handoff_bytes

    fallbacks = _counter("fallback_prefills", "Prompts that had no prefill pod.", "model")
    for model in models:
        fallbacks.add_metric([model], handlers.fallback_prefills[model])
    yield fallbacks


def _model_metrics(residency: ResidencyController, models: Mapping[str, ModelReport]) -> Iterator[Metric]:
    ready = _gauge("model_ready", "1 while it takes requests for the model.", "model")
    gauges = {field: _gauge(f"model_{field}", text, "model") for field, text in _MODEL_GAUGES.items()}
    loads = _counter("model_loads", "Loads that succeeded.", "model")
    evictions = _counter("model_evictions", "Unloads.", "model", "reason")
    for name, model in models.items():
        ready.add_metric([name], model.state in ANSWERABLE)
        for field, gauge in gauges.items():
            gauge.add_metric([name], getattr(model, field))
        loads.add_metric([name], residency.models[name].loads)  # the report of a failed model leaves its loads out
        for reason in get_args(EvictionReason):
            evictions.add_metric([name, reason], residency.evictions[name, reason])
    yield ready
    yield from gauges.values()
    yield loads
    yield evictions


def _adapter_metrics(pod: Worker, models: Mapping[str, ModelReport]) -> Iterator[Metric]:
    held = _gauge("adapter_bytes", "LoRA adapters in memory.", "model", "group")
    loads = _counter("adapter_loads", "Times that a LoRA adapter was read into memory.", "model")
    for name in (name for name, model in models.items() if model.adapters):
        loads.add_metric([name], pod.adapters.loads[name])
        for replica in pod.ranks.replicas:
            held.add_metric(
                [name, str(replica.index)], replica.adapters[name].nbytes if name in replica.adapters else 0
            )
    yield held
    yield loads


def _request_metrics(models: Mapping[str, ModelReport]) -> Iterator[Metric]:
    running = _gauge("requests_running", "Requests running here.", "model")
    waiting = _gauge("requests_waiting", "Requests waiting here.", "model")
    for name, model in models.items():
        running.add_metric([name], model.running)
        waiting.add_metric([name], model.waiting)
    yield running
    yield waiting


def _memory_metrics(devices: list[DeviceReport]) -> Iterator[Metric]:
    budget = _gauge("memory_budget_bytes", "Memory budget.", "device")
    used = _gauge("memory_used_bytes", "Memory used.", "device")
    reserved = _gauge("memory_reserved_bytes", "Memory reserved.", "device")
    by_name = {device.name: device for device in devices}  # a name may have only one sample
    for name, device in by_name.items():
        budget.add_metric([name], device.budget_bytes)
        used.add_metric([name], device.used_bytes)
        reserved.add_metric([name], device.reserved_bytes)
    yield budget
    yield used
    yield reserved


def _embedding_metrics(caches: Mapping[Role, EmbeddingCache]) -> Iterator[Metric]:
    held = _gauge("embedding_bytes", "Embeddings that requests hold.", "stage")
    idle = _gauge("embedding_cache_bytes", "Embeddings kept for later requests.", "stage")
    hits = _counter("embedding_cache_hits", "Files that needed no encoder pass of their own.", "stage")
    for stage, cache in caches.items():
        held.add_metric([stage], cache.held_bytes)
        idle.add_metric([stage], cache.idle_bytes)
        hits.add_metric([stage], cache.hits)
    yield held
    yield idle
    yield hits


def _counter(name: str, help_text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"quartet_{name}", help_text, labels=labels)


def _gauge(name: str, help_text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"quartet_{name}", help_text, labels=labels)
