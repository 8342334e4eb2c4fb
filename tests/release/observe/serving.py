"""What a running deployment offers: its routes and their answers, its errors, metrics, logs and reports."""

import base64
import collections
import contextlib
import json
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import NoneType
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from scripts.demo import drawing
from tests.release.observe.source import declared_labels
from tests.support.deployment import PIPER, SMOLVLM, TOKEN, WHISPER, eventually, fetch, serve

API_KEY = "a-key-for-tests"
REQUEST_ID = "the-logged-request"
MODELS = [
    {"name": "chat", "uri": f"hf://{SMOLVLM}", "imageDetail": "low", "speakWith": "voice", "maxContext": 256},
    {"name": "whisper", "uri": f"hf://{WHISPER}"},
    {"name": "voice", "uri": f"hf://{PIPER}"},
    {"name": "embed", "uri": "hf://sentence-transformers/all-MiniLM-L6-v2"},
    {"name": "rerank", "uri": "hf://cross-encoder/ms-marco-MiniLM-L6-v2"},
    {"name": "classify", "uri": "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"},
]
JSON_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    NoneType: "null",
}
FIXED_FIELDS = ("object", "role", "owned_by")
"""In an answer, the values of these fields are part of the API. Of the others, only the type is."""
FIXED_LABELS = ("route", "stage", "part", "kind", "direction", "reason", "le")
"""Queries select on the values of these labels. The others' values come from the deployment."""


class Reply(NamedTuple):
    status: int
    media_type: str
    body: bytes


