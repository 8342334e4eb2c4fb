"""The life of a gateway or worker process: its arguments, its socket, its signals and its end."""

import argparse
import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

import uvloop
from pydantic import BaseModel, ValidationError
from starlette.types import ASGIApp

from quartet_server.contract.listening import every_address, listen
from quartet_server.contract.settings import PORT, REFUSED_EXIT_CODE, TOKEN_VARIABLE
from quartet_server.runtime.connections import STALL_SECONDS, HttpServer
from quartet_server.runtime.logs import configure_logging

SettingsT = TypeVar("SettingsT", bound=BaseModel)

SETTINGS_POLL_SECONDS = 1


class RefusedError(Exception):
    """The process cannot run with these settings. The message is one line, and ends up in the resource's status."""


class CrashedError(Exception):
    """The process cannot go on, though a new one may."""


@dataclass(frozen=True)
class Service(Generic[SettingsT]):
    """What a gateway or a worker gives `run` to serve."""

    app: ASGIApp
    drain: Callable[[], Awaitable[None]]
    """Awaited after SIGTERM, while the socket still accepts. Open requests are waited for after it."""
    configure: Callable[[SettingsT], None]
    """Called when the settings file has changed."""
    stall_seconds: float = STALL_SECONDS
    """How long a caller may take nothing of a response, or send nothing of a body."""


def run(
    settings_type: type[SettingsT], start: Callable[[SettingsT, str], AbstractAsyncContextManager[Service[SettingsT]]]
) -> NoReturn:
    """Serves what `start(settings, token)` yields, until a signal: SIGTERM drains, SIGINT does not."""
    arguments = _parse_arguments()
    configure_logging()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # every call is a connection
    exit_code = 0
    try:
        settings = _read_settings(settings_type, arguments.settings)
        token = os.environ.get(TOKEN_VARIABLE)
        if not token:
            raise RefusedError(f"{TOKEN_VARIABLE} is not set.")
        uvloop.new_event_loop().run_until_complete(
            _serve(
                start(settings, token),
                partial(_follow_settings, arguments.settings, settings),
                _listener(arguments.fd),
                arguments.exit_with_stdin,
            )
        )
    except* (RefusedError, CrashedError) as errors:  # from a task group, if the service has one
        error = errors.exceptions[0]
        print(error, file=sys.stderr, flush=True)
        exit_code = REFUSED_EXIT_CODE if isinstance(error, RefusedError) else 1
    sys.stdout.flush()
    os._exit(exit_code)  # a download's threads cannot be cancelled, and are not waited for


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--settings", type=Path, required=True, help="a JSON file")
    parser.add_argument("--fd", type=int, help=f"an inherited listening socket (default: port {PORT}, all addresses)")
    parser.add_argument("--exit-with-stdin", action="store_true", help="stop at once when standard input closes")
    return parser.parse_args()


def _read_settings(settings_type: type[SettingsT], path: Path) -> SettingsT:
    try:
        return settings_type.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise RefusedError(f"The settings in {path} cannot be used: {' '.join(str(error).split())}") from error


async def _follow_settings(path: Path, settings: SettingsT, configure: Callable[[SettingsT], None]) -> None:
    """Calls `configure` whenever the settings file changes, and logs each new reason why it cannot be used.

    The file is polled because the kubelet swaps a link two folders up, which no watch on the file would see.
    """
    complaint = None
    while True:
        await asyncio.sleep(SETTINGS_POLL_SECONDS)
        try:
            latest = _read_settings(type(settings), path)
            if latest != settings:
                settings = latest
                configure(settings)
        except RefusedError as error:
            if complaint != str(error):
                complaint = str(error)
                logging.getLogger(__name__).error("%s The earlier ones stay.", complaint)


def _listener(fd: int | None) -> socket.socket:
    """The socket to serve on: the inherited one, or else a new one on all addresses."""
    if fd is not None:
        listener = socket.socket(fileno=fd)
        listener.set_inheritable(False)
        return listener
    return listen(every_address(), PORT)


async def _serve(
    starting: AbstractAsyncContextManager[Service[SettingsT]],
    follow: Callable[[Callable[[SettingsT], None]], Coroutine[None, None, None]],
    listener: socket.socket,
    watch_stdin: bool,
) -> None:
    """Serves until the service has drained after SIGTERM, or is cut short by SIGINT or the end of standard input."""
    loop = asyncio.get_running_loop()
    terminated = asyncio.Event()
    interrupted = asyncio.Event()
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
            gc.freeze()  # or every full collection would go through all that was imported
            server = HttpServer(service.app, service.stall_seconds)

            async def drain() -> None:
                await terminated.wait()
                server.retire()
                await service.drain()
                server.should_exit = True

            draining = asyncio.create_task(drain())
            following = asyncio.create_task(follow(service.configure))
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
