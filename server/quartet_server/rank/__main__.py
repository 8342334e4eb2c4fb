"""A rank process: `python -m quartet_server.rank ROLE --group REPLICA --rank RANK --fd SOCKET --parent PID`."""

import argparse
import ctypes
import os
import signal

import msgspec

from quartet_server.rank.exit_on_failure import exit_on_failure
from quartet_server.runtime.logs import configure_logging
from quartet_server.wire.channel import Channel
from quartet_server.wire.rank_messages import Setup

# Options of prctl(2).
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("role")
    parser.add_argument("--group", dest="replica", type=int, required=True)
    for flag in ("--rank", "--fd", "--parent"):
        parser.add_argument(flag, type=int, required=True)
    arguments = parser.parse_args()

    # When these are sent to the whole process group, they are the parent's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # the parent's death ends even a rank that hangs
    libc.prctl(_PR_SET_NAME, f"{arguments.role}-g{arguments.replica}-r{arguments.rank}".encode())
    configure_logging()

    with exit_on_failure():
        if os.getppid() != arguments.parent:  # it died before the signal was asked for
            raise ConnectionResetError
        parent = Channel(arguments.fd)
        setup = msgspec.msgpack.decode(parent.receive(), type=Setup)

        from quartet_server.rank import startup  # importing torch takes seconds, so it comes after the steps above

        startup.serve(setup, arguments.replica, arguments.rank, parent)


if __name__ == "__main__":
    main()