class Gateway:
    """A plain HTTP client, so that no library stands between the gateway's bytes and the record."""

    def __init__(self, url):
        self._url = url

    def send(self, path, body=None, key=API_KEY, headers=None):
        """Sends a GET, or with a body a POST. A dict goes as JSON."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"} | (headers or {})
        try:
            response = urllib.request.urlopen(urllib.request.Request(self._url + path, data, headers), timeout=300)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Reply(response.status, response.headers.get_content_type(), response.read())

    def chat(self, *parts, headers=None, **fields):
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Say hello."}]}]
        body = {"model": "chat", "messages": messages, "temperature": 0, "max_tokens": 3}
        return self.send("/v1/chat/completions", body | fields, headers=headers)

    def upload(self, path, recording, **fields):
        parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in ({"model": "whisper"} | fields).items()]
        parts.append(b'name="file"; filename="sound"\r\n\r\n' + recording)
        body = b"".join(b"--boundary\r\nContent-Disposition: form-data; %b\r\n" % part for part in parts)
        headers = {"Content-Type": "multipart/form-data; boundary=boundary"}
        return self.send(path, body + b"--boundary--\r\n", headers=headers)


@contextlib.contextmanager
def answering(body):
    """Gives the URL of a server that answers every request with this body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            """The requests are of no interest."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def observe(tree, scratch):
    """Runs `quartet serve` with a model of every task, and one that cannot load. Returns the observations by name."""
    (scratch / "empty").mkdir()
    environment = {"QUARTET_API_KEY": API_KEY, "QUARTET_LOG_FORMAT": "json"}
    with answering(b"") as collector_url:
        spec = {
            "models": [*MODELS, {"name": "broken", "uri": f"file://{scratch / 'empty'}"}],
            "prefill": {"replicas": 1},
            "decode": {"replicas": 1},
            "gateway": {"fetchMedia": False},
            "tracing": {"endpoint": collector_url},
        }
        with serve(scratch, spec, environment) as deployment:
            gateway = Gateway(deployment.url)
            recording = (tree.examples / "question.mp3").read_bytes()
            observations = {
                "openapi": json.loads(gateway.send("/openapi.json").body),
                "answers": _answers(gateway, recording),
                "errors": _errors(gateway, recording, collector_url),
                "logs": _log_fields(gateway, scratch / "serve.log"),
                "status": json.loads(gateway.send("/status").body),
            }
            workers = [f"http://{pod['address']}" for pod in observations["status"]["pods"]]
            observations["metrics"] = {"gateway": _metrics(tree, [deployment.url]), "worker": _metrics(tree, workers)}
    observations["answers"]["exit code after Ctrl-C"] = deployment.process.returncode
    # The reports are kept as samples of their format. What they say of this machine is not wanted.
    for number, pod in enumerate(observations["status"]["pods"]):
        pod["report"]["pod"] = f"pod-{number}"
    observations["status"] = json.loads(json.dumps(observations["status"]).replace(str(scratch), "/models"))
    return observations


def field_types(*documents):
    """Returns the path of every field in these JSON documents, with the types that it has besides null.

    A list's items share one path, as do the documents, so it does not matter how a stream was cut into events.
    """
    types = collections.defaultdict(set)

    def visit(value, path):
        is_fixed = path.rpartition(".")[2] in FIXED_FIELDS
        types[path].add(repr(value) if is_fixed else JSON_TYPES[type(value)])
        if isinstance(value, dict):
            for name, field in value.items():
                visit(field, f"{path}.{name if name.isidentifier() else '*'}")  # a completion's tokens are keys
        if isinstance(value, list):
            for item in value:
                visit(item, f"{path}[]")

    for document in documents:
        visit(document, "$")
    return {path: sorted(names - {"null"}) for path, names in types.items()}


def _image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def _data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def _answers(gateway, recording):
    picture = _image_part(_data_url(drawing()))
    extras = {"logprobs": True, "top_logprobs": 1, "return_token_ids": True, "return_timings": True}
    unused_fields = {"user": "someone", "metadata": {"a": "b"}, "store": True, "prompt_cache_key": "key"}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    completion = {"model": "chat", "prompt": "One, two,", "temperature": 0, "max_tokens": 2, "logprobs": 1}
    replies = {
        "chat": gateway.chat(picture, **extras, **unused_fields),
        "chat, streamed": gateway.chat(**extras, **stream),
        "chat, spoken": gateway.chat(modalities=["text", "audio"], audio={"voice": "alloy", "format": "wav"}),
        "completions": gateway.send("/v1/completions", completion),
        "completions, streamed": gateway.send("/v1/completions", completion | stream),
        "encode": gateway.send("/v1/encode", {"model": "chat", "content": [picture]}),
        "transcriptions": gateway.upload("/v1/audio/transcriptions", recording, response_format="verbose_json"),
        "translations": gateway.upload("/v1/audio/translations", recording),
        "speech": gateway.send("/v1/audio/speech", {"model": "voice", "input": "Hello.", "voice": "alloy"}),
        "embeddings": gateway.send("/v1/embeddings", {"model": "embed", "input": "A cat."}),
        "rerank": gateway.send("/v1/rerank", {"model": "rerank", "query": "cats", "documents": ["Cats purr."]}),
        "classify": gateway.send("/v1/classify", {"model": "classify", "input": "A fine film."}),
    }
    for path in ("/v1/models", "/v1/models/chat", "/v1/audio/voices", "/status"):
        replies[f"GET {path}"] = gateway.send(path)
    for path in ("/", "/healthz", "/readyz", "/metrics"):
        replies[f"GET {path}"] = gateway.send(path, key="not-needed")
    answers = {name: _describe_reply(reply) for name, reply in replies.items()}
    # The reports have a schema of their own, and an entry of `wanted` lasts only for seconds.
    status_fields = answers["GET /status"].get("body", {})
    for path in list(status_fields):
        if path.startswith(("$.pods[].report.", "$.wanted[]")):
            del status_fields[path]
    return answers


def _describe_reply(reply):
    description = {"status": reply.status, "media type": reply.media_type}
    if reply.media_type == "application/json":
        description["body"] = field_types(json.loads(reply.body))
    if reply.media_type == "text/event-stream":
        *events, last_event = [line.removeprefix("data: ") for line in reply.body.decode().splitlines() if line]
        description["events"] = field_types(*map(json.loads, events))
        description["last event"] = last_event
    return description


def _errors(gateway, recording, own_url):
    bad_schema = {"type": "json_schema", "json_schema": {"name": "bad", "schema": {"type": "no-such-type"}}}
    replies = {
        "a body that is not JSON": gateway.send("/v1/chat/completions", b"{"),
        "a body that is too large": gateway.send("/v1/chat/completions", b"", headers={"Content-Length": str(2**30)}),
        "a value out of range": gateway.chat(temperature=9),
        "a missing field": gateway.send("/v1/chat/completions", {"model": "chat"}),
        "an unknown field": gateway.chat(no_such_field=1),
        "an unknown language": gateway.upload("/v1/audio/transcriptions", recording, language="xx"),
        "an unreadable image": gateway.chat(_image_part(_data_url(b"not an image"))),
        "an unreadable recording": gateway.upload("/v1/audio/transcriptions", b"not a recording"),
        "a URL where none is fetched": gateway.chat(_image_part(own_url)),
        "a schema that cannot be enforced": gateway.chat(response_format=bad_schema),
        "a prompt that is too long": gateway.chat({"type": "text", "text": "word " * 300}),
        "a model with another task": gateway.chat(model="embed"),
        "an unknown model": gateway.chat(model="no-such-model"),
        "a model that cannot load": gateway.chat(model="broken"),
        "a wrong key": gateway.send("/v1/models", key="wrong"),
        "an unknown route": gateway.send("/v1/no-such-route"),
        "a wrong method": gateway.send("/v1/chat/completions"),
        "a profile without the token": gateway.send("/admin/profile?role=decode", b""),
        "a profile of no length": gateway.send("/admin/profile?role=decode&seconds=0", b"", key=TOKEN),
    }
    errors = {}
    for cause, reply in replies.items():
        error = json.loads(reply.body)["error"]
        # What is null may be given a value later. The wording is not public.
        given = {name: value for name, value in error.items() if value is not None and name != "message"}
        errors[cause] = {"status": reply.status, "fields": sorted(error), **given}
    return errors


def _log_fields(gateway, log_file):
    """Returns the fields of the lines that one traced request leaves in the gateway's log and in the workers'."""
    gateway.chat(headers={"x-request-id": REQUEST_ID, "traceparent": f"00-{'1' * 32}-{'1' * 16}-01"})

    def lines_of_all_pods():
        lines = [line for line in log_file.read_text().splitlines(keepends=True) if REQUEST_ID in line]
        # The gateway, prefill and decode write one each.
        return lines if len(lines) >= 3 and lines[-1].endswith("\n") else None

    entries = [json.loads(line) for line in eventually(lines_of_all_pods)]
    return {
        "gateway": field_types(*(entry for entry in entries if "route" in entry)),
        "worker": field_types(*(entry for entry in entries if "route" not in entry)),
    }


def _metrics(tree, pod_urls):
    """Returns each metric's type, and its labels with their fixed values, from these pods' `/metrics`."""
    types = {}
    labels = collections.defaultdict(lambda: collections.defaultdict(set))
    for url in pod_urls:
        for family in text_string_to_metric_families(fetch(f"{url}/metrics")):
            if family.name.endswith("_created"):  # the client library's own companion to a counter
                continue
            name = f"{family.name}_total" if family.type == "counter" else family.name
            types[name] = family.type
            for sample in family.samples:
                for label, value in sample.labels.items():
                    labels[name][label].update([value] if label in FIXED_LABELS else [])
    metrics = {}
    for name, metric_type in types.items():
        seen = labels.get(name) or dict.fromkeys(declared_labels(tree, name), ())
        metrics[name] = {"type": metric_type, "labels": {label: sorted(values) for label, values in seen.items()}}
    return metrics
