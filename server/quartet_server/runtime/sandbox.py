"""Calling native code that its input could crash, or keep busy, in a process that holds nothing else.

A `ForkServer` runs a module that loads the library once and calls `serve_forks`. Each `Sandbox` is a fork of that
process, so it starts in milliseconds and shares most of its memory. The kernel ends a sandbox that goes beyond a call's
allowance, and one whose owner has closed it or has died. This contains accidents, and is no defence against code.
"""

import contextlib
import fcntl
import gc
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import msgspec

from quartet_server.runtime import heap

REPLY_SECONDS = 120
"""The longest wait for a sandbox. Allowances are in processor time, so this ends only one that gets none."""
FORK_BYTES = 2 << 20
"""About what a fork takes before it has allocated anything: its page tables, and the pages that Python writes to."""

_LENGTH_BYTES = 4


class Allowance(NamedTuple):
    """What one call may take. Its time is the processor's, so that a busy machine refuses no more than an idle one."""

    seconds: float
    more_bytes: int
    """How far the sandbox may grow in this call."""
    most_bytes: int
    """How far it may have grown since it was forked."""


class SandboxDiedError(Exception):
    """A call went beyond its allowance or crashed, or the sandbox was closed meanwhile."""


class NoSandboxError(Exception):
    """No process could be started, which is not the fault of the call's input."""


class ForkServer:
    """The process that sandboxes are forked from. It is started for the first one, and again if it has died."""

    def __init__(self, module: str, read_setup: Callable[[], object] = lambda: None) -> None:
        """`read_setup` returns what the module is given as it starts."""
        self._module = module
        self._read_setup = read_setup
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control = socket.socket(socket.AF_UNIX)

    def fork(self, *sockets: socket.socket) -> None:
        """Has a new fork take these sockets."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            socket.send_fds(self._control, [b"f"], [end.fileno() for end in sockets])

    def close(self) -> None:
        with self._lock:
            self._control.close()
            if self._process is not None:
                self._process.kill()
                self._process.wait()

    def _start(self) -> None:
        setup = self._read_setup()
        self._control.close()
        self._control, theirs = socket.socketpair()
        self._control.settimeout(REPLY_SECONDS)
        with theirs:
            self._process = subprocess.Popen([sys.executable, "-P", "-m", self._module], stdin=theirs.fileno())
        _send(self._control, setup)


class Sandbox:
    """One fork, which is made by the first call. Calls block, and come one at a time. Any thread may `close` it."""

    def __init__(self, server: ForkServer) -> None:
        self.size = 0
        """About how many bytes it took at the end of its last call."""
        self._server = server
        self._lock = threading.Lock()
        self._closed = False
        self._connection: socket.socket | None = None
        self._lifeline: socket.socket | None = None

    def call(self, request: object, allowance: Allowance) -> Any:
        """Returns the reply of the module's handler. Both are plain values."""
        connection = self.start()
        try:
            _send(connection, (request, allowance))
            reply, grown_bytes = _receive(connection)
        except (OSError, EOFError):
            self.close()
            raise SandboxDiedError from None
        self.size = FORK_BYTES + grown_bytes
        return reply

    def close(self) -> None:
        """Ends the process, whatever it is doing."""
        with self._lock:
            self._closed = True
            self.size = 0
            if self._lifeline is not None:
                self._lifeline.close()

    def start(self) -> socket.socket:
        """Makes the fork, unless that has been done, and returns the connection to it."""
        if self._connection is not None:
            return self._connection
        try:
            with contextlib.ExitStack() as theirs:
                with self._lock:
                    if self._closed:
                        raise SandboxDiedError
                    self._connection, their_connection = socket.socketpair()
                    self._lifeline, their_lifeline = socket.socketpair()
                self._server.fork(theirs.enter_context(their_connection), theirs.enter_context(their_lifeline))
            self._connection.settimeout(REPLY_SECONDS)
            _receive(self._connection)
        except (OSError, EOFError) as error:
            was_closed = self._closed
            self.close()
            raise (SandboxDiedError if was_closed else NoSandboxError) from error
        return self._connection

    def __del__(self) -> None:
        """The connection is closed only here, since another thread may be reading it at any earlier time."""
        for end in filter(None, (self._connection, self._lifeline)):
            end.close()


def serve_forks(make_handler: Callable[[Any], Callable[[Any], object]]) -> None:
    """Is the fork server, until its owner has gone. `make_handler` gets the setup, and its result answers calls."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal's Ctrl-C is for the owner
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the forks
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = socket.socket(fileno=sys.stdin.fileno())
    control.setblocking(True)
    with contextlib.suppress(EOFError, ConnectionError):
        handle = make_handler(_receive(control))
        heap.trim()
        gc.freeze()  # a collection in a fork would write to, and so copy, every page that holds an object
        while descriptors := socket.recv_fds(control, 1, 2)[1]:
            connection, lifeline = (socket.socket(fileno=descriptor) for descriptor in descriptors)
            with connection, lifeline, contextlib.suppress(OSError):  # if it cannot fork, the owner sees these close
                if os.fork() == 0:
                    control.close()
                    _be_sandbox(connection, lifeline, handle)


def _be_sandbox(connection: socket.socket, lifeline: socket.socket, handle: Callable[[Any], object]) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a crash's last words are no line of our log
        _end_with(lifeline)
        statm = os.open("/proc/self/statm", os.O_RDONLY)
        first = now = _memory(statm)
        _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        _send(connection, None)
        while True:
            request, (seconds, more_bytes, most_bytes) = _receive(connection)
            limit = min(now.mapped + more_bytes, first.mapped + most_bytes)
            resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))
            signal.setitimer(signal.ITIMER_PROF, seconds)  # SIGPROF ends a process that has no handler for it
            reply = handle(request)
            signal.setitimer(signal.ITIMER_PROF, 0)
            now = _memory(statm)
            _send(connection, (reply, max(now.anonymous - first.anonymous, 0)))
    finally:
        os._exit(1)


def _end_with(lifeline: socket.socket) -> None:
    """Has the kernel end this process with SIGIO when the other end is closed, which works even inside native code."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        raise EOFError


class _Memory(NamedTuple):
    """The bytes of a process's address space, which the kernel can limit, and those that it really holds."""

    mapped: int
    anonymous: int


def _memory(statm: int) -> _Memory:
    mapped, resident, of_files = (int(pages) * resource.getpagesize() for pages in os.pread(statm, 128, 0).split()[:3])
    return _Memory(mapped, resident - of_files)


def _send(connection: socket.socket, value: object) -> None:
    data = msgspec.msgpack.encode(value)
    connection.sendall(len(data).to_bytes(_LENGTH_BYTES) + data)


def _receive(connection: socket.socket) -> Any:
    length = int.from_bytes(_read(connection, _LENGTH_BYTES))
    return msgspec.msgpack.decode(_read(connection, length))


def _read(connection: socket.socket, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        received = connection.recv(min(length - len(data), 1 << 16))
        if not received:
            raise EOFError
        data += received
    return data
