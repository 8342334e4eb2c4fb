"""A worker's Prometheus metrics, read from its state when they are scraped."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from quartet_server.contract.report import ANSWERABLE
from quartet_server.worker.pod import Worker
from quartet_server.worker.residency.controller import Reason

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
_MODEL_GAUGES = {
    "resident": "1 while its weights are in memory.",
    "load_bytes": "What must be free for it to load and answer.",
    "releasable_bytes": "What a release would free.",
    "idle_seconds": "Since its last use.",
}


class PodCollector(Collector):
    def __init__(self, pod: Worker) -> None:
        self._pod = pod

    def collect(self) -> Iterator[Metric]:
        yield from self._of_groups()
        yield from self._of_pod()

    def _of_groups(self) -> Iterator[Metric]:
        groups = {str(group.index): group for group in self._pod.crew.groups}
        runner_stats = [
            (model, index, part, stats)
            for index, group in groups.items()
            for model, parts in group.runner_stats.items()
            for part, stats in parts.items()
        ]
        values: dict[tuple[str, ...], float]
        for kind, fields in ((CounterMetricFamily, _DECODER_COUNTERS), (GaugeMetricFamily, _DECODER_GAUGES)):
            for name, text in fields.items():
                values = {(m, g): getattr(stats, name) for m, g, part, stats in runner_stats if part == "decoder"}
                yield _family(kind, name, text, ["model", "group"], values)
        values = {(m, g, part): stats.steps for m, g, part, stats in runner_stats}
        yield _family(CounterMetricFamily, "steps", "Forward passes.", ["model", "group", "part"], values)
        values = {
            (m, g, part): stats.encoded_items for m, g, part, stats in runner_stats if part in ("visual", "audio")
        }
        yield _family(CounterMetricFamily, "encoded_items", "Files encoded.", ["model", "group", "stage"], values)
        values = {
            (model, index, str(rank), part): size
            for index, group in groups.items()
            for model, loaded in group.loaded.items()
            for rank, parts in enumerate(loaded.weight_bytes)
            for part, size in parts.items()
        }
        yield _family(GaugeMetricFamily, "weight_bytes", "Weights held.", ["model", "group", "rank", "part"], values)
        values = {(index,): group.restarts for index, group in groups.items()}
        yield _family(CounterMetricFamily, "group_restarts", "Restarts after a rank failed.", ["group"], values)

    def _of_pod(self) -> Iterator[Metric]:
        stages, report = self._pod.stages, self._pod.report()
        values: dict[tuple[str, ...], float] = {tuple(labels): size for labels, size in stages.handoff_bytes.items()}
        yield _family(CounterMetricFamily, "handoff_bytes", "KV between pods.", ["model", "direction"], values)
        values = {(name,): stages.fallback_prefills[name] for name in report.models}
        yield _family(CounterMetricFamily, "fallback_prefills", "Prompts that had no prefill pod.", ["model"], values)
        values = {(name,): model.state in ANSWERABLE for name, model in report.models.items()}
        yield _family(GaugeMetricFamily, "model_ready", "1 while it takes requests for the model.", ["model"], values)
        for field, text in _MODEL_GAUGES.items():
            values = {(name,): getattr(model, field) for name, model in report.models.items()}
            yield _family(GaugeMetricFamily, f"model_{field}", text, ["model"], values)
        values = {(name,): model.loads for name, model in self._pod.residency.models.items()}
        yield _family(CounterMetricFamily, "model_loads", "Loads that succeeded.", ["model"], values)
        values = {(m, why): self._pod.residency.evictions[m, why] for m in report.models for why in get_args(Reason)}
        yield _family(CounterMetricFamily, "model_evictions", "Unloads.", ["model", "reason"], values)
        for state in ("running", "waiting"):
            values = {(name,): getattr(model, state) for name, model in report.models.items()}
            yield _family(GaugeMetricFamily, f"requests_{state}", f"Requests {state} here.", ["model"], values)
        for measure in ("budget", "used", "reserved"):
            values = {(device.device,): getattr(device, f"{measure}_bytes") for device in report.devices}
            yield _family(GaugeMetricFamily, f"memory_{measure}_bytes", f"Memory {measure}.", ["device"], values)
        for family, name, measure, text in (
            (GaugeMetricFamily, "embedding_bytes", "held", "Embeddings that requests hold."),
            (GaugeMetricFamily, "embedding_cache_bytes", "idle", "Embeddings kept for later requests."),
            (CounterMetricFamily, "embedding_cache_hits", "hits", "Files that needed no encoder pass of their own."),
        ):
            values = {(stage,): getattr(cache, measure) for stage, cache in stages.caches.items()}
            yield _family(family, name, text, ["stage"], values)


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    text: str,
    labels: list[str],
    values: dict[tuple[str, ...], float],
) -> Metric:
    family = kind(f"quartet_{name}", text, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family
