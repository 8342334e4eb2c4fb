"""Quartet, in one pod and split, beside llama.cpp: the same weights, over HTTP, taking turns.

python benchmarks/peer.py --llama-server PATH --gguf SmolLM2-135M-Instruct-f16.gguf
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = "llama.cpp"
LAYOUTS = {"one pod": ["decode"], "split": ["visual", "audio", "prefill", "decode"]}
TEMPLATE_TOKENS = 30
WORDS = re.findall(  # one token each
    r"\w+", "time year people way day man thing woman life child world school state family student group country hand"
)


@dataclass(frozen=True)
class Workload:
    streams: int
    prompt_tokens: int
    answer_tokens: int


WORKLOADS = {"single": Workload(1, 130, 128), "batch": Workload(16, 130, 128), "prompt": Workload(1, 2000, 1)}


async def stream(session: aiohttp.ClientSession, url: str, workload: Workload, text: str) -> tuple[float, float]:
    """When the first token came, and when the last."""
    request = {
        "model": MODEL,
        "messages": [{"role": "user", "content": text}],
        "max_tokens": workload.answer_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    times: list[float] = []
    usage: dict[str, int] = {}
    async with session.post(f"{url}/v1/chat/completions", json=request, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                usage = chunk.get("usage") or usage
                if any(choice["delta"].get("content") or choice["finish_reason"] for choice in chunk["choices"]):
                    times.append(time.perf_counter())
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (workload.prompt_tokens, workload.answer_tokens):
        raise RuntimeError(f"{url} did other work than {workload}: {usage}")
    return times[0], times[-1]


async def tokens_per_second(url: str, workload: Workload, seed: str) -> float:
    """The seed makes prompts that no cache has seen, and that are the same for every server."""
    choices = random.Random(seed).choices
    texts = [" ".join(choices(WORDS, k=workload.prompt_tokens - TEMPLATE_TOKENS)) for _ in range(workload.streams)]
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=900)) as session:
        start = time.perf_counter()
        times = await asyncio.gather(*(stream(session, url, workload, text) for text in texts))
    first, last = times[0][0], max(last for _, last in times)
    if workload.answer_tokens == 1:
        return workload.prompt_tokens / (first - start)
    if workload.streams == 1:
        return (workload.answer_tokens - 1) / (last - first)
    return workload.streams * workload.answer_tokens / (last - start)


@contextlib.contextmanager
def server(command: list[str], log: Path, probe: str | None = None) -> Iterator[str]:
    """Without a probe, it waits for the line that `quartet serve` prints once every pod is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with (
        log.open("wb") as output,
        subprocess.Popen([*command, "--port", str(port)], stdout=output, stderr=output) as process,
    ):
        try:
            while not (answers(url + probe) if probe else "Serving on" in log.read_text()):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} exited:\n{log.read_text()}")
                time.sleep(0.5)
            yield url
        finally:
            process.terminate()


def answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


def quartet(roles: list[str], manifest: Path) -> list[str]:
    spec = {"device": "cpu", "models": [{"uri": f"hf://{MODEL}"}], **{role: {"replicas": 1} for role in roles}}
    resource = {"apiVersion": "quartet.dev/v1alpha1", "kind": "ModelDeployment", "metadata": {"name": "bench"}}
    manifest.write_text(json.dumps({**resource, "spec": spec}))
    return [str(Path(sys.executable).with_name("quartet")), "serve", "-f", str(manifest)]


def table(rates: dict[str, dict[str, list[float]]]) -> str:
    lines = [f"| Workload | {PEER} | " + " | ".join(f"{name} | ratio" for name in LAYOUTS) + " |"]
    lines.append("|---" * (2 + 2 * len(LAYOUTS)) + "|")
    for workload, by_server in rates.items():
        cells = [workload, f"{statistics.median(by_server[PEER]):.0f} tok/s"]
        for name in LAYOUTS:
            ratios = [ours / theirs for ours, theirs in zip(by_server[name], by_server[PEER], strict=True)]
            cells.append(f"{statistics.median(by_server[name]):.0f} tok/s")
            cells.append(f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--llama-flags", default="-t 2 -np 16 -c 40960 -fa on", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        peer = [
            arguments.llama_server,
            "-m",
            arguments.gguf,
            "--host",
            "127.0.0.1",
            *shlex.split(arguments.llama_flags),
        ]
        urls = {PEER: stack.enter_context(server(peer, folder / "peer.log", "/health"))}
        for name, roles in LAYOUTS.items():
            command = quartet(roles, folder / f"{name}.json")
            urls[name] = stack.enter_context(server(command, folder / f"{name}.log"))
        for url in urls.values():
            asyncio.run(tokens_per_second(url, Workload(2, 64, 16), "warm-up"))

        rates: dict[str, dict[str, list[float]]] = {w: {name: [] for name in urls} for w in arguments.workloads}
        names = list(urls)
        for turn in range(arguments.rounds):
            for workload in arguments.workloads:
                for name in names[turn % len(names) :] + names[: turn % len(names)]:
                    rate = asyncio.run(tokens_per_second(urls[name], WORKLOADS[workload], f"{workload} {turn}"))
                    rates[workload][name].append(rate)
                    print(f"round {turn + 1}, {workload}, {name}: {rate:.1f} tok/s", file=sys.stderr)
    print(table(rates))


if __name__ == "__main__":
    main()
