"""Measures 16 streams on 8 LoRA adapters of rank 16 beside 16 on their base, and what 100 listed adapters cost."""

import argparse
import asyncio
import contextlib
import itertools
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from random import Random

import aiohttp
import peft
import psutil
import torch
import transformers
from processor_time import spread
from servers import TEXT_MODEL, Running, quartet

from quartet_operator.bench.inputs import words

STREAMS = 16
USED = 8
LISTED = 100
PROMPT_TOKENS = 100
ANSWER_TOKENS = 128


def save_adapters(model: str, folder: Path, dtype: torch.dtype) -> list[dict[str, str]]:
    """Each adapter adds to every matrix of the layers. Returns their entries in the model's `adapters`."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    for number in range(LISTED):
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.data = (0.01 * torch.randn(parameter.shape)).to(dtype)
        adapted.save_pretrained(str(folder / str(number)))
    return [{"name": str(number), "uri": f"file://{folder}/{number}"} for number in range(LISTED)]


async def tokens_a_second(url: str, names: Sequence[str], random: Random) -> float:
    async def stream(name: str) -> None:
        body = {"model": name, "messages": [{"role": "user", "content": words(random, PROMPT_TOKENS)}], "stream": True}
        body |= {"max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream_options": {"include_usage": True}}
        async with http.post("/v1/chat/completions", json=body | {"temperature": 0}) as response:
            if f'"completion_tokens":{ANSWER_TOKENS}'.encode() not in await response.read():
                raise RuntimeError("A stream has ended early.")

    async with aiohttp.ClientSession(url, raise_for_status=True) as http:
        start = time.perf_counter()
        await asyncio.gather(*map(stream, itertools.islice(itertools.cycle(names), STREAMS)))
        return STREAMS * ANSWER_TOKENS / (time.perf_counter() - start)


def megabytes(server: Running) -> float:
    return sum(int(child.memory_full_info().uss) for child in psutil.Process(server.pid).children(recursive=True)) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TEXT_MODEL)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the adapters' files")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    random = Random(0)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        adapters = save_adapters(arguments.model, folder, getattr(torch, arguments.dtype))
        model = {"name": "base", "uri": f"hf://{arguments.model}", "kvCache": {"prefixSize": 0}}
        plain, listing = (
            stack.enter_context(quartet(["decode"], model | more)) for more in ({}, {"adapters": adapters})
        )

        def run(server: Running, *names: str) -> float:
            return asyncio.run(tokens_a_second(server.url, names, random))

        run(plain, "base")
        run(listing, "base")
        for_listed = megabytes(listing) - megabytes(plain)
        names = [adapter["name"] for adapter in adapters[-USED:]]
        run(listing, *names)
        for_used = megabytes(listing) - megabytes(plain)
        rounds = [(run(plain, "base"), run(listing, "base"), run(listing, *names)) for _ in range(arguments.rounds)]
        file_megabytes = (folder / "0/adapter_model.safetensors").stat().st_size / 1e6
    print(f"| {STREAMS} streams | Tokens a second | Share | More memory, MB |\n" + "|---" * 4 + "|")
    rows = {"No adapter listed": 0.0, f"The base, with {LISTED} listed": for_listed, f"On {USED} of those": for_used}
    for column, (label, memory) in enumerate(rows.items()):
        rates = [each[column] for each in rounds]
        shares = [each[column] / each[0] for each in rounds]
        print(f"| {label} | {spread(rates, 0)} | {spread(shares, 2)} | {memory:.0f} |")
    print(f"\nEach adapter's file has {file_megabytes:.1f} MB.")


if __name__ == "__main__":
    main()
