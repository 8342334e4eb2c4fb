"""Measures the processor time of each streamed token, with many streams of a model that computes almost nothing.

With another checkout's command, the two take turns, and the last line is this tree's share of the other's time.
"""

import argparse
import asyncio
import contextlib
import tempfile
from pathlib import Path

import aiohttp
from processor_time import KINDS, microseconds_by_kind, save_hollow_llama, spread
from servers import QUARTET, Running, quartet


async def stream_all(url: str, streams: int, tokens: int) -> None:
    async def stream(number: int) -> None:
        body = {"model": "hollow", "messages": [{"role": "user", "content": "a"}], "max_tokens": tokens}
        body |= {"stream": True, "ignore_eos": True, "seed": number, "stream_options": {"include_usage": True}}
        async with http.post("/v1/chat/completions", json=body) as response:
            if f'"completion_tokens":{tokens}'.encode() not in await response.read():
                raise RuntimeError("A stream has ended early.")

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as http:
        await asyncio.gather(*map(stream, range(streams)))


def microseconds_a_token(server: Running, streams: int, tokens: int) -> dict[str, float]:
    before = microseconds_by_kind(server.pid)
    asyncio.run(stream_all(server.url, streams, tokens))
    used = microseconds_by_kind(server.pid) - before
    return {kind: used[kind] / (streams * tokens) for kind in KINDS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, nargs="?", help="another checkout's .venv/bin/quartet")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=256, help="in each answer")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    commands = {"This tree": QUARTET} | ({"Other": arguments.other} if arguments.other else {})
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    with contextlib.ExitStack() as stack:
        model = save_hollow_llama(Path(stack.enter_context(tempfile.TemporaryDirectory())), 1, 1, 8)
        model["chatTemplate"] = "{{ messages[0].content }}"
        batch = {"maxBatchSize": arguments.streams, "maxWaiting": arguments.streams}
        servers = {
            name: stack.enter_context(quartet(["decode"], model, command=command, role_fields=batch))
            for name, command in commands.items()
        }
        for server in servers.values():
            microseconds_a_token(server, arguments.streams, 8)
        for _ in range(arguments.rounds):
            for name, server in servers.items():
                rounds[name].append(microseconds_a_token(server, arguments.streams, arguments.tokens))
    print(f"| µs a token | {' | '.join(KINDS)} |\n" + "|---" * (1 + len(KINDS)) + "|")
    for name, figures in rounds.items():
        print(f"| {name} | {' | '.join(spread([figure[kind] for figure in figures]) for kind in KINDS)} |")
    if arguments.other:
        ours, theirs = ([figure["gateway"] + figure["worker"] for figure in figures] for figures in rounds.values())
        shares = [our / their for our, their in zip(ours, theirs, strict=True)]
        print(f"The gateway and the worker together take {spread(shares, 2)} of the other's time.")


if __name__ == "__main__":
    main()
