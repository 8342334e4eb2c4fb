"""The time to first token of a 2,000-token chat's first turn and of its second, in one pod and split."""

import asyncio
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
from peer import LAYOUTS, MODEL, TEMPLATE_TOKENS, WORDS, quartet, server

ROUNDS = 5


async def turn(session: aiohttp.ClientSession, url: str, messages: list[dict[str, str]]) -> float:
    """Adds the answer to the messages. A stream's header comes with its first token."""
    request = {"model": MODEL, "messages": messages, "max_tokens": 32, "temperature": 0}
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
    messages = [{"role": "user", "content": " ".join(random.Random(seed).choices(WORDS, k=2000 - TEMPLATE_TOKENS))}]
    async with aiohttp.ClientSession() as session:
        first = await turn(session, url, messages)
        messages.append({"role": "user", "content": "Which of these words came first?"})
        return first, await turn(session, url, messages)


def main() -> None:
    print("| Layout | First turn | Second turn | Sooner by |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, roles in LAYOUTS.items():
            with server(quartet(roles, Path(folder, "spec.json")), Path(folder, "log")) as url:
                times = [asyncio.run(chat(url, seed)) for seed in range(ROUNDS + 1)][1:]
            first, second = (statistics.median(column) for column in zip(*times, strict=True))
            ratios = [before / after for before, after in times]
            spread = f"{statistics.median(ratios):.0f}x ({min(ratios):.0f} to {max(ratios):.0f})"
            print(f"| {name} | {first:.2f} s | {second:.3f} s | {spread} |")


if __name__ == "__main__":
    main()
