"""What a model will need in this pod, from its files alone. No weight is read."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from quartet_server.contract.report import WIRE_VERSION
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import Dtype, WorkerModel, WorkerSettings
from quartet_server.kernels.backend import Backend
from quartet_server.kernels.choice import select_backend
from quartet_server.kernels.int8 import BYTES_EACH, Int8, matches
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.family import DecoderPart, Part
from quartet_server.models.registry import family_of, open_checkpoint
from quartet_server.runtime import resources
from quartet_server.wire.rank_messages import KvProfile, ModelProfile

DECODER, SCORER, VOCODER = "decoder", "scorer", "vocoder"
RUNNING_AT_ONCE = 64
ENCODER_BATCH = 8
ENCODER_SHARE = 0.15  # of the device's memory, beyond which the default batch is smaller

LIVE_VALUES = 24  # a layer has about this many values alive for each of its input's
LIVE_LOGITS = 4
LIVE_MASKS = 2
LOADING_BYTES = 32 << 20  # a tokenizer, and modules that are imported late


def torch_dtype(name: Dtype) -> torch.dtype | None:
    return None if name == "auto" else getattr(torch, name)


@dataclass(frozen=True)
class Placed:
    """A part that this pod runs."""

    part: Part[Any]
    stages: list[Role]
    ranks: int
    """All of the group's, or one."""
    backend: Backend
    batch: int
    checkpoint: Checkpoint
    int8: Int8 | None


