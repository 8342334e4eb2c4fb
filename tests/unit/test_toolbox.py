"""The cluster tests' steady load passes only if it ran to its end. Here its clients run on this machine."""

import http.server
import json
import sys
import threading

import pytest

from tests.cluster.kubectl import until
from tests.cluster.toolbox import steady_load

# Like a kubectl whose connection is lost, this does not pass on the end of the output, and exits as if all were well.
LOSES_ITS_CONNECTION = """
import subprocess, sys
with subprocess.Popen([sys.executable, *sys.argv[1:]], stdout=subprocess.PIPE, text=True) as clients:
    for line in clients.stdout:
        if line.strip().isdigit():
            break
        print(line, end="", flush=True)
    clients.kill()
"""


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            chunk = {"choices": [{"delta": {"content": server.answer}}]}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer = "Hello."
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def run_load(server, python=(sys.executable,), later_answer="Hello."):
    with steady_load(python, f"http://127.0.0.1:{server.server_port}", {}, clients=3) as outcomes:
        before = len(outcomes)
        until(lambda: len(outcomes) > before)
        server.answer = later_answer


def test_a_load_that_runs_to_its_end_passes(server):
    run_load(server)


def test_a_wrong_answer_after_the_block_fails(server):
    with pytest.raises(AssertionError, match="Goodbye"):
        run_load(server, later_answer="Goodbye.")


def test_a_load_whose_last_lines_are_lost_fails_although_its_command_succeeds(server):
    with pytest.raises(AssertionError, match="broke off"):
        run_load(server, [sys.executable, "-c", LOSES_ITS_CONNECTION])
