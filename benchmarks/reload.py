"""Measures an evicted model's time to first token, beside a cold llama-server and a restarted worker.

The files are in the page cache throughout. For example:

python benchmarks/reload.py --llama-server PATH --gguf SmolLM2-135M-Instruct-f16.gguf
"""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import time
import urllib.request
from typing import Any

import psutil
from servers import TEXT_MODEL, answers, free_port, quartet

ROUNDS = 7
RESTARTS = 3
QUESTION = {
    "model": TEXT_MODEL,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "max_tokens": 1,
}


def call(url: str, body: object = None) -> Any:
    """Returns the JSON answer to a GET or, with a body, to a POST."""
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ['QUARTET_TOKEN']}"}
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)


def first_token(url: str, start: float) -> float:
    """Asks for one token, and returns the seconds since `start`."""
    call(f"{url}/v1/chat/completions", QUESTION)
    return time.perf_counter() - start


def evicted(url: str) -> float:
    (pod,) = call(f"{url}/status")["pods"]
    if not call(f"http://{pod['address']}/memory", {"action": "evict", "model": TEXT_MODEL})["done"]:
        raise RuntimeError("The model was not evicted.")
    time.sleep(1.5)
    return first_token(url, time.perf_counter())


def workers() -> list[psutil.Process]:
    descendants = psutil.Process().children(recursive=True)
    return [process for process in descendants if "quartet_server.worker" in process.cmdline()]


def restarted(url: str) -> float:
    """Times the restart of the processes alone. A pod also waits for its container and its probes."""
    (worker,) = workers()
    worker.kill()
    while worker.is_running() or not workers():
        time.sleep(0.01)  # `quartet serve` may wait before it starts another
    return first_token(url, time.perf_counter())


def cold(command: list[str]) -> float:
    """Times the peer from the start of its process."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*command, "--port", str(port)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as peer:
        try:
            while not answers(f"{url}/health") and peer.poll() is None:
                time.sleep(0.005)
            return first_token(url, start)
        finally:
            peer.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True)
    arguments = parser.parse_args()
    os.environ["QUARTET_TOKEN"] = secrets.token_hex()
    # llama-server starts soonest with one slot and a small context.
    peer = [arguments.llama_server, "-m", arguments.gguf, "--host", "127.0.0.1", "-t", "2", "-np", "1", "-c", "2048"]
    reloads = []
    cold_starts = []
    with quartet(["decode"], {"uri": f"hf://{TEXT_MODEL}"}) as server:
        for _ in range(ROUNDS + 1):  # the first round only warms up
            reloads.append(evicted(server.url))
            cold_starts.append(cold(peer))
        restarts = [restarted(server.url) for _ in range(RESTARTS)]
    print("| From | To first token |\n|---|---|")
    rows = {"Evicted": reloads[1:], "llama-server, cold": cold_starts[1:], "Worker restarted": restarts}
    for name, times in rows.items():
        print(f"| {name} | {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f}) |")


if __name__ == "__main__":
    main()
