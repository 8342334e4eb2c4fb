"""Loads, on every rank of a group at once, those parts of a model that this pod runs."""

import gc
import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import Dtype, WorkerModel, WorkerSettings
from quartet_server.engine.decoder import Decoder
from quartet_server.engine.encoder import SharedEncoder
from quartet_server.engine.paged import PagedDecoder, local_shape
from quartet_server.engine.scheduler import Policy
from quartet_server.engine.team import Mirrored, Team, mirrored
from quartet_server.kernels.choice import select_backend
from quartet_server.models.cards import end_tokens
from quartet_server.models.catalogue import family_of
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.family import Part
from quartet_server.models.modules import Weights
from quartet_server.wire.messages import Failure
from quartet_server.worker.commands import Loaded
from quartet_server.worker.meter import Meter, agreed, return_freed_memory
from quartet_server.worker.sizing import CPU_PREFIX_TOKENS, LEAST_CONTEXT, pool_pages

ENCODER_BATCH = 8
RUNNING_AT_ONCE = 64
DECODER = "decoder"


class Decoding(NamedTuple):
    model: PagedDecoder
    policy: Policy
    end_tokens: frozenset[int]


@dataclass(frozen=True)
class Parts:
    encoders: dict[Role, tuple[SharedEncoder, int]]
    """Each with the size of its batches."""
    decoder: Decoding | None
    loaded: Loaded


def _torch_dtype(name: Dtype) -> torch.dtype | None:
    return None if name == "auto" else getattr(torch, name)


