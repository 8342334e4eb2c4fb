"""Measures one caller's time to first token beside another caller's equal load, and beside that caller's flood.

Each of a caller's clients sends one request after another. No prompt is in a cache.
"""

import argparse
import asyncio
import os
import random
import statistics
import tempfile
from pathlib import Path

import aiohttp
from fairness import PAUSE_SECONDS, chat, first_token_seconds
from servers import LAYOUTS, TEXT_MODEL, quartet

from quartet_operator.bench.inputs import words
from quartet_server.contract.settings import API_KEY_FOLDER_VARIABLE

CALLERS = ("measured", "other")
PROMPT_WORDS = 100
ANSWER_TOKENS = 32
SETTLING_SECONDS = 5


async def one_request(session: aiohttp.ClientSession, rng: random.Random) -> float:
    request = chat(words(rng, PROMPT_WORDS), max_tokens=ANSWER_TOKENS, disable_prompt_cache=True)
    return await first_token_seconds(session, request)


async def measure(url: str, other_clients: int, requests: int) -> list[float]:
    rng = random.Random(0)

    def session_of(caller: str) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(url, headers={"x-api-key": caller}, connector=aiohttp.TCPConnector(limit=0))

    async def keep_sending() -> None:
        while True:
            await one_request(other, rng)

    async with session_of("measured") as measured, session_of("other") as other, asyncio.TaskGroup() as clients:
        tasks = [clients.create_task(keep_sending()) for _ in range(other_clients)]
        await asyncio.sleep(SETTLING_SECONDS)
        times = []
        for _ in range(requests):
            await asyncio.sleep(rng.uniform(*PAUSE_SECONDS))
            times.append(await one_request(measured, rng))
        for task in tasks:
            task.cancel()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=200, help="in the flood")
    parser.add_argument("--requests", type=int, default=9, help="how many are timed for each figure")
    arguments = parser.parse_args()
    print("| Layout | Beside 1 client | Beside the flood | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for caller in CALLERS:
            Path(folder, caller).write_text(caller)
        os.environ[API_KEY_FOLDER_VARIABLE] = folder
        for layout, roles in LAYOUTS.items():
            decoder_roles = [role for role in roles if role in ("prefill", "decode")]
            with quartet(decoder_roles, {"uri": f"hf://{TEXT_MODEL}"}) as server:
                runs = [asyncio.run(measure(server.url, count, arguments.requests)) for count in (1, arguments.clients)]
            cells = (f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})" for times in runs)
            equal, flooded = map(statistics.median, runs)
            print(f"| {layout} | {' | '.join(cells)} | {flooded / equal:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
