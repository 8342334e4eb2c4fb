"""The engine in the GPU benchmark's own process, on random weights that are written to no file."""

import math
import time
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.decoder import Decoder
from quartet_server.engine.generation.generator import Generator, ModelHistory
from quartet_server.engine.generation.sampler import TokenSampler
from quartet_server.engine.generation.scheduler import SchedulerConfig
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.kernels.adapters import LowRank
from quartet_server.kernels.backend import Backend
from quartet_server.kernels.fp8 import FP8, LARGEST, saturated
from quartet_server.kernels.quantized import QuantizedWeight, Weight
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.llama import LlamaDecoder
from quartet_server.models.weights import Weights
from quartet_server.wire.engine_events import Event, Handoff
from quartet_server.wire.messages import Failure, Generation, KvOffer, Sampling, Tokens

GREEDY = Sampling(temperature=0)
MOST_STREAMS = 256


@dataclass(frozen=True)
class Shape:
    """The sizes of a Llama, under the names that `LlamaConfig` gives them."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


SHAPES = {
    "8b": Shape(4096, 14336, 32, 32, 8, 128_256),
    "1b": Shape(2048, 8192, 16, 32, 8, 128_256),
    "tiny": Shape(64, 128, 2, 4, 2, 512),
}


class InMemory(Checkpoint):
    """A checkpoint that reads a model's own tensors. With `in_fp8`, its layers' matrices are rounded to FP8."""

    def __init__(self, model: Any, in_fp8: bool) -> None:
        self._tensors: dict[str, Tensor] = model.state_dict()
        self._in_fp8 = in_fp8

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def weight(self, name: str) -> Weight:
        tensor = self._tensors[name]
        if not (self._in_fp8 and name.endswith("_proj.weight")):
            return tensor
        scales = tensor.abs().amax(1, keepdim=True).float() / LARGEST
        codes = saturated(tensor / scales, FP8).view(torch.uint8)
        groups = torch.zeros(tensor.shape[1], dtype=torch.int32, device=tensor.device)
        return QuantizedWeight("fp8", codes, groups, scales, 0, torch.ones_like(scales[:, 0]))


def llama_decoder(model: Any, backend: Backend, in_fp8: bool = False) -> Decoder:
    weights = Weights(InMemory(model, in_fp8), backend, TensorParallelGroup())
    return LlamaDecoder(weights, model.config, "model.", "lm_head", 0)


class Engine:
    """A decoder with a KV pool of so many tokens and no prefix cache. A failure of any request is raised."""

    def __init__(self, decoder: Decoder, kv_tokens: int) -> None:
        backend = decoder.backend
        if backend.graphs:
            backend.graphs.drop()  # they hold the pool before this one
        pages = math.ceil(kv_tokens / backend.page_size)
        self.runner = ModelRunner(TensorParallelGroup(), "model", decoder, backend.kv_dtype, pages)
        self.events: list[KvOffer | Tokens] = []
        """The offers, and each request's last tokens."""
        self.token_times: list[float] = []
        self._adapters = cycle([""])
        events = self.events
        token_times = self.token_times

        def emit(_: int, event: Event) -> None:
            if isinstance(event, Failure):
                raise event.error()
            if isinstance(event, Tokens):
                token_times.append(time.perf_counter())
            if isinstance(event, KvOffer) or (isinstance(event, Tokens) and event.finish):
                events.append(event)

        history = ModelHistory()
        history.answer_lengths.average = 0  # or its first forecasts would keep most streams waiting
        config = SchedulerConfig(max_running=MOST_STREAMS, cached_pages=0)
        self.generator = Generator(self.runner, config, TokenSampler(decoder, set()), emit, history)

    def take_turns_on_adapters(self, count: int, rank: int) -> None:
        """Has each request take the next of so many random adapters, which add to all of the layers' matrices."""
        adapters = self.runner.decoder.backend.adapters
        parts = [part for site in adapters.sites for part in site if part.name.startswith("layers.")]
        terms = {
            part.name: LowRank(torch.randn(rank, len(part.inputs)) / 64, torch.randn(len(part.outputs), rank) / 64, 1)
            for part in parts
        }
        self.runner.adapters |= {str(number): adapters.pack(terms) for number in range(count)}
        self._adapters = cycle(self.runner.adapters)

    def request(self, prompt_tokens: int, answer_tokens: int, sampling: Sampling = GREEDY) -> Generation:
        prompt = torch.randint(self.runner.decoder.vocabulary, (prompt_tokens,)).tolist()
        return Generation("model", "", prompt, answer_tokens, sampling, adapter=next(self._adapters))

    def run_until(self, events: int) -> None:
        while len(self.events) < events:
            self.generator.admit()
            self.generator.step()

    def generate(
        self,
        streams: int,
        prompt_tokens: int,
        answer_tokens: int,
        sampling: Sampling = GREEDY,
        at_once: int = MOST_STREAMS,
    ) -> None:
        """Runs streams to their end. Before each step, `at_once` more of them arrive."""
        self.events.clear()
        self.token_times.clear()
        for request_id in range(streams):
            self.generator.start(request_id, self.request(prompt_tokens, answer_tokens, sampling), Handoff.NONE)
            if (request_id + 1) % at_once == 0:
                self.generator.admit()
                self.generator.step()
        self.run_until(streams)
