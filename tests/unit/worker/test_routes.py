"""The calls between pods are listed in three places: the table in `wire.messages`, its `Request`, and the routes."""

import re
from unittest.mock import Mock

from quartet_server.contract.report import MEMORY_PATH
from quartet_server.wire import messages
from quartet_server.wire.fetch import Fetch
from quartet_server.wire.nodes import Join
from quartet_server.worker.routes import create_app

PATHS = {request.__name__: request.PATH for request in messages.Request.__args__}


def table_rows():
    """The names in backticks in each row of the table: a path, a request, and its replies."""
    rows = [line for line in messages.__doc__.splitlines() if line.startswith("| `")]
    return [re.findall(r"`([^`]+)`", row) for row in rows]


def test_the_table_has_each_request_once_with_its_path():
    assert sorted((request, path) for path, request, *_ in table_rows()) == sorted(PATHS.items())


def test_the_table_has_every_reply():
    in_table = {reply for _, _, *replies in table_rows() for reply in replies}
    assert in_table | {"Failure", "Isolated", "KvChunk"} == {reply.__name__ for reply in messages.Reply.__args__}


def test_a_worker_has_a_route_for_each_request_and_no_other():
    pod = Mock()
    pod.ranks.replicas = []
    routes = create_app(pod, "token").openapi()["paths"]
    assert {path for path, methods in routes.items() if "post" in methods} == {
        *PATHS.values(),
        MEMORY_PATH,
        Fetch.PATH,
        Join.PATH,
    }
