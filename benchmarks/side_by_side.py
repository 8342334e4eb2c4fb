"""Runs one workload on several servers, which take turns so that a change in the machine's speed falls on all."""

import asyncio
import sys
from collections.abc import Sequence

from quartet_operator.bench.client import Server
from quartet_operator.bench.load import compare
from quartet_operator.bench.measures import GoodputLimits
from quartet_operator.bench.report import Result
from quartet_operator.bench.workloads import Workload


def take_turns(name: str, servers: Sequence[Server], workloads: Sequence[Workload], rounds: int) -> Result:
    """Gives each server its own form of the workload, and logs every round. The first server is the baseline.

    A failed request ends the benchmark, since the figures would no longer be of the same work.
    """
    result = Result(workloads[-1], asyncio.run(compare(servers, workloads, rounds)), GoodputLimits())
    for server in servers:
        errors = result.errors(server.name)
        if errors:
            raise RuntimeError(f"{server.name} failed on {name}: {errors[0]}")
        done = [(turn.prompt_tokens, turn.output_tokens, round(turn.seconds, 2)) for turn in result.rounds(server.name)]
        print(f"{name}, {server.name}: tokens in, out and seconds: {done}", file=sys.stderr)
    return result
