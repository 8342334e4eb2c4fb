"""Time and memory at ten times the streams, prompt, images and models. Each figure is from a new one-pod server."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace

import psutil
from servers import TEXT_MODEL, VISION_MODEL, quartet

from quartet_operator.bench.client import Server
from quartet_operator.bench.load import compare
from quartet_operator.bench.measures import Limits, measure
from quartet_operator.bench.workloads import WORKLOADS, Workload

CASES = [
    (TEXT_MODEL, "batch", "concurrency", 16),
    (TEXT_MODEL, "prompt", "prompt_tokens", 800),
    (VISION_MODEL, "image", "images", 1),
]


def memory(pid: int, word: str) -> int:
    """The proportional size of the processes that have this word in their command."""
    total = 0
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss if word in " ".join(process.cmdline()) else 0
    return total


async def watched(url: str, pid: int, workload: Workload, names: Sequence[str | None] = (None,)) -> str:
    """The named models run the workload in turn."""
    running = asyncio.ensure_future(compare([Server.at(url, it) for it in names], [workload] * len(names), 1))
    peaks = {"worker": 0, "gateway": 0}
    while not (await asyncio.wait([running], timeout=0.5))[0]:
        peaks = {name: max(peak, memory(pid, f"quartet_server.{name}")) for name, peak in peaks.items()}
    found = [measure(run, Limits()) for run in running.result()[url]]
    if failed := sum(it.failed for it in found):
        raise RuntimeError(f"{failed} requests failed.")
    return f"{sum(it.seconds for it in found):.1f} s | {peaks['worker'] / 1e6:.0f} MB | {peaks['gateway'] / 1e6:.0f} MB"


def main() -> None:
    print("| Workload | Size | Time | Worker's peak | Gateway's peak |\n|---|---|---|---|---|")
    for model, name, field, usual in CASES:
        for size in (usual, 10 * usual):
            with quartet(["decode"], {"uri": f"hf://{model}"}) as (url, pid):
                workload = replace(WORKLOADS[name], **{field: size})  # type: ignore[arg-type]
                print(f"| {name} | {size} | {asyncio.run(watched(url, pid, workload))} |", flush=True)
    for size in (1, 10):
        names = [f"model-{number}" for number in range(size)]
        with quartet(["decode"], *({"name": it, "uri": f"hf://{TEXT_MODEL}"} for it in names)) as (url, pid):
            print(f"| models | {size} | {asyncio.run(watched(url, pid, WORKLOADS['single'], names))} |", flush=True)


if __name__ == "__main__":
    main()
