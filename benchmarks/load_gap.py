"""Measures how much one model's load lengthens the gaps between another model's tokens, in the same pod.

A step is the median gap of the stream while nothing loads. The files are in the page cache after the first round, which
is not counted. For example:

python benchmarks/load_gap.py --tensor-parallel 2
"""

import argparse
import itertools
import json
import os
import secrets
import statistics
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from reload import call
from servers import TEXT_MODEL, quartet

from quartet_server.contract.report import MEMORY_PATH, REPORT_PATH

LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUIET_TOKENS = 400
"""The tokens before each load, which show the stream's pace alone. They are about as many as come during it."""
POLL_SECONDS = 0.2


class Round(NamedTuple):
    """The seconds between tokens before one load and during it."""

    quiet_gaps: list[float]
    loading_gaps: list[float]


def token_times(url: str) -> Iterator[float]:
    """Streams from the small model, and yields the time at which each token arrives."""
    body = {"model": "small", "prompt": "1, 2, 3,", "max_tokens": 4000, "ignore_eos": True, "temperature": 0}
    data = json.dumps(body | {"stream": True}).encode()
    request = urllib.request.Request(f"{url}/v1/completions", data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=120) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield time.perf_counter()


def order(pod: str, action: str) -> Any:
    return call(f"http://{pod}{MEMORY_PATH}", {"action": action, "model": "large"})


def wait_until_loaded(pod: str) -> None:
    while call(f"http://{pod}{REPORT_PATH}")["models"]["large"]["state"] != "ready":
        time.sleep(POLL_SECONDS)


def load(pod: str) -> None:
    """Has the pod load the large model with no request, whose own steps would take turns with the stream's."""
    if not order(pod, "load")["done"]:
        raise RuntimeError("The load was declined.")
    wait_until_loaded(pod)


def gaps(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def one_round(url: str, pod: str) -> Round:
    if not order(pod, "evict")["done"]:
        raise RuntimeError("The model was not evicted.")
    stream = token_times(url)
    quiet = list(itertools.islice(stream, QUIET_TOKENS))
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load, pod)
        during = [quiet[-1]]
        while not loading.done():
            during.append(next(stream))
        loading.result()
    return Round(gaps(quiet), gaps(during))


def print_table(rounds: list[Round]) -> None:
    print("| Load | Step | Longest gap, quiet | Median gap, loading | Longest gap, loading | Longer by |")
    print("|---|---|---|---|---|---|")
    for quiet, loading in rounds:
        step = statistics.median(quiet)
        times = (step, max(quiet), statistics.median(loading), max(loading))
        cells = " | ".join(f"{1000 * seconds:.0f} ms" for seconds in times)
        print(f"| {sum(loading):.1f} s | {cells} | {(max(loading) - step) / step:.1f} steps |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE_MODEL, help="the model to load")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["QUARTET_TOKEN"] = secrets.token_hex()
    small = {"name": "small", "uri": f"hf://{TEXT_MODEL}"}
    large = {"name": "large", "uri": f"hf://{arguments.model}", "maxContext": 2048}
    with quartet(["decode"], small, large, role_fields={"tensorParallel": arguments.tensor_parallel}) as server:
        (pod,) = call(f"{server.url}/status")["pods"]
        wait_until_loaded(pod["address"])
        rounds = [one_round(server.url, pod["address"]) for _ in range(arguments.rounds + 1)]
    print_table(rounds[1:])


if __name__ == "__main__":
    main()
