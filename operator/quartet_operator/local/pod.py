"""A local process that stands in for a pod."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

STOP_SECONDS = 5
"""A process that has been told to exit is killed after this long."""


@dataclass
class LocalPod:
    """A worker or a gateway: how to start its process, and the process that was last started."""

    name: str
    module: str
    settings: Path
    variables: dict[str, str]
    listener: socket.socket
    """The supervisor holds the socket, so that the address outlives the process and no other program can take it."""
    process: asyncio.subprocess.Process | None = None

    @property
    def port(self) -> int:
        return int(self.listener.getsockname()[1])

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.subprocess.Process]:
        """Starts the process. When the scope ends, so do the process and all that it started."""
        fd = self.listener.fileno()
        process = await asyncio.create_subprocess_exec(
            # With -P, a folder in the working directory cannot shadow a package of the same name.
            *(sys.executable, "-P", "-m", self.module, "--settings", self.settings, "--fd", str(fd)),
            # The pipe closes however the supervisor ends, even by SIGKILL, so no pod is left behind.
            "--exit-with-stdin",
            stdin=asyncio.subprocess.PIPE,
            stdout=sys.stderr,
            pass_fds=[fd],
            env=os.environ | self.variables,
            # Ctrl-C then reaches only the supervisor, and the pod's own children can be killed with the pod.
            start_new_session=True,
        )
        self.process = process
        try:
            yield process
        finally:
            assert process.stdin
            process.stdin.close()
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), STOP_SECONDS)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()

    async def drain(self) -> None:
        """Sends SIGTERM, and waits while the process finishes its open requests."""
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                self.process.terminate()
            await self.process.wait()


def describe_exit(code: int) -> str:
    """How a process ended, as the rest of a sentence that begins with its name."""
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
