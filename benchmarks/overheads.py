"""What the gateway adds to a token, and what a hand-off adds to the time to the first one."""

import asyncio
import contextlib
import statistics
import time
from dataclasses import replace

import psutil
from servers import LAYOUTS, TEXT_MODEL, quartet

from quartet_operator.bench.client import Server
from quartet_operator.bench.load import compare
from quartet_operator.bench.measures import Limits
from quartet_operator.bench.report import Result
from quartet_operator.bench.workloads import WORKLOADS

PROMPT_ROUNDS = {130: 60, 2000: 16}


def gateway_share(server: Server, pid: int) -> float:
    """Its processor time over the wall time of one stream. That is an upper bound, since it works beside the step."""
    [gateway] = [it for it in psutil.Process(pid).children() if "quartet_server.gateway" in it.cmdline()]
    before, start = sum(gateway.cpu_times()[:2]), time.perf_counter()
    asyncio.run(compare([server], [WORKLOADS["single"]], 8))
    return float(sum(gateway.cpu_times()[:2]) - before) / (time.perf_counter() - start)


def main() -> None:
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(quartet(it, {"uri": f"hf://{TEXT_MODEL}"})) for name, it in LAYOUTS.items()
        }
        servers = [Server(name, f"{url}/v1") for name, (url, _) in started.items()]
        for tokens, rounds in PROMPT_ROUNDS.items():
            workload = replace(WORKLOADS["prompt"], prompt_tokens=tokens)
            result = Result(workload, asyncio.run(compare(servers, [workload] * 2, rounds)), Limits())
            pairs = zip(*map(result.rounds, LAYOUTS), strict=True)
            low, median, high = statistics.quantiles(split.seconds / whole.seconds - 1 for whole, split in pairs)
            print(f"A hand-off of {tokens} tokens: {median:+.1%}, with quartiles of {low:+.1%} and {high:+.1%}.")
        print(f"The gateway: {gateway_share(servers[0], started['one pod'][1]):.1%} of a stream's time.")


if __name__ == "__main__":
    main()
