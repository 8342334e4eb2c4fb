"""Reads the calls whose connections a worker gives up, and serves the one that every pod of a group takes."""

import socket
from typing import TypeVar

import msgspec
from fastapi import HTTPException, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from quartet_server.runtime.connections import DETACH
from quartet_server.wire import nodes
from quartet_server.worker.ranks.processes import RankProcesses

CallT = TypeVar("CallT")


class Detached(Response):
    """Sends nothing, and only waits for the server to notice that the connection is no longer its own."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass


async def read_call(request: Request, kind: type[CallT], most_bytes: int = nodes.MOST_BYTES) -> CallT:
    if not 0 < int(request.headers.get("content-length", 0)) <= most_bytes:
        raise HTTPException(413, f"This call states its length, which is at most {most_bytes} bytes.")
    try:
        return msgspec.msgpack.decode(await request.body(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, ClientDisconnect):
        raise HTTPException(400, f"The body is not a {kind.__name__}.") from None


def detach(request: Request) -> socket.socket:
    """Takes the request's connection from the server. The route must then answer with `Detached`."""
    connection: socket.socket = request.scope["state"][DETACH]()
    return connection


async def answer_join(processes: RankProcesses, request: Request) -> Response:
    join = await read_call(request, nodes.Join)
    leading_rank = processes.awaiting(join)
    if leading_rank is None:
        raise HTTPException(409, "The ranks that this one belongs to have ended.")
    with detach(request) as connection:
        leading_rank.pass_connection(join, connection)
    return Detached()
