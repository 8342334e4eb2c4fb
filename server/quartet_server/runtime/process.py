"""The life of a gateway or worker process: its arguments, its socket, its signals and its end."""

import argparse
import asyncio
import contextlib
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

import uvicorn
import uvloop
from pydantic import BaseModel, ValidationError
from starlette.types import ASGIApp

from quartet_server.contract.settings import PORT, REFUSED_EXIT_CODE, TOKEN_VARIABLE
from quartet_server.runtime.logs import configure_logging

S = TypeVar("S", bound=BaseModel)

SETTINGS_SECONDS = 1
KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection, so they close it first


class RefusedError(Exception):
    """The process cannot run with these settings. The message is one line, and ends up in the resource's status."""


class CrashedError(Exception):
    """The process cannot go on, though a new one may."""


@dataclass(frozen=True)
class Service(Generic[S]):
    app: ASGIApp
    drain: Callable[[], Awaitable[None]]
    """Awaited after SIGTERM, while the socket still accepts. Open requests are waited for after it."""
    configure: Callable[[S], None]
    """Called when the settings file has changed."""


def run(settings_type: type[S], start: Callable[[S, str], AbstractAsyncContextManager[Service[S]]]) -> NoReturn:
    """Serve what `start(settings, token)` yields, until a signal: SIGTERM drains, SIGINT does not."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--settings", type=Path, required=True, help="a JSON file")
    parser.add_argument("--fd", type=int, help=f"an inherited listening socket (default: port {PORT}, all addresses)")
    parser.add_argument("--exit-with-stdin", action="store_true", help="stop at once when standard input closes")
    arguments = parser.parse_args()
    configure_logging()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # every call is a connection
    code = 0
    try:
        settings = _read_settings(settings_type, arguments.settings)
        if not (token := os.environ.get(TOKEN_VARIABLE)):
            raise RefusedError(f"{TOKEN_VARIABLE} is not set.")
        uvloop.new_event_loop().run_until_complete(
            _serve(
                start(settings, token),
                partial(_follow, arguments.settings, settings),
                _listener(arguments.fd),
                arguments.exit_with_stdin,
            )
        )
    except* (RefusedError, CrashedError) as errors:  # from a task group, if the service has one
        error = errors.exceptions[0]
        print(error, file=sys.stderr, flush=True)
        code = REFUSED_EXIT_CODE if isinstance(error, RefusedError) else 1
    sys.stdout.flush()
    os._exit(code)  # a download's threads cannot be cancelled, and are not waited for


def _read_settings(settings_type: type[S], path: Path) -> S:
    try:
        return settings_type.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise RefusedError(f"The settings in {path} cannot be used: {' '.join(str(error).split())}") from error


async def _follow(path: Path, settings: S, configure: Callable[[S], None]) -> None:
    """The kubelet swaps a link two folders up, which no watch on the file would see."""
    complaint = None
    while True:
        await asyncio.sleep(SETTINGS_SECONDS)
        try:
            if (latest := _read_settings(type(settings), path)) != settings:
                configure(settings := latest)
        except RefusedError as error:
            if complaint != (complaint := str(error)):
                logging.getLogger(__name__).error("%s The earlier ones stay.", complaint)


def _listener(fd: int | None) -> socket.socket:
    if fd is not None:
        listener = socket.socket(fileno=fd)
        listener.set_inheritable(False)
        return listener
    if socket.has_dualstack_ipv6():
        return socket.create_server(("::", PORT), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("0.0.0.0", PORT))


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `_serve` handles them


async def _serve(
    starting: AbstractAsyncContextManager[Service[S]],
    follow: Callable[[Callable[[S], None]], Coroutine[None, None, None]],
    listener: socket.socket,
    watch_stdin: bool,
) -> None:
    loop = asyncio.get_running_loop()
    terminated, interrupted = asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, terminated.set)
    loop.add_signal_handler(signal.SIGINT, interrupted.set)

    def read_stdin() -> None:
        if not os.read(0, 4096):
            loop.remove_reader(0)
            interrupted.set()

    if watch_stdin:
        loop.add_reader(0, read_stdin)

    async def serve() -> None:
        async with starting as service:
            server = _Server(
                uvicorn.Config(
                    service.app,
                    http="httptools",
                    ws="none",
                    lifespan="off",
                    log_config=None,
                    access_log=False,
                    proxy_headers=False,
                    server_header=False,
                    timeout_keep_alive=KEEP_ALIVE_SECONDS,
                )
            )

            async def drain() -> None:
                await terminated.wait()
                await service.drain()
                server.should_exit = True

            draining, following = asyncio.create_task(drain()), asyncio.create_task(follow(service.configure))
            try:
                await server.serve([listener])
            finally:
                draining.cancel()
                following.cancel()
                for connection in list(server.server_state.connections):
                    connection.transport.abort()  # to the open requests, this is their caller leaving

    serving = asyncio.create_task(serve())
    await asyncio.wait([serving, asyncio.create_task(interrupted.wait())], return_when=asyncio.FIRST_COMPLETED)
    serving.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await serving
