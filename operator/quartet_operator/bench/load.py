"""Sending a workload's requests, to several servers in turn."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random

import aiohttp

from quartet_operator.bench.client import BenchError, Call, Client, Request, Server
from quartet_operator.bench.workloads import Workload

SILENCE_SECONDS = 900
INTERRUPTION_TOKENS = 8
TOKENS_BEFORE_INTERRUPTIONS = 8
_FAILURES = (BenchError, aiohttp.ClientError, OSError, ValueError, KeyError, TypeError)


@dataclass
class Run:
    calls: list[Call]
    interruptions: list[Call] = field(default_factory=list)


Runs = dict[str, list[Run]]
"""By server, with one for each round."""


async def compare(
    servers: Sequence[Server],
    workloads: Sequence[Workload],
    rounds: int,
    headers: Mapping[str, str] = {},
    done: Callable[[], None] = lambda: None,
) -> Runs:
    """Each server has its own workload. The one to go first changes from round to round."""
    timeout, seed = aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_SECONDS), secrets.token_hex()
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers) as session:
        turns = [(Client(session, replace(it)), workload) for it, workload in zip(servers, workloads, strict=True)]
        for client, workload in turns:
            await _warm(client, workload)
        runs: Runs = {server.name: [] for server in servers}
        for number in range(rounds):
            for client, workload in turns[number % len(turns) :] + turns[: number % len(turns)]:
                runs[client.server.name].append(await _run(client, workload, Random(f"{seed} {number}"), done))
    return runs


async def _warm(client: Client, workload: Workload) -> None:
    """It loads the model, shows that requests work at all, and measures the chat template."""
    short = replace(workload, prompt_tokens=1, output_tokens=2)
    try:
        await client.choose_model(workload)
        await client.request(short, Random())(call := Call())
        if workload.kind == "chat":
            await client.request(replace(short, images=0), Random())(call := Call())
            client.server.template_tokens = max(0, call.prompt_tokens - 1)
    except _FAILURES as error:
        raise BenchError(f"{client.server.name} cannot be measured: {_cause(error)}.") from error


async def _run(client: Client, workload: Workload, random: Random, done: Callable[[], None]) -> Run:
    own = replace(workload, images=0) if workload.interruptions else workload
    aside = replace(workload, prompt_tokens=0, output_tokens=INTERRUPTION_TOKENS)
    waiting = [(client.request(own, random), Call()) for _ in range(workload.count)]
    others = [(client.request(aside, random), Call()) for _ in range(workload.interruptions)]
    run, queue = Run([call for _, call in waiting], [call for _, call in others]), iter(waiting)

    async def send(request: Request, call: Call, delay: float = 0) -> None:
        await asyncio.sleep(delay)
        call.start = time.perf_counter()
        try:
            await request(call)
        except _FAILURES as error:
            call.error = _cause(error)
        done()

    async def in_turn() -> None:
        for request, call in queue:
            await send(request, call)

    if workload.rate:
        delays = itertools.accumulate(random.expovariate(workload.rate) for _ in waiting)
        load = asyncio.gather(*(send(*pair, delay) for pair, delay in zip(waiting, delays, strict=True)))
    else:
        load = asyncio.gather(*(in_turn() for _ in range(workload.concurrency)))
    streams = run.calls[: workload.concurrency] if others else []
    while not load.done() and any(len(it.arrivals) < TOKENS_BEFORE_INTERRUPTIONS and not it.error for it in streams):
        await asyncio.wait([load], timeout=0.02)
    await asyncio.gather(load, *itertools.starmap(send, others))
    return run


def _cause(error: Exception) -> str:
    wrong_shape = isinstance(error, KeyError | TypeError | ValueError) and not isinstance(error, aiohttp.ClientError)
    return "its answer is not in OpenAI's shape" if wrong_shape else str(error).rstrip(".") or type(error).__name__
