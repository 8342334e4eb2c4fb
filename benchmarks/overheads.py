"""Measures what the gateway adds to a token, and what a hand-off adds to the time to the first one."""

import asyncio
import contextlib
import os
import secrets
import statistics
import time
from collections.abc import Iterable
from dataclasses import replace

import aiohttp
from servers import LAYOUTS, TEXT_MODEL, quartet

from quartet_operator.bench.client import Server
from quartet_operator.bench.load import compare
from quartet_operator.bench.measures import GoodputLimits
from quartet_operator.bench.report import Result
from quartet_operator.bench.workloads import WORKLOADS
from quartet_server.contract.settings import TOKEN_VARIABLE
from quartet_server.wire import messages
from quartet_server.wire.client import WorkerClient

ROUNDS_BY_PROMPT_TOKENS = {130: 60, 2000: 16}
STREAM_ROUNDS = 200
PROMPT = list(range(1000, 1130))
ANSWER_TOKENS = 32


def report(label: str, pairs: Iterable[tuple[float, float]]) -> None:
    """Prints the share that an overhead adds. Each pair holds the seconds without the overhead, and with it."""
    low, median, high = statistics.quantiles(slower / plain - 1 for plain, slower in pairs)
    print(f"{label}: {median:+.1%}, with quartiles of {low:+.1%} and {high:+.1%}.", flush=True)


async def stream_seconds(url: str) -> list[tuple[float, float]]:
    """Times streams from their first token to their end, in pairs: from the worker itself, and through the gateway."""
    async with (
        aiohttp.ClientSession(url, raise_for_status=True) as http,
        WorkerClient(os.environ[TOKEN_VARIABLE]) as wire,
    ):
        status = await http.get("/status")
        (pod,) = (await status.json())["pods"]
        async with wire.call(pod["address"], messages.CardRequest("chat")) as replies:
            fingerprint = (await replies.next(messages.Card)).fingerprint
        greedy = messages.Sampling(temperature=0)
        generation = messages.Generation("chat", fingerprint, PROMPT, ANSWER_TOKENS, greedy, ignore_eos=True)
        body = {"model": "chat", "prompt": PROMPT, "max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}

        async def direct() -> float:
            async with wire.call(pod["address"], messages.Generate(generation)) as replies:
                await replies.next(messages.Tokens)
                start = time.perf_counter()
                while not (await replies.next(messages.Tokens)).finish:
                    pass
                return time.perf_counter() - start

        async def through_gateway() -> float:
            async with http.post("/v1/completions", json=body | {"stream": True}) as response:
                times = [time.perf_counter() async for line in response.content if line.startswith(b"data:")]
                return times[-1] - times[0]

        return [(await direct(), await through_gateway()) for _ in range(STREAM_ROUNDS)]


def main() -> None:
    os.environ[TOKEN_VARIABLE] = secrets.token_hex()
    model = {"name": "chat", "uri": f"hf://{TEXT_MODEL}"}
    with contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(quartet(roles, model)).url for name, roles in LAYOUTS.items()}
        report("The gateway, for a token", asyncio.run(stream_seconds(urls["one pod"])))
        servers = [Server(name, f"{url}/v1") for name, url in urls.items()]
        for tokens, rounds in ROUNDS_BY_PROMPT_TOKENS.items():
            workload = replace(WORKLOADS["prompt"], prompt_tokens=tokens)
            result = Result(workload, asyncio.run(compare(servers, [workload] * 2, rounds)), GoodputLimits())
            pairs = zip(*map(result.rounds, LAYOUTS), strict=True)
            report(f"A hand-off of {tokens} tokens", ((whole.seconds, split.seconds) for whole, split in pairs))


if __name__ == "__main__":
    main()
