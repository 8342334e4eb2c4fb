"""Measures the time to first token of a 2,000-token chat's first turn and of its second, in one pod and split."""

import asyncio
import json
import random
import statistics
import time
from typing import NamedTuple

import aiohttp
from servers import LAYOUTS, TEXT_MODEL, quartet

from quartet_operator.bench.inputs import words

ROUNDS = 5
PROMPT_TOKENS = 2000
TEMPLATE_TOKENS = 30  # what the chat template adds to the words


class ChatTimes(NamedTuple):
    """The seconds to the first token of each of a chat's two turns."""

    first: float
    second: float


async def turn(session: aiohttp.ClientSession, url: str, messages: list[dict[str, str]]) -> float:
    """Returns the seconds to the first token, and adds the answer to the messages."""
    request = {"model": TEXT_MODEL, "messages": messages, "max_tokens": 32, "temperature": 0, "stream": True}
    start = time.perf_counter()
    async with session.post(f"{url}/v1/chat/completions", json=request, raise_for_status=True) as reply:
        seconds = time.perf_counter() - start  # a stream's header comes with its first token
        events = [line.removeprefix(b"data: ") async for line in reply.content if line.startswith(b"data: {")]
    chunks = map(json.loads, events)
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    messages.append({"role": "assistant", "content": text})
    return seconds


async def chat(url: str, seed: int) -> ChatTimes:
    messages = [{"role": "user", "content": words(random.Random(seed), PROMPT_TOKENS - TEMPLATE_TOKENS)}]
    async with aiohttp.ClientSession() as session:
        first = await turn(session, url, messages)
        messages.append({"role": "user", "content": "Which of these words came first?"})
        return ChatTimes(first, await turn(session, url, messages))


def main() -> None:
    print("| Layout | First turn | Second turn | Sooner by |\n|---|---|---|---|")
    for name, roles in LAYOUTS.items():
        with quartet(roles, {"uri": f"hf://{TEXT_MODEL}"}) as server:
            asyncio.run(chat(server.url, seed=0))  # warms up
            chats = [asyncio.run(chat(server.url, seed)) for seed in range(1, ROUNDS + 1)]
        first = statistics.median(times.first for times in chats)
        second = statistics.median(times.second for times in chats)
        ratios = [times.first / times.second for times in chats]
        spread = f"{statistics.median(ratios):.0f}x ({min(ratios):.0f} to {max(ratios):.0f})"
        print(f"| {name} | {first:.2f} s | {second:.3f} s | {spread} |")


if __name__ == "__main__":
    main()
