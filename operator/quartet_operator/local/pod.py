"""One process that stands for a pod."""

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


@dataclass
class LocalPod:
    name: str
    module: str
    settings: Path
    variables: dict[str, str]
    listener: socket.socket
    """Held here, so the address outlives the process and no other program can take it."""
    process: asyncio.subprocess.Process | None = None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.subprocess.Process]:
        fd = self.listener.fileno()
        self.process = process = await asyncio.create_subprocess_exec(
            # -P: a folder named like one of our imports must not shadow it.
            *(sys.executable, "-P", "-m", self.module, "--settings", self.settings, "--fd", str(fd)),
            # The pipe closes however we end, even by SIGKILL.
            "--exit-with-stdin",
            stdin=asyncio.subprocess.PIPE,
            stdout=sys.stderr,
            pass_fds=[fd],
            env=os.environ | self.variables,
            start_new_session=True,  # Ctrl-C reaches only us, and the pod's own children can be ended with it
        )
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
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                self.process.terminate()
            await self.process.wait()


def describe_exit(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
