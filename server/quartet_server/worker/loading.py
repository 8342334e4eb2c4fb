"""Loads, in the rank, those parts of a model that this pod runs."""

import contextlib
import ctypes
import gc
import hashlib
import logging
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import Dtype, WorkerModel, WorkerSettings
from quartet_server.engine.decoder import Decoder
from quartet_server.engine.encoding import PREPARING_AT_ONCE, EncoderQueue
from quartet_server.engine.events import Emit
from quartet_server.engine.generator import Generator
from quartet_server.kernels.backend import Backend
from quartet_server.kernels.choice import select_backend
from quartet_server.models.catalogue import family_of
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.family import end_tokens
from quartet_server.worker import resources
from quartet_server.worker.commands import Loaded
from quartet_server.worker.sizing import LEAST_CONTEXT, Room, gibibytes, pool_pages

log = logging.getLogger(__name__)

ENCODER_BATCH = 8
RUNNING_AT_ONCE = 64
DECODER = "decoder"


@dataclass
class Parts:
    encoders: dict[Role, EncoderQueue] = field(default_factory=dict)
    generator: Generator | None = None

    def by_name(self) -> dict[str, EncoderQueue | Generator]:
        named: dict[str, EncoderQueue | Generator] = {stage.value: queue for stage, queue in self.encoders.items()}
        return named | ({DECODER: self.generator} if self.generator else {})


def _torch_dtype(name: Dtype) -> torch.dtype | None:
    return None if name == "auto" else getattr(torch, name)


class Loader:
    def __init__(self, settings: WorkerSettings, device: torch.device, wake: Callable[[], None], emit: Emit) -> None:
        self._settings = settings
        self._device = device
        self._wake = wake
        self._emit = emit
        self._preparers = ThreadPoolExecutor(PREPARING_AT_ONCE, thread_name_prefix="prepare")
        self._pool_bytes: dict[str, int] = {}
        """Of each model that is loaded."""

    def load(self, name: str, folder: Path) -> tuple[Parts, Loaded]:
        model = next(model for model in self._settings.models if model.name == name)
        checkpoint = Checkpoint(folder)
        family, stages = family_of(checkpoint), self._settings.stages
        encoders = {stage: part for stage, part in family.encoders.items() if stage in stages}
        decoding = [stage for stage in family.decoder.stages if stage in stages]
        tensors = [prefix for part in encoders.values() for prefix in part.tensors]
        self._require(name, checkpoint.size(*tensors, *(family.decoder.tensors if decoding else ())))

        options = f"{checkpoint.fingerprint()} {model.dtype} {model.kv_cache_dtype} {model.max_context}"
        fingerprint = hashlib.sha256(options.encode()).hexdigest()[:16]
        parts, weight_bytes, pool_bytes, card = Parts(), {}, 0, None
        for stage, part in encoders.items():
            encoder = part.load(checkpoint, self._backend(checkpoint, stages[stage].dtype or model.dtype))
            size = stages[stage].max_batch_size or ENCODER_BATCH
            parts.encoders[stage] = EncoderQueue(encoder, size, self._preparers, self._wake, self._emit)
            weight_bytes[stage.value] = encoder.weight_bytes
        if decoding:
            decoder = family.decoder.load(checkpoint, self._backend(checkpoint, model.dtype))
            running = stages[decoding[-1]].max_batch_size or RUNNING_AT_ONCE
            parts.generator, pool_bytes = self._generator(model, decoder, end_tokens(checkpoint), running)
            weight_bytes[DECODER] = decoder.weight_bytes
            if Role.DECODE in decoding:
                card = family.card(checkpoint, fingerprint, parts.generator.context)
        self._pool_bytes[name] = pool_bytes
        return parts, Loaded(fingerprint, [*encoders, *decoding], weight_bytes, card)

    def _backend(self, checkpoint: Checkpoint, dtype: Dtype) -> Backend:
        return select_backend(self._device, _torch_dtype(dtype), checkpoint.dtype)

    def _generator(
        self, model: WorkerModel, decoder: Decoder, ends: frozenset[int], running: int
    ) -> tuple[Generator, int]:
        backend, shape = decoder.backend, decoder.kv_shape
        decoder.context = min(decoder.context, model.max_context or decoder.context)
        dtype = _torch_dtype(model.kv_cache_dtype) or backend.kv_dtype
        page_bytes = 2 * shape.layers * shape.heads * shape.head_size * backend.page_size * dtype.itemsize

        def pages_for(tokens: int) -> int:
            return math.ceil(tokens / backend.page_size) + math.ceil(decoder.memory_tokens / backend.page_size)

        least = pages_for(min(decoder.context, LEAST_CONTEXT))
        if model.kv_cache_bytes is None:
            sharers = max(1, len(self._settings.models) - len(self._pool_bytes))
            pages = pool_pages(self._room(), sharers, page_bytes, least, running * pages_for(decoder.context))
        elif (pages := model.kv_cache_bytes // page_bytes) < least:
            raise LoadError(f"kvCache.size is too small for one short request, which needs {least * page_bytes} bytes.")
        self._require(model.name, pages * page_bytes, "for its KV cache ")
        generator = Generator(decoder, backend.pool(shape, pages, dtype), ends, running, self._emit)
        if generator.context < decoder.context:
            message = 'Model "%s" has KV for %d tokens, which is less than its context of %d.'
            log.warning(message, model.name, generator.context, decoder.context)
        return generator, pages * page_bytes

    def _room(self) -> Room:
        return_freed_memory(self._device)
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            return Room(total, total - free)
        used = resources.memory_used(os.getpid(), os.getppid()) + sum(self._pool_bytes.values())
        return Room(resources.memory_budget(), used)

    def _require(self, name: str, size: int, purpose: str = "") -> None:
        """Refusing one model is better than having the pod killed with all of them."""
        if size and size > (room := self._room()).free:
            role = self._settings.role
            remedy = "Use a larger GPU" if self._device.type == "cuda" else f"Raise {role}.resources.limits.memory"
            raise LoadError(
                f'Model "{name}" needs {gibibytes(size)} {purpose}on {role}, where {gibibytes(max(room.free, 0))} '
                f"of {gibibytes(room.budget)} are free. {remedy}."
            )


def return_freed_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError):  # glibc alone has it, and alone needs it
        ctypes.CDLL(None).malloc_trim(0)
