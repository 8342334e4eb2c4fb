"""The name under which a process's spans are exported."""

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

from quartet_server.runtime import tracing


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({}, "quartet-decode"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "team=a"}, "quartet-decode"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=theirs"}, "theirs"),
        ({"OTEL_SERVICE_NAME": "mine", "OTEL_RESOURCE_ATTRIBUTES": "service.name=theirs"}, "mine"),
    ],
)
def test_opentelemetrys_variables_name_the_service(monkeypatch, variables, name):
    exported = []
    monkeypatch.setattr(OTLPSpanExporter, "export", lambda _, spans: exported.extend(spans))
    monkeypatch.setattr(tracing, "_tracer", tracing._tracer)
    for variable, value in {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318", **variables}.items():
        monkeypatch.setenv(variable, value)
    with tracing.exporting("decode"), tracing.serving("generate", {}, {}):
        pass
    assert [span.resource.attributes["service.name"] for span in exported] == [name]
