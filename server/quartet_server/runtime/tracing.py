"""One OpenTelemetry trace for a request, across its pods. Without an endpoint, the SDK is not even imported."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from quartet_server.runtime.logs import REQUEST_ID_HEADER, request_id

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")

_tracer: Any = None


@contextmanager
def exporting(role: str) -> Iterator[None]:
    """Exports this process's spans until the block is left, if the environment names an endpoint."""
    global _tracer
    if not any(map(os.environ.get, _ENDPOINT_VARIABLES)):
        yield
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    defaults = Resource.create({"service.name": f"quartet-{role}", "service.instance.id": socket.gethostname()})
    # `create` puts its attributes over OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES, which are to win.
    provider = TracerProvider(resource=defaults.merge(OTELResourceDetector().detect()))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _tracer = provider.get_tracer("quartet")
    try:
        yield
    finally:
        provider.shutdown()


@contextmanager
def serving(name: str, headers: Mapping[str, str], fields: dict[str, Any]) -> Iterator[None]:
    """Opens a span under the caller's. The span gets `fields` as they are at the end, and never an error's text."""
    if _tracer is None:
        yield
        return
    from opentelemetry import trace

    parent = _propagator().extract(headers)
    without_errors = {"record_exception": False, "set_status_on_exception": False}
    with _tracer.start_as_current_span(name, parent, trace.SpanKind.SERVER, **without_errors) as span:
        try:
            yield
        finally:
            attributes = fields | {"request_id": request_id.get()}
            span.set_attributes({f"quartet.{name}": value for name, value in attributes.items()})
            if fields.get("status", 0) >= 500:
                span.set_status(trace.StatusCode.ERROR)
            fields["trace_id"] = trace.format_trace_id(span.get_span_context().trace_id)


def onward_headers() -> dict[str, str]:
    """The headers that carry this request's id and trace on to a call to another pod."""
    headers = {REQUEST_ID_HEADER: request_id.get()}
    if _tracer is not None:
        _propagator().inject(headers)
    return headers


def _propagator() -> Any:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()
