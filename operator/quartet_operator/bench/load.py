"""Sends a workload's requests to several servers, which take turns."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random

import aiohttp

from quartet_operator.bench.client import BenchError, Client, PreparedRequest, RequestTiming, Server
from quartet_operator.bench.workloads import Workload

MAX_SILENCE_SECONDS = 900
INTERRUPTION_TOKENS = 8
TOKENS_BEFORE_INTERRUPTIONS = 8

_REQUEST_ERRORS = (BenchError, aiohttp.ClientError, OSError, ValueError, KeyError, TypeError)


@dataclass
class Run:
    """The timings of one round of a workload on one server."""

    requests: list[RequestTiming]
    interruptions: list[RequestTiming] = field(default_factory=list)

    @property
    def all_requests(self) -> list[RequestTiming]:
        return self.requests + self.interruptions


Runs = dict[str, list[Run]]
"""The run of each round, by the server's name."""


async def compare(
    servers: Sequence[Server],
    workloads: Sequence[Workload],
    rounds: int,
    headers: Mapping[str, str] = {},
    done: Callable[[], None] = lambda: None,
) -> Runs:
    """Runs each server's own workload on it, once in each round. `done` is called as each request ends.

    Within a round every server gets the same inputs. The server that goes first changes from round to round.
    """
    seed = secrets.token_hex()
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=MAX_SILENCE_SECONDS)
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers) as session:
        # Each client gets a copy of its server, since the warm-up writes this workload's model into it.
        clients = [Client(session, replace(server)) for server in servers]
        turns = list(zip(clients, workloads, strict=True))
        for client, workload in turns:
            await _warm_up(client, workload)
        runs: Runs = {server.name: [] for server in servers}
        for round_number in range(rounds):
            first = round_number % len(turns)
            for client, workload in turns[first:] + turns[:first]:
                run = await _run(client, workload, Random(f"{seed} {round_number}"), done)
                runs[client.server.name].append(run)
    return runs


async def _warm_up(client: Client, workload: Workload) -> None:
    """Makes the server load the model, checks that requests work at all, and measures the chat template."""
    short = replace(workload, prompt_tokens=1, output_tokens=2)
    try:
        await client.choose_model(workload)
        send_short = client.prepare(short, Random())
        await send_short(RequestTiming())
        if workload.kind == "chat":
            send_one_word = client.prepare(replace(short, images=0), Random())
            timing = RequestTiming()
            await send_one_word(timing)
            client.server.template_tokens = max(0, timing.prompt_tokens - 1)
    except _REQUEST_ERRORS as error:
        raise BenchError(f"{client.server.name} cannot be measured: {_cause(error)}.") from error


async def _run(client: Client, workload: Workload, random: Random, done: Callable[[], None]) -> Run:
    # In a workload with interruptions, only those carry the images.
    main_workload = replace(workload, images=0) if workload.interruptions else workload
    interruption_workload = replace(workload, prompt_tokens=0, output_tokens=INTERRUPTION_TOKENS)
    requests = [(client.prepare(main_workload, random), RequestTiming()) for _ in range(workload.count)]
    interruptions = [
        (client.prepare(interruption_workload, random), RequestTiming()) for _ in range(workload.interruptions)
    ]
    run = Run([timing for _, timing in requests], [timing for _, timing in interruptions])
    unsent = iter(requests)

    async def send(request: PreparedRequest, timing: RequestTiming, delay: float = 0) -> None:
        await asyncio.sleep(delay)
        timing.start = time.perf_counter()
        try:
            await request(timing)
        except _REQUEST_ERRORS as error:
            timing.error = _cause(error)
        done()

    async def send_one_after_another() -> None:
        for request, timing in unsent:
            await send(request, timing)

    if workload.rate:
        delays = itertools.accumulate(random.expovariate(workload.rate) for _ in requests)
        senders = [send(request, timing, delay) for (request, timing), delay in zip(requests, delays, strict=True)]
    else:
        senders = [send_one_after_another() for _ in range(workload.concurrency)]
    main_load = asyncio.gather(*senders)
    if interruptions:
        first_streams = run.requests[: workload.concurrency]
        while not main_load.done() and not all(map(_is_under_way, first_streams)):
            await asyncio.wait([main_load], timeout=0.02)
    await asyncio.gather(main_load, *(send(request, timing) for request, timing in interruptions))
    return run


def _is_under_way(stream: RequestTiming) -> bool:
    """Whether the interruptions need not wait for this stream any longer."""
    return len(stream.arrivals) >= TOKENS_BEFORE_INTERRUPTIONS or bool(stream.error)


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError | TypeError | ValueError) and not isinstance(error, aiohttp.ClientError):
        return "its answer is not in OpenAI's shape"
    return str(error).rstrip(".") or type(error).__name__
