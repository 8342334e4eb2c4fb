"""A rank process: `python -m quartet_server.rank ROLE --group G --rank R --fd FD`."""

import argparse
import ctypes
import os
import signal

import msgspec

from quartet_server.rank.vital import vital
from quartet_server.runtime.logs import configure_logging
from quartet_server.wire.channel import Channel
from quartet_server.wire.rank_messages import Setup

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("role")
    for name in ("--group", "--rank", "--fd", "--parent"):
        parser.add_argument(name, type=int, required=True)
    arguments = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM):  # when sent to the whole group, they are the parent's to act on
        signal.signal(number, signal.SIG_IGN)
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # it also ends a rank that hangs
    libc.prctl(_PR_SET_NAME, f"{arguments.role}-g{arguments.group}-r{arguments.rank}".encode())
    configure_logging()
    with vital():
        if os.getppid() != arguments.parent:
            raise ConnectionResetError
        parent = Channel(arguments.fd)
        setup = msgspec.msgpack.decode(parent.receive(), type=Setup)

        from quartet_server.rank import loop  # takes seconds, so it comes after the steps above

        loop.serve(setup, arguments.group, arguments.rank, parent)


if __name__ == "__main__":
    main()
