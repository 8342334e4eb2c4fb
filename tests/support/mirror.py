"""A mirror of the Hugging Face hub that a test runs, with the faults that the test asks for.

It needs only the standard library, so that a cluster test can run its source as a pod:

    python -c SOURCE PORT REPO=FOLDER...

There, `GET /control/requests` gives its log, and `GET /control/faults?JSON` replaces its faults.
"""

import contextlib
import hashlib
import json
import re
import sys
import threading
from dataclasses import asdict, dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

LARGE_FILES = (".safetensors", ".onnx", ".bin")
"""The hub lists a SHA-256 for these, and redirects to its CDN for them."""
FILES_PER_PAGE = 20


@dataclass
class Fault:
    """Spoils the next `times` requests whose paths hold the text `path`."""

    kind: str
    """`status` answers with that status, and `silence` not at all. The others are for files: after `after` bytes of the
    answer, `stall` sends no more and `drop` closes the connection, while `corrupt` changes its first byte."""
    path: str = ""
    times: int = 1 << 30
    status: int = 0
    headers: dict = field(default_factory=dict)
    after: int = 0


@dataclass
class Request:
    """One line of the mirror's log."""

    path: str
    token: str | None
    fault: str | None = None
    file: str | None = None
    """The file whose bytes were sent, from `start` on."""
    start: int = 0
    sent: int = 0
    is_over: bool = False


class Mirror(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, address=("127.0.0.1", 0)):
        super().__init__(address, _Handler)
        self.url = f"http://{address[0]}:{self.server_port}"
        self.faults = []
        self.requests = []
        self.serves_ranges = True
        self.cdn = None
        """The URL of another mirror, to which requests for large files are redirected."""
        self.headers = {}
        """These go with every answer."""
        self.heads = {}
        self.commits = {}
        self.lock = threading.Lock()

    def publish(self, repo, folder=None, **files):
        """Makes a new commit of a folder's files and any others, and returns it. None leaves a file out."""
        paths = [path for path in Path(folder).rglob("*") if path.is_file()] if folder else []
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths} | files
        files = {name: data for name, data in sorted(files.items()) if data is not None}
        entries = {name: _tree_entry(name, data) for name, data in files.items()}
        commit = hashlib.sha1(json.dumps([repo, entries]).encode()).hexdigest()
        self.commits[commit] = {name: (entries[name], data) for name, data in files.items()}
        self.heads[repo] = commit
        return commit

    def bytes_sent(self, suffix=""):
        """Returns how many bytes have been sent of each file whose name ends so."""
        sent = {}
        for request in list(self.requests):
            if request.file and request.file.endswith(suffix):
                sent[request.file] = sent.get(request.file, 0) + request.sent
        return sent

    def take_fault(self, path):
        with self.lock:
            fault = next((fault for fault in self.faults if fault.times and fault.path in path), None)
            if fault:
                fault.times -= 1
            return fault

    @contextlib.contextmanager
    def running(self):
        with self:
            threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield self
            finally:
                self.shutdown()


def _tree_entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    if name.endswith(LARGE_FILES):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        address = urlsplit(self.path)
        path = unquote(address.path)
        if path.startswith("/control/"):
            return self._control(path, unquote(address.query))
        self.entry = Request(path, self.headers["Authorization"])
        self.fault = self.server.take_fault(path) or Fault(kind=None)
        self.entry.fault = self.fault.kind
        self.server.requests.append(self.entry)
        try:
            if self.fault.kind == "status":
                return self._send(self.fault.status, self.fault.headers)
            if self.fault.kind == "silence":
                return self._wait_for_client_to_leave()
            return self._route(path, address.query)
        finally:
            self.entry.is_over = True

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _control(self, path, query):
        if path == "/control/faults":
            self.server.faults = [Fault(**fault) for fault in json.loads(query)]
        self._send_json([asdict(request) for request in list(self.server.requests)])

    def _route(self, path, query):
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/(.+))?", path)
        repo, kind, revision, *name = (api or re.fullmatch(r"/([^/]+/[^/]+)/(resolve|cdn)/([^/]+)/(.+)", path)).groups()
        if repo not in self.server.heads:
            return self._send(401, {"X-Error-Code": "RepoNotFound"})
        commit = self.server.heads[repo] if revision in (None, "main") else revision
        if commit not in self.server.commits:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        files = self.server.commits[commit]
        if kind == "tree":
            return self._send_page([entry for entry, _ in files.values()], query)
        if api:
            return self._send_json({"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]})
        if name[0] not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound"})
        entry, data = files[name[0]]
        if kind == "resolve" and "lfs" in entry:
            cdn = self.server.cdn or f"http://{self.headers['Host']}"
            location = f"{cdn}/{repo}/cdn/{commit}/{name[0]}?signature=a%2Fb"
            headers = {"Location": location, "X-Linked-Etag": entry["lfs"]["oid"], "X-Linked-Size": len(data)}
            return self._send(302, headers | {"X-Repo-Commit": commit})
        if kind == "cdn" and query != "signature=a%2Fb":
            return self._send(403, {})
        return self._send_file(name[0], data, {"ETag": entry["oid"], "X-Repo-Commit": commit})

    def _send_page(self, entries, query):
        cursor = re.search(r"cursor=(\d+)", query)
        start = int(cursor[1]) if cursor else 0
        end = start + FILES_PER_PAGE
        next_page = f"http://{self.headers['Host']}{urlsplit(self.path).path}?cursor={end}"
        self._send_json(entries[start:end], {"Link": f'<{next_page}>; rel="next"'} if end < len(entries) else {})

    def _send_file(self, name, data, headers):
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "") if self.server.serves_ranges else None
        body = memoryview(data)
        if span:
            self.entry.start = int(span[1])
            body = body[self.entry.start : int(span[2] or len(data)) + 1]
            headers["Content-Range"] = f"bytes {span[1]}-{self.entry.start + len(body) - 1}/{len(data)}"
        self._send(206 if span else 200, headers, length=len(body))
        if self.command == "HEAD":
            return
        if self.fault.kind == "corrupt":
            body = bytes([body[0] ^ 1]) + body[1:]
        if self.fault.kind in ("stall", "drop"):
            body = body[: self.fault.after]
            self.close_connection = True
        self.entry.file = name
        self.entry.sent = len(body)
        self.wfile.write(body)
        if self.fault.kind == "stall":
            self._wait_for_client_to_leave()

    def _send_json(self, value, headers=None):
        body = json.dumps(value).encode()
        self._send(200, headers or {}, length=len(body))
        self.wfile.write(body)

    def _send(self, status, headers, length=0):
        self.send_response(status)
        for name, value in {**self.server.headers, **headers, "Content-Length": length}.items():
            self.send_header(name, value)
        self.end_headers()

    def _wait_for_client_to_leave(self):
        self.close_connection = True
        self.rfile.read(1)


if __name__ == "__main__":
    mirror = Mirror(("", int(sys.argv[1])))
    for argument in sys.argv[2:]:
        mirror.publish(*argument.split("="))
    mirror.serve_forever()
