"""A rank process: `python -m quartet_server.worker.rank ROLE RANK FD`. The first frame on FD holds its settings."""

import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from queue import SimpleQueue

import msgspec

from quartet_server.contract.settings import WorkerSettings
from quartet_server.wire.frames import HEADER_BYTES, frame
from quartet_server.wire.logs import configure_logging
from quartet_server.worker.commands import Command


def _frames(parent: socket.socket) -> Iterator[bytes]:
    with parent.makefile("rb") as stream:
        while len(header := stream.read(HEADER_BYTES)) == HEADER_BYTES:
            yield stream.read(int.from_bytes(header))


def _listen(frames: Iterator[bytes], inbox: SimpleQueue[Command | None]) -> None:
    """The socket closes when the parent ends, however it ends, and then so does this process."""
    decoder = msgspec.msgpack.Decoder(Command)
    try:
        for data in frames:
            inbox.put(decoder.decode(data))
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # when sent to the whole group, they are the parent's to act on
        signal.signal(number, signal.SIG_IGN)
    configure_logging()
    parent = socket.socket(fileno=int(sys.argv[3]))
    parent.setblocking(True)
    frames = _frames(parent)
    settings = WorkerSettings.model_validate_json(msgspec.msgpack.decode(next(frames)))
    inbox: SimpleQueue[Command | None] = SimpleQueue()
    threading.Thread(target=_listen, args=(frames, inbox), name="listen", daemon=True).start()

    from quartet_server.worker import inference  # takes seconds, during which the parent may already go

    try:
        inference.serve(settings, inbox, lambda notice: parent.sendall(frame(notice)))
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # without waiting for other threads


if __name__ == "__main__":
    main()
