"""A worker's Prometheus metrics, read from its state when they are scraped."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from quartet_server.worker.pod import Pod

_DECODER_COUNTERS = {
    "prefill_tokens": "Prompt tokens computed here.",
    "generated_tokens": "Tokens sampled here.",
}
_DECODER_GAUGES = {
    "kv_pages": "Pages in the KV pool.",
    "kv_pages_reserved": "Pages promised to admitted requests.",
}


class PodCollector(Collector):
    def __init__(self, pod: Pod) -> None:
        self._pod = pod

    def collect(self) -> Iterator[Metric]:
        pod, report = self._pod, self._pod.report()
        tallies = [(m, part, tally) for m, parts in pod.rank.tallies.items() for part, tally in parts.items()]
        values: dict[tuple[str, ...], float]
        for kind, fields in ((CounterMetricFamily, _DECODER_COUNTERS), (GaugeMetricFamily, _DECODER_GAUGES)):
            for name, text in fields.items():
                values = {(model,): getattr(tally, name) for model, part, tally in tallies if part == "decoder"}
                yield _family(kind, name, text, ["model"], values)
        values = {(model, part): tally.steps for model, part, tally in tallies}
        yield _family(CounterMetricFamily, "steps", "Forward passes.", ["model", "part"], values)
        values = {(model, part): tally.encoded_items for model, part, tally in tallies if part != "decoder"}
        yield _family(CounterMetricFamily, "encoded_items", "Images and recordings.", ["model", "stage"], values)
        values = {tuple(labels): size for labels, size in pod.stages.handoff_bytes.items()}
        yield _family(CounterMetricFamily, "handoff_bytes", "KV between pods.", ["model", "direction"], values)

        loaded = {name: model.loaded for name, model in pod.registry.models.items() if model.loaded}
        values = {(name, part): size for name, model in loaded.items() for part, size in model.weight_bytes.items()}
        yield _family(GaugeMetricFamily, "weight_bytes", "Weights in memory.", ["model", "part"], values)
        values = {(name,): model.state == "ready" for name, model in report.models.items()}
        yield _family(GaugeMetricFamily, "model_ready", "1 once the model has loaded.", ["model"], values)
        for state in ("running", "waiting"):
            values = {(name,): getattr(model, state) for name, model in report.models.items()}
            yield _family(GaugeMetricFamily, f"requests_{state}", f"Requests {state} here.", ["model"], values)
        for measure in ("budget", "used"):
            values = {(device.device,): getattr(device, f"{measure}_bytes") for device in report.devices}
            yield _family(GaugeMetricFamily, f"memory_{measure}_bytes", f"Memory {measure}.", ["device"], values)
        yield GaugeMetricFamily("quartet_embedding_bytes", "Embeddings held for requests.", pod.stages.embeddings.size)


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
