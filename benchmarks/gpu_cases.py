"""The GPU benchmark's second table: many streams, a long prompt, adapters, experts, a hand-off and a swap."""

import http.client
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from gpu_engine import GREEDY, MOST_STREAMS, Engine, llama_decoder

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.connector.endpoint import Endpoint
from quartet_server.kernels.backend import Backend
from quartet_server.kernels.parking import HostCopy
from quartet_server.models.opening import open_checkpoint
from quartet_server.models.registry import family_of
from quartet_server.models.weights import Weights
from quartet_server.wire.engine_events import Handoff, Offered
from quartet_server.wire.fetch import Fetch
from quartet_server.wire.messages import KvOffer, Sampling, Tokens

PROMPT_TOKENS = 130
HANDED_OFF_TOKENS = 2000
ARRIVALS_A_STEP = 4
TOP_P = Sampling(temperature=0.8, top_p=0.9)
EXPERT_LAYERS = 4


@dataclass(frozen=True)
class Cases:
    """Each public method yields rows of the table."""

    model: Any
    new_backend: Callable[[], Backend]
    median_seconds: Callable[[Callable[[], object]], float]
    answer_tokens: int
    longest_prompt: int

    @property
    def _stream_tokens(self) -> int:
        """Enough KV for one stream that the scheduler's forecast admits it."""
        return PROMPT_TOKENS + self.answer_tokens + 192

    def streams(self) -> Iterator[tuple[str, str]]:
        engine = Engine(llama_decoder(self.model, self.new_backend()), MOST_STREAMS * self._stream_tokens)
        start = time.perf_counter()
        while engine.generator.warm_up():
            pass
        yield "The warm-up", f"{time.perf_counter() - start:.1f} s"
        for label, sampling in (("greedy", GREEDY), ("top-p", TOP_P)):
            run = partial(engine.generate, MOST_STREAMS, PROMPT_TOKENS, self.answer_tokens, sampling, ARRIVALS_A_STEP)
            rate = MOST_STREAMS * self.answer_tokens / self.median_seconds(run)
            yield (
                f"{MOST_STREAMS} streams, {ARRIVALS_A_STEP} arriving at each step, {label}",
                f"{rate:.0f} tokens a second",
            )

    def long_prompt(self) -> Iterator[tuple[str, str]]:
        engine = Engine(llama_decoder(self.model, self.new_backend()), self.longest_prompt + 256)
        first = self.median_seconds(lambda: engine.generate(1, self.longest_prompt, 1))
        engine.generate(1, self.longest_prompt, self.answer_tokens)
        gap = statistics.median(later - earlier for earlier, later in pairwise(engine.token_times))
        yield f"A prompt of {self.longest_prompt:,} tokens", f"{first:.2f} s"
        yield "Each token after it", f"{1000 * gap:.1f} ms"

    def adapters(self) -> Iterator[tuple[str, str]]:
        engine = Engine(llama_decoder(self.model, self.new_backend()), 16 * self._stream_tokens)
        run = partial(engine.generate, 16, PROMPT_TOKENS, self.answer_tokens)
        plain = self.median_seconds(run)
        engine.take_turns_on_adapters(count=8, rank=16)
        yield "16 streams on 8 adapters of rank 16", f"{plain / self.median_seconds(run):.0%} of the base's throughput"

    def experts(self) -> Iterator[tuple[str, str]]:
        """For the 8b shape, these are layers of Qwen3-30B-A3B, which has 48."""
        width = self.model.config.hidden_size // 2
        config = transformers.Qwen3MoeConfig(
            vocab_size=self.model.config.vocab_size,
            hidden_size=width,
            moe_intermediate_size=max(8, 3 * width // 8),
            num_hidden_layers=EXPERT_LAYERS,
            num_attention_heads=self.model.config.num_attention_heads,
            num_key_value_heads=4,
            head_dim=self.model.config.head_dim,
            num_experts=max(8, width // 16),
        )
        backend = self.new_backend()
        with tempfile.TemporaryDirectory() as folder:
            with backend.device:
                transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
            checkpoint = open_checkpoint(Path(folder))
            part = family_of(checkpoint).decoder
            assert part is not None
            decoder = part.load(Weights(checkpoint, backend, TensorParallelGroup()))
        for label in ("with graphs", "without") if backend.graphs else ("without graphs",):
            engine = Engine(decoder, 16 * self._stream_tokens)
            seconds = self.median_seconds(partial(engine.generate, 16, PROMPT_TOKENS, self.answer_tokens))
            problem = f" ({backend.graphs.problem})" if backend.graphs and backend.graphs.problem else ""
            yield (
                f"{EXPERT_LAYERS} layers of experts, 16 streams, {label}{problem}",
                f"{16 * self.answer_tokens / seconds:.0f} tokens a second",
            )
            backend.graphs = None

    def handoff(self) -> Iterator[tuple[str, str]]:
        """Both engines are on the one GPU, and the KV goes between them over TCP, as between two pods."""
        decoder = llama_decoder(self.model, self.new_backend())
        prefill, decode = (Engine(decoder, 2 * HANDED_OFF_TOKENS) for _ in range(2))

        def hand_off() -> None:
            prefill.events.clear()
            decode.events.clear()
            request = prefill.request(HANDED_OFF_TOKENS, 1)
            for engine, handoff in ((decode, Handoff.RECEIVE), (prefill, Handoff.SEND)):
                engine.generator.start(0, request, handoff, takes_offer=engine is prefill)
                engine.generator.admit()
            (offer,) = prefill.events
            assert isinstance(offer, KvOffer)
            decode.generator.feed(0, Offered(f"127.0.0.1:{listener.getsockname()[1]}", offer))
            prefill.run_until(2)
            assert isinstance(prefill.events[1], Tokens)
            decode.generator.feed(0, prefill.events[1])
            while not decode.events:
                time.sleep(0.0005)
                decode.generator.admit()
            prefill.generator.cancel(0)

        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=_accept, args=(listener, prefill.runner.connector.endpoint), daemon=True).start()
            split = self.median_seconds(hand_off)
        alone = self.median_seconds(lambda: prefill.generate(1, HANDED_OFF_TOKENS, 1))
        yield (
            f"The first token after {HANDED_OFF_TOKENS:,}, alone and handed off",
            f"{1000 * alone:.0f} and {1000 * split:.0f} ms",
        )

    def swap(self) -> Iterator[tuple[str, str]]:
        """Two models take turns, and only one is on the GPU at a time. Each turn opens a pool and gives a token."""
        turns = []
        for _ in range(2):
            decoder = llama_decoder(self.model, self.new_backend())
            start = time.perf_counter()
            turns.append((decoder, HostCopy(decoder, decoder.backend.device)))
            turns[-1][1].park()
        yield "Parking a model for the first time", f"{time.perf_counter() - start:.2f} s"

        def swap() -> None:
            turns.reverse()
            decoder, copy = turns[0]
            copy.restore()
            Engine(decoder, 1024).generate(1, PROMPT_TOKENS, 1)
            copy.park()

        yield "A swap to a parked model, to its first token", f"{self.median_seconds(swap):.2f} s"


def _accept(listener: socket.socket, endpoint: Endpoint) -> None:
    """Does what a worker does with each fetch."""
    while True:
        connected, _ = listener.accept()
        with connected.makefile("rb") as request:
            request.readline()
            length = int(http.client.parse_headers(request)["content-length"])
            endpoint.serve(connected, msgspec.msgpack.decode(request.read(length), type=Fetch))
