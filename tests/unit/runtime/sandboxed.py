"""A fork server whose calls misbehave as they are told to."""

import ctypes
import os
import time
from pathlib import Path

from quartet_server.runtime.sandbox import serve_forks


def _handle(request):
    match request:
        case "crash":
            ctypes.string_at(0)
        case "spin":
            sum(range(1 << 60))  # in native code, where Python runs no signal handler
        case ["allocate", size]:
            bytearray(size)
        case ["sleep", mark]:
            Path(mark).touch()
            time.sleep(600)
    return os.getpid()


if __name__ == "__main__":
    serve_forks(lambda _: _handle)