class LoadPlan:
    def __init__(self, settings: WorkerSettings, model: WorkerModel, folder: Path, device: torch.device) -> None:
        self.model = model
        self.checkpoint = checkpoint = open_checkpoint(folder)
        self.family = family = family_of(checkpoint, model.task)
        self._settings = settings
        self._on_gpu = device.type == "cuda"
        for pattern in model.unquantized_layers:
            if not any(matches(pattern, name) for name in checkpoint.names("")):
                raise LoadError(f'unquantizedLayers has "{pattern}", which matches none of the checkpoint\'s tensors.')
        options = f"{checkpoint.fingerprint()} {model.task} {model.dtype} {model.kv_cache_dtype} {model.max_context}"
        options += f" {WIRE_VERSION} {model.quantization} {model.unquantized_layers}"
        digest = hashlib.sha256(options.encode())
        if family.vocoder and family.vocoder.checkpoint:
            digest.update(family.vocoder.checkpoint.fingerprint().encode())
        for file in family.files:
            digest.update(file.name.encode() + file.read_bytes())
        self.fingerprint = digest.hexdigest()[:16]

        named: list[tuple[str, Part[Any] | None, tuple[Role, ...]]] = [
            *((stage.value, part, (stage,)) for stage, part in family.encoders.items()),
            (DECODER, family.decoder, family.decoder_stages),
            (SCORER, family.scorer, (Role.PREFILL,)),
            (VOCODER, family.vocoder, (Role.AUDIO,)),
        ]
        self.parts: dict[str, Placed] = {}
        for name, part, wanted in named:
            if part and (stages := [stage for stage in wanted if stage in settings.stages]):
                stage, files = settings.stages[stages[-1]], part.checkpoint or checkpoint
                quantization = (
                    "none" if name == VOCODER else (model if name in (DECODER, SCORER) else stage).quantization
                )
                int8 = Int8(tuple(model.unquantized_layers)) if quantization == "int8" else None
                backend = select_backend(device, torch_dtype(stage.dtype or model.dtype), files.dtype, int8)
                ranks = settings.tensor_parallel if settings.tensor_parallel in part.sizes else 1
                if ranks > 1:
                    backend.graphs = None  # a graph would have to hold the ranks' sums
                batch = stage.max_batch_size or self._default_batch(name, part, backend)
                self.parts[name] = Placed(part, stages, ranks, backend, 1 if name == VOCODER else batch, files, int8)

    def profile(self) -> ModelProfile:
        stages = [stage for placed in self.parts.values() for stage in placed.stages]
        home = self.family.home
        kv = self._kv(self.parts[DECODER]) if DECODER in self.parts else None
        context = kv.context if kv else self.model.max_context or 2**31
        files = {name: placed.checkpoint.size(*placed.part.tensors) for name, placed in self.parts.items()}
        return ModelProfile(
            fingerprint=self.fingerprint,
            stages=stages,
            home=home,
            on_gpu=self._on_gpu,
            file_bytes=sum(files.values()),
            weight_bytes=sum(self._on_device(self._held(it, files[name]), it) for name, it in self.parts.items()),
            loading_bytes=max((self._loading(it, files[name]) for name, it in self.parts.items()), default=0),
            working_bytes=max((self._working(name, it) for name, it in self.parts.items()), default=0),
            kv=kv,
            notes=[
                self._uncut(name, it) for name, it in self.parts.items() if it.ranks < self._settings.tensor_parallel
            ],
            card=self.family.card(self.fingerprint, context) if home in stages else None,
        )

    def kv_dtype(self) -> torch.dtype:
        return torch_dtype(self.model.kv_cache_dtype) or self.parts[DECODER].backend.kv_dtype

    def _default_batch(self, name: str, part: Part[Any], backend: Backend) -> int:
        if name in (DECODER, SCORER):
            return RUNNING_AT_ONCE
        if self._on_gpu:
            budget = self._settings.memory.gpu_budget or torch.cuda.get_device_properties(backend.device).total_memory
        else:
            budget = resources.memory_budget() // self._settings.data_parallel
        piece = LIVE_VALUES * part.rows * part.width * backend.dtype.itemsize
        return max(1, min(ENCODER_BATCH, int(ENCODER_SHARE * budget / piece)))

    def _on_device(self, whole: float, placed: Placed) -> int:
        """A GPU has one rank's share. The host has every group's whole."""
        return math.ceil(whole / placed.ranks if self._on_gpu else whole * self._settings.data_parallel)

    def _held(self, placed: Placed, size: int) -> float:
        stored = placed.checkpoint.dtype
        plain = placed.checkpoint.largest(*placed.part.tensors) if placed.part.whole_first else 0  # its input embedding
        files, int8 = placed.checkpoint, placed.int8
        matrices = [it for it in files.names(*placed.part.tensors) if len(files.shape(it)) == 2] if int8 else []
        narrowed = sum(math.prod(files.shape(it)) for it in matrices if int8 and int8.covers([it])) * stored.itemsize
        held = (size - narrowed) * placed.backend.weight_size(stored) + narrowed * BYTES_EACH
        held += plain * placed.ranks * placed.backend.dtype.itemsize
        return held / stored.itemsize

    def _loading(self, placed: Placed, size: int) -> int:
        passing = placed.checkpoint.largest(*placed.part.tensors) + LOADING_BYTES
        if self._on_gpu:
            return passing
        if placed.part.whole_first:
            passing += placed.ranks * size * placed.backend.dtype.itemsize // placed.checkpoint.dtype.itemsize
        return passing * self._settings.data_parallel

    def _working(self, name: str, placed: Placed) -> int:
        part, backend = placed.part, placed.backend
        longest = min(part.rows, self.model.max_context or part.rows) if name == SCORER else 0  # it runs whole
        rows = {DECODER: backend.step_tokens, SCORER: max(backend.score_tokens, longest)}.get(name)
        size = (
            LIVE_VALUES * (rows or placed.batch * part.rows) * part.width + LIVE_MASKS * longest**2
        ) * backend.dtype.itemsize
        if isinstance(part, DecoderPart):
            size += LIVE_LOGITS * placed.batch * part.vocabulary * 4
        return size if self._on_gpu else size * self._settings.data_parallel

    def _kv(self, placed: Placed) -> KvProfile:
        part, size = placed.part, placed.backend.page_size
        assert isinstance(part, DecoderPart)
        heads = max(1, part.shape.heads // placed.ranks)
        rank_bytes = 2 * part.shape.layers * heads * part.shape.head_size * size * self.kv_dtype().itemsize
        return KvProfile(
            page_size=size,
            page_bytes=self._on_device(rank_bytes * placed.ranks, placed),
            group_page_bytes=rank_bytes * placed.ranks,
            context=min(part.context, self.model.max_context or part.context),
            cross_attention_tokens=part.cross_attention_tokens,
            running=placed.batch,
            on_gpu=self._on_gpu,
        )

    def _uncut(self, name: str, placed: Placed) -> str:
        return (
            f"Its {name} part cannot be cut {self._settings.tensor_parallel} ways, so it runs whole on one rank. "
            f"These tensorParallel sizes work: {', '.join(map(str, placed.part.sizes))}."
        )
