"""Measures time and memory at ten times the streams, prompt, images and models, each on a new one-pod server."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import psutil
from servers import TEXT_MODEL, VISION_MODEL, Running, quartet

from quartet_operator.bench.client import Server
from quartet_operator.bench.load import compare
from quartet_operator.bench.measures import GoodputLimits, measure
from quartet_operator.bench.workloads import WORKLOADS, Workload


class Case(NamedTuple):
    """A workload, and the one field of it that grows."""

    model: str
    workload: str
    field: str
    usual_size: int


CASES = [
    Case(TEXT_MODEL, "batch", "concurrency", 16),
    Case(TEXT_MODEL, "prompt", "prompt_tokens", 800),
    Case(VISION_MODEL, "image", "images", 1),
]
SAMPLE_SECONDS = 0.5


def memory(pid: int, word: str) -> int:
    """Sums the proportional set size of the descendants that have this word in their command."""
    total = 0
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if word in " ".join(process.cmdline()):
                total += process.memory_full_info().pss
    return total


async def time_and_peaks(server: Running, workload: Workload, models: Sequence[str | None] = (None,)) -> str:
    """Runs the workload on each model in turn, and formats its time and the worker's and the gateway's peak memory."""
    servers = [Server.at(server.url, model) for model in models]
    load = asyncio.ensure_future(compare(servers, [workload] * len(models), 1))
    peaks = {"worker": 0, "gateway": 0}
    while True:
        await asyncio.wait([load], timeout=SAMPLE_SECONDS)
        if load.done():
            break
        peaks = {name: max(peak, memory(server.pid, f"quartet_server.{name}")) for name, peak in peaks.items()}
    runs = [measure(run, GoodputLimits()) for run in load.result()[server.url]]
    failed = sum(run.failed for run in runs)
    if failed:
        raise RuntimeError(f"{failed} requests failed.")
    seconds = sum(run.seconds for run in runs)
    return f"{seconds:.1f} s | {peaks['worker'] / 1e6:.0f} MB | {peaks['gateway'] / 1e6:.0f} MB"


def main() -> None:
    print("| Workload | Size | Time | Worker's peak | Gateway's peak |\n|---|---|---|---|---|")
    for case in CASES:
        for size in (case.usual_size, 10 * case.usual_size):
            workload = replace(WORKLOADS[case.workload], **{case.field: size})  # type: ignore[arg-type]
            with quartet(["decode"], {"uri": f"hf://{case.model}"}) as server:
                cells = asyncio.run(time_and_peaks(server, workload))
            print(f"| {case.workload} | {size} | {cells} |", flush=True)
    for size in (1, 10):
        names = [f"model-{number}" for number in range(size)]
        with quartet(["decode"], *({"name": name, "uri": f"hf://{TEXT_MODEL}"} for name in names)) as server:
            cells = asyncio.run(time_and_peaks(server, WORKLOADS["single"], names))
        print(f"| models | {size} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
