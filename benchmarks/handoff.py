"""Measures the processor time that a hand-off adds, beside that of sending as many bytes through one plain socket.

The model has Llama 3 8B's KV shape and almost no weights. The same prompts go to one pod and to a split deployment, in
turns, and what all of the second's processes use beyond the first's is the hand-off's cost.
"""

import argparse
import contextlib
import json
import random
import socket
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

from processor_time import microseconds_by_kind, save_hollow_llama, spread
from servers import QUARTET, Running, quartet

PROMPT_TOKENS = 512
KV_BYTES = PROMPT_TOKENS * 2 * 32 * 8 * 128 * 2
PROMPTS_A_ROUND = 8


def plain_socket_milliseconds(source: bytes, target: bytearray) -> float:
    """Returns what both ends together use to move a prompt's KV over loopback, from memory to memory."""

    def receive() -> None:
        for _ in range(PROMPTS_A_ROUND):
            receiver.recv_into(target, flags=socket.MSG_WAITALL)

    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as sender:
        receiver, _ = listener.accept()
        receiving = threading.Thread(target=receive)
        start = time.process_time()
        receiving.start()
        for _ in range(PROMPTS_A_ROUND):
            sender.sendall(source)
        receiving.join()
        receiver.close()
        return 1000 * (time.process_time() - start) / PROMPTS_A_ROUND


def prompt_milliseconds(server: Running) -> float:
    """Returns what all of a server's processes use for one prompt."""
    before = microseconds_by_kind(server.pid).total()
    for _ in range(PROMPTS_A_ROUND):
        body = {"model": "hollow", "prompt": random.choices(range(2048), k=PROMPT_TOKENS), "max_tokens": 1}
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(f"{server.url}/v1/completions", json.dumps(body).encode(), headers)
        urllib.request.urlopen(request).close()
    return (microseconds_by_kind(server.pid).total() - before) / 1000 / PROMPTS_A_ROUND


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--command", type=Path, default=QUARTET, help="another checkout's .venv/bin/quartet")
    parser.add_argument("--transport", choices=["tcp", "nixl"], default="tcp")
    arguments = parser.parse_args()
    source = random.randbytes(KV_BYTES)
    target = bytearray(source)
    spec_fields = {} if arguments.transport == "tcp" else {"kvTransport": arguments.transport}
    with contextlib.ExitStack() as stack:
        model = save_hollow_llama(Path(stack.enter_context(tempfile.TemporaryDirectory())), 32, 8, 128)
        one_core = {"resources": {"limits": {"cpu": 1}}}  # threads that wait for each other spin, which is noise here
        whole, split = (
            stack.enter_context(
                quartet(roles, model, command=arguments.command, role_fields=one_core, spec_fields=spec_fields)
            )
            for roles in (["decode"], ["prefill", "decode"])
        )
        rounds = [
            (prompt_milliseconds(split) - prompt_milliseconds(whole), plain_socket_milliseconds(source, target))
            for _ in range(arguments.rounds + 1)
        ][1:]  # the first touches the pools' pages
    print(f"A hand-off of {KV_BYTES >> 20} MiB adds {spread([added for added, _ in rounds])} ms of processor time.")
    print(f"A plain socket takes {spread([plain for _, plain in rounds])} ms.")
    print(f"The ratio is {spread([added / plain for added, plain in rounds])}.")


if __name__ == "__main__":
    main()
