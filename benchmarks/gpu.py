"""The engine beside transformers' `generate`, on one GPU, with random weights of Llama 3 8B's shape."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.decoder import Decoder
from quartet_server.engine.generation.generator import Generator, ModelHistory
from quartet_server.engine.generation.sampler import TokenSampler
from quartet_server.engine.generation.scheduler import SchedulerConfig
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.kernels.choice import select_backend
from quartet_server.kernels.int8 import Int8
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.llama import LlamaDecoder
from quartet_server.models.weights import Weights
from quartet_server.wire.engine_events import Event, Handoff
from quartet_server.wire.messages import Failure, Generation, Sampling, Tokens

FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "8b": (4096, 14336, 32, 32, 8, 128_256),
    "1b": (2048, 8192, 16, 32, 8, 128_256),
    "tiny": (64, 128, 2, 4, 2, 512),
}
PROMPT, ANSWER, ROUNDS = 130, 128, 3


class InMemory(Checkpoint):
    def __init__(self, model: Any) -> None:
        self._tensors: dict[str, Tensor] = model.state_dict()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._tensors[name]


def seconds(device: torch.device, work: Callable[[], object]) -> float:
    """The median, after one run that compiles and records."""
    times = []
    for _ in range(ROUNDS + 1):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def engine(decoder: Decoder) -> Callable[[int, int, int], None]:
    backend, ended = decoder.backend, []

    def emit(_: int, event: Event) -> None:
        if isinstance(event, Failure):
            raise event.error()
        if isinstance(event, Tokens) and event.finish:
            ended.append(event)

    paged = ModelRunner(TensorParallelGroup(), "model", decoder, backend.kv_dtype, 32_768 // backend.page_size)
    generator = Generator(paged, SchedulerConfig(64, 0), TokenSampler(decoder, set()), emit, ModelHistory())

    def run(streams: int, prompt: int, answer: int) -> None:
        ended.clear()
        for number, ids in enumerate(torch.randint(decoder.vocabulary, (streams, prompt)).tolist()):
            generator.start(number, Generation("model", "", ids, answer, Sampling(temperature=0)), Handoff.NONE)
        while len(ended) < streams:
            generator.admit()
            generator.step()

    return run


def report(
    name: str, device: torch.device, run: Callable[[int, int, int], object], read: float, bandwidth: float
) -> None:
    def timed(streams: int, prompt: int, answer: int) -> float:
        return seconds(device, lambda: run(streams, prompt, answer))

    single = (ANSWER - 1) / (timed(1, PROMPT, ANSWER) - timed(1, PROMPT, 1))
    rates = [single, *(count * ANSWER / timed(count, PROMPT, ANSWER) for count in (16, 64)), 2000 / timed(1, 2000, 1)]
    print(f"| {name} | {' | '.join(f'{rate:.0f}' for rate in rates)} | {single * read / bandwidth:.0%} |", flush=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="8b needs 48 GB, and 1b 10 GB")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    arguments = parser.parse_args()
    device, shape = arguments.device, dict(zip(FIELDS, SHAPES[arguments.shape], strict=True))
    config = transformers.LlamaConfig(**shape, max_position_embeddings=8192, eos_token_id=None)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        source, target = torch.ones(2, 1 << (28 if device.type == "cuda" else 24))
    bandwidth = 2 * source.nbytes / seconds(device, lambda: target.copy_(source))
    size = sum(it.nbytes for it in model.parameters())
    read = 1 - model.get_input_embeddings().weight.nbytes / size  # the share of the weights that a step reads

    def generate(streams: int, prompt: int, answer: int) -> None:
        ids = torch.randint(config.vocab_size, (streams, prompt), device=device)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=answer, do_sample=False, pad_token_id=0)

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    print(f"{name} copies {bandwidth / 1e9:.0f} GB/s.\n")
    print("| Tokens a second | 1 stream | 16 | 64 | Prompt | 1 stream, of the bandwidth |\n" + "|---" * 6 + "|")
    for name, int8 in (("Quartet", None), ("Quartet, int8", Int8())):
        weights = Weights(InMemory(model), select_backend(device, None, torch.bfloat16, int8), TensorParallelGroup())
        decoder = LlamaDecoder(weights, config, "model.", "lm_head", 0)
        report(name, device, engine(decoder), read * decoder.weight_bytes, bandwidth)
        del decoder, weights
    report("transformers", device, generate, read * size, bandwidth)


if __name__ == "__main__":
    main()
