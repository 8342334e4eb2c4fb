"""An OpenTelemetry collector that prints each span's trace id and service. It is the toolbox pod's own process."""

from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            attributes = {attribute.key: attribute.value.string_value for attribute in group.resource.attributes}
            for scope in group.scope_spans:
                for span in scope.spans:
                    print(span.trace_id.hex(), attributes["service.name"], flush=True)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        """The pod's log is to hold only the spans."""


if __name__ == "__main__":
    HTTPServer(("", 4318), Handler).serve_forever()
