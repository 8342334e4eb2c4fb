"""The time to first token of an evicted model, beside a cold llama-server and a restarted worker. Files are cached.

python benchmarks/reload.py --llama-server PATH --gguf SmolLM2-135M-Instruct-f16.gguf
"""

import argparse
import json
import os
import secrets
import socket
import statistics
import subprocess
import time
import urllib.request
from typing import Any

import psutil
from servers import TEXT_MODEL, answers, quartet

ROUNDS = 7
QUESTION = {
    "model": TEXT_MODEL,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "max_tokens": 1,
}


def call(url: str, body: object = None) -> Any:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ['QUARTET_TOKEN']}"}
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)


def first_token(url: str, start: float) -> float:
    call(f"{url}/v1/chat/completions", QUESTION)
    return time.perf_counter() - start


def evicted(url: str) -> float:
    (pod,) = call(f"{url}/status")["pods"]
    if not call(f"http://{pod['address']}/memory", {"action": "evict", "model": TEXT_MODEL})["done"]:
        raise RuntimeError("The model was not evicted.")
    time.sleep(1.5)
    return first_token(url, time.perf_counter())


def restarted(url: str) -> float:
    """Of the processes alone. A pod also waits for its container and its probes."""
    ours = psutil.Process().children(recursive=True)
    (worker,) = (process for process in ours if "quartet_server.worker" in process.cmdline())
    worker.kill()
    while worker.is_running() or not any(
        "quartet_server.worker" in it.cmdline() for it in psutil.Process().children(True)
    ):
        time.sleep(0.01)  # `quartet serve` may wait before it starts another
    return first_token(url, time.perf_counter())


def cold(command: list[str]) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start = time.perf_counter()
    with subprocess.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as peer:
        try:
            while not answers(f"http://127.0.0.1:{port}/health") and peer.poll() is None:
                time.sleep(0.005)
            return first_token(f"http://127.0.0.1:{port}", start)
        finally:
            peer.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True)
    arguments = parser.parse_args()
    os.environ["QUARTET_TOKEN"] = secrets.token_hex()
    # One slot and a small context, which is how it starts soonest.
    peer = [arguments.llama_server, "-m", arguments.gguf, "--host", "127.0.0.1", "-t", "2", "-np", "1", "-c", "2048"]
    with quartet(["decode"], {"uri": f"hf://{TEXT_MODEL}"}) as (url, _):
        ours, theirs = zip(*[(evicted(url), cold(peer)) for _ in range(ROUNDS + 1)][1:], strict=True)
        restarts = [restarted(url) for _ in range(3)]
    print("| From | To first token |\n|---|---|")
    for name, times in {"Evicted": ours, "llama-server, cold": theirs, "Worker restarted": restarts}.items():
        print(f"| {name} | {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f}) |")


if __name__ == "__main__":
    main()
