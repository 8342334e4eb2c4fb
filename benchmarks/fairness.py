"""Measures a short request's time to first token, alone and beside a heavy request, in one pod and split.

The short request is sent again and again, at random moments, for as long as the heavy one lasts. So the step that is
under way when it arrives counts towards its wait. No prompt is in a cache.
"""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import aiohttp
from servers import LAYOUTS, TEXT_MODEL, quartet

from quartet_operator.bench.inputs import words

PROMPT_TOKENS = 2000
TEMPLATE_TOKENS = 30  # what the chat template adds to the words
PAUSE_SECONDS = (0.2, 0.6)  # between two short requests
TIMES_ALONE = 9

Request = dict[str, Any]


def chat(text: str, **options: Any) -> Request:
    messages = [{"role": "user", "content": text}]
    return {"model": TEXT_MODEL, "messages": messages, "stream": True, "ignore_eos": True, **options}


def short_request(rng: random.Random) -> Request:
    return chat(words(rng, 1), max_tokens=2, disable_prompt_cache=True)


def many_choices(rng: random.Random) -> Request:
    return chat(words(rng, 20), n=128, max_tokens=32)


def long_prompt(rng: random.Random) -> Request:
    return chat(words(rng, PROMPT_TOKENS - TEMPLATE_TOKENS), max_tokens=1)


HEAVY_REQUESTS = {"128 choices": many_choices, "A 2,000-token prompt": long_prompt}


async def first_token_seconds(session: aiohttp.ClientSession, request: Request) -> float:
    """Reads a whole answer, and returns the seconds to its first token."""
    start = time.perf_counter()
    async with session.post("/v1/chat/completions", json=request, raise_for_status=True) as reply:
        seconds = time.perf_counter() - start  # a stream's header comes with its first token
        if not (await reply.read()).endswith(b"data: [DONE]\n\n"):
            raise RuntimeError("An answer broke off.")
    return seconds


async def alone(session: aiohttp.ClientSession, rng: random.Random) -> list[float]:
    times = []
    for _ in range(TIMES_ALONE):
        await asyncio.sleep(rng.uniform(*PAUSE_SECONDS))
        times.append(await first_token_seconds(session, short_request(rng)))
    return times


async def beside(session: aiohttp.ClientSession, rng: random.Random, heavy_request: Request) -> list[float]:
    heavy = asyncio.create_task(first_token_seconds(session, heavy_request))
    times: list[float] = []
    while True:
        await asyncio.sleep(rng.uniform(*PAUSE_SECONDS))
        if heavy.done():
            await heavy
            return times
        times.append(await first_token_seconds(session, short_request(rng)))


async def measure(url: str, heavy: Callable[[random.Random], Request], rounds: int) -> str:
    """Returns a row's cells: the short request's median time alone, and its median and longest beside the heavy one."""
    rng = random.Random(0)
    async with aiohttp.ClientSession(url) as session:
        await first_token_seconds(session, short_request(rng))  # warms up
        usual = statistics.median(await alone(session, rng))
        times = [seconds for _ in range(rounds) for seconds in await beside(session, rng, heavy(rng))]
    cells = (f"{1000 * seconds:.0f} ms, {seconds / usual:.1f}x" for seconds in (statistics.median(times), max(times)))
    return f"{1000 * usual:.0f} ms | {' | '.join(cells)} | {len(times)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how many times each heavy request is sent")
    parser.add_argument("--layout", choices=LAYOUTS, help="measure only this layout")
    arguments = parser.parse_args()
    print("| Layout | Beside | Alone | Median | Longest | Requests |\n|---|---|---|---|---|---|")
    for layout in [arguments.layout] if arguments.layout else LAYOUTS:
        roles = [role for role in LAYOUTS[layout] if role in ("prefill", "decode")]
        with quartet(roles, {"uri": f"hf://{TEXT_MODEL}"}) as server:
            for name, heavy in HEAVY_REQUESTS.items():
                print(
                    f"| {layout} | {name} | {asyncio.run(measure(server.url, heavy, arguments.rounds))} |", flush=True
                )


if __name__ == "__main__":
    main()