class Loader(Mirrored):
    def __init__(self, team: Team, settings: WorkerSettings, device: torch.device) -> None:
        super().__init__(team, "loader")
        self._settings = settings
        self._device = device
        self._host = Meter(team, settings, torch.device("cpu"))
        self._meter = self._host if device.type == "cpu" else Meter(team, settings, device)
        self._models: dict[str, Parts] = {}

    @mirrored
    def load(self, name: str, folder: str) -> Parts | Failure:
        result: Parts | Failure
        try:
            model = next(model for model in self._settings.models if model.name == name)
            result = self._models[name] = self._load(model, Path(folder))
        except LoadError as error:
            result = Failure(503, str(error))
        return_freed_memory()
        gc.freeze()  # a full collection of all that transformers imported would stall every stream
        return result

    def _load(self, model: WorkerModel, folder: Path) -> Parts:
        stages = self._settings.stages
        with agreed(self.team):
            checkpoint = Checkpoint(folder)
            family = family_of(checkpoint)
            options = f"{checkpoint.fingerprint()} {model.dtype} {model.kv_cache_dtype} {model.max_context}"
        fingerprint = hashlib.sha256(options.encode()).hexdigest()[:16]
        encoding = [stage for stage in family.encoders if stage in stages]
        decoding = [stage for stage in family.decoder_stages if stage in stages]
        parts: dict[str, Part[Any]] = {stage.value: family.encoders[stage] for stage in encoding}
        parts |= {DECODER: family.decoder} if decoding else {}

        whole = [name for name, part in parts.items() if self.team.size not in part.sizes]
        notes = [self._uncut(name, parts[name]) for name in whole]
        teams = {name: Team() if name in whole else self.team for name in parts if self.team.leads or name not in whole}
        self._meter.require(
            model.name, sum(checkpoint.size(*parts[name].tensors) // teams[name].size for name in teams)
        )
        with agreed(self.team):
            built = {name: parts[name].load(self._weights(model, checkpoint, name, teams[name])) for name in teams}
            ends = end_tokens(checkpoint) if decoding and self.team.leads else frozenset()
        weight_bytes = self.team.share({name: part.weight_bytes for name, part in built.items()})

        encoders = {
            stage: (
                SharedEncoder(teams[stage], f"{model.name}/{stage}", built[stage]),
                stages[stage].max_batch_size or ENCODER_BATCH,
            )
            for stage in encoding
            if stage in built
        }
        paged = self._paged(model, built.get(DECODER), teams.get(DECODER, Team()), decoding[-1]) if decoding else None
        with agreed(self.team):
            card = None
            if paged and self.team.leads:
                if (context := paged[0].context) < paged[0].decoder.context:
                    notes.append(f"Its KV cache holds {context} tokens, of a context of {paged[0].decoder.context}.")
                card = family.card(fingerprint, context) if Role.DECODE in decoding else None
        self._host.promised += paged[0].host_bytes if paged else 0
        loaded = Loaded(fingerprint, [*encoding, *decoding], weight_bytes, notes, card)
        return Parts(encoders, Decoding(*paged, ends) if paged else None, loaded)

    def _uncut(self, name: str, part: Part[Any]) -> str:
        return (
            f"Its {name} part cannot be cut {self.team.size} ways, so it runs whole on one rank. "
            f"These tensorParallel sizes work: {', '.join(map(str, part.sizes))}."
        )

    def _weights(self, model: WorkerModel, checkpoint: Checkpoint, part: str, team: Team) -> Weights:
        dtype = (None if part == DECODER else self._settings.stages[Role(part)].dtype) or model.dtype
        return Weights(checkpoint, select_backend(self._device, _torch_dtype(dtype), checkpoint.dtype), team)

    def _paged(
        self, model: WorkerModel, decoder: Decoder | None, team: Team, role: Role
    ) -> tuple[PagedDecoder, Policy] | None:
        """A rank that has no part of the decoder still takes part in the measuring."""
        stage, own_bytes = self._settings.stages[role], 0
        running = stage.max_batch_size or RUNNING_AT_ONCE
        if decoder:
            decoder.context = min(decoder.context, model.max_context or decoder.context)
            dtype = _torch_dtype(model.kv_cache_dtype) or decoder.backend.kv_dtype
            shape, size = local_shape(decoder.kv_shape, team), decoder.backend.page_size
            own_bytes = 2 * shape.layers * shape.heads * shape.head_size * size * dtype.itemsize
        page_bytes, counted, room = sum(self.team.share(own_bytes)), self._meter.counted(own_bytes), self._meter.room()

        pages = kept = 0
        with agreed(self.team):
            if decoder:
                short, full = (
                    math.ceil(tokens / size) + math.ceil(decoder.memory_tokens / size)
                    for tokens in (min(decoder.context, LEAST_CONTEXT), decoder.context)
                )
                kept = self._prefix_pages(model, decoder, page_bytes, room.budget // counted)
                if model.kv_cache_bytes is None:
                    sharers = max(1, len(self._settings.models) - len(self._models))
                    pages = pool_pages(room, sharers, counted, short, running * full + kept)
                elif (pages := model.kv_cache_bytes // page_bytes) < short:
                    raise LoadError(
                        f"kvCache.size is too small for a short request, which needs {short * page_bytes} bytes."
                    )
        pages = min(filter(None, self.team.share(pages)))
        host_pages = 0 if decoder and decoder.memory_tokens else model.host_cache_bytes // page_bytes
        host_pages = min(self.team.share(host_pages))
        self._meter.require(model.name, pages * own_bytes, "for its KV cache ")
        in_host = host_pages + (pages if self._meter is self._host else 0)
        self._host.require(model.name, in_host * own_bytes if host_pages else 0, "with kvCache.hostSize ")
        with agreed(self.team):
            paged = decoder and PagedDecoder(team, f"{model.name}/{DECODER}", decoder, dtype, pages, host_pages)
        return (paged, Policy(running, kept, stage.segment_tokens, stage.admission)) if paged else None

    def _prefix_pages(self, model: WorkerModel, decoder: Decoder, page_bytes: int, all_pages: int) -> int:
        """On the CPU, idle pages would otherwise take memory that the user never asked to spend."""
        if decoder.memory_tokens:
            return 0
        if model.prefix_cache_bytes is not None:
            return model.prefix_cache_bytes // page_bytes
        if self._device.type == "cuda" or model.kv_cache_bytes:
            return all_pages
        return math.ceil(max(CPU_PREFIX_TOKENS, decoder.context) / decoder.backend.page_size)
