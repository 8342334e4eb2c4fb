"""The time to first token of a 2,000-token chat's first turn and of its second, in one pod and split."""

import asyncio
import json
import random
import statistics
import time

import aiohttp
from servers import LAYOUTS, TEXT_MODEL, quartet

from quartet_operator.bench.inputs import words

ROUNDS = 5
TEMPLATE_TOKENS = 30


async def turn(session: aiohttp.ClientSession, url: str, messages: list[dict[str, str]]) -> float:
    """Adds the answer to the messages. A stream's header comes with its first token."""
    request = {"model": TEXT_MODEL, "messages": messages, "max_tokens": 32, "temperature": 0}
    start = time.perf_counter()
    async with session.post(
        f"{url}/v1/chat/completions", json=request | {"stream": True}, raise_for_status=True
    ) as reply:
        seconds = time.perf_counter() - start
        chunks = [json.loads(line[6:]) async for line in reply.content if line.startswith(b"data: {")]
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    messages.append({"role": "assistant", "content": text})
    return seconds


async def chat(url: str, seed: int) -> tuple[float, float]:
    messages = [{"role": "user", "content": words(random.Random(seed), 2000 - TEMPLATE_TOKENS)}]
    async with aiohttp.ClientSession() as session:
        first = await turn(session, url, messages)
        messages.append({"role": "user", "content": "Which of these words came first?"})
        return first, await turn(session, url, messages)


def main() -> None:
    print("| Layout | First turn | Second turn | Sooner by |\n|---|---|---|---|")
    for name, roles in LAYOUTS.items():
        with quartet(roles, {"uri": f"hf://{TEXT_MODEL}"}) as (url, _):
            times = [asyncio.run(chat(url, seed)) for seed in range(ROUNDS + 1)][1:]
        first, second = (statistics.median(column) for column in zip(*times, strict=True))
        ratios = [before / after for before, after in times]
        spread = f"{statistics.median(ratios):.0f}x ({min(ratios):.0f} to {max(ratios):.0f})"
        print(f"| {name} | {first:.2f} s | {second:.3f} s | {spread} |")


if __name__ == "__main__":
    main()
