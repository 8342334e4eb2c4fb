"""The load plan: which parts of a model this pod runs, how, and in how much memory. No weight is read to make it.

Sizes are on the model's device. On GPUs that is one rank's share. On a CPU it is the sum over all ranks of all
replicas, since they share the host's memory.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from quartet_server.contract.report import WIRE_VERSION
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import Dtype, StageSettings, WorkerModel, WorkerSettings
from quartet_server.engine.kvcache.spec import STATE_DTYPE, KvSpec
from quartet_server.kernels.backend import Backend
from quartet_server.kernels.choice import multiplies_bfloat16, select_backend
from quartet_server.kernels.cuda.support import is_plain_by_choice, triton_problem
from quartet_server.kernels.fp8 import FP8
from quartet_server.kernels.int4 import Int4
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.narrowing import Narrowing
from quartet_server.kernels.rounding import Rounding, matches
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import DamagedCheckpointError, LoadError
from quartet_server.models.failures import explain
from quartet_server.models.family import DECODER, SCORER, VOCODER, DecoderPart, HeldTensor, Part
from quartet_server.models.opening import open_checkpoint
from quartet_server.models.registry import family_of
from quartet_server.rank.judging import by_folder, judge, loaded_prefixes, weights_needed
from quartet_server.runtime import resources
from quartet_server.wire.messages import Card
from quartet_server.wire.rank_messages import KvProfile, ModelProfile, Unsupported, WeightsNeeded

DEFAULT_MAX_SEQUENCES = 64  # in a batch of a decoder or a scorer
DEFAULT_GPU_SEQUENCES = 256
DEFAULT_MAX_TILES = 8  # in a batch of an encoder
ENCODER_MEMORY_SHARE = 0.15  # of the device's memory, beyond which an encoder's default batch is smaller
UNLIMITED_CONTEXT = 2**31

# What a pass holds at once, by which its working memory is estimated.
LIVE_VALUES = 24  # in a layer, for each value of its input
LIVE_LOGITS = 4  # copies of a decoder's logits, in float32
LIVE_STATES = 8  # for a recurrent layer's scan, in units of one sequence's whole state
LIVE_MASKS = 2  # attention masks of a scorer, each of its longest input squared

GRAPH_BYTES = 256 << 20  # a decoder's CUDA graphs, with their activations and their logits

LOADING_OVERHEAD_BYTES = 32 << 20  # a tokenizer, and modules that are imported late

_UNJOINED_MATRICES = ("o_proj.weight", "down_proj.weight")
"""The fused path and the experts join their other matrices, which leaves little to pad."""
_LEAST_MATRIX_ROWS = 16
"""A tensor with fewer rows is taken for a table of embeddings, which is not padded."""
_ROUNDINGS: dict[str, type[Rounding]] = {"int8": Int8, "int4": Int4}


def torch_dtype(name: Dtype) -> torch.dtype | None:
    """Returns the dtype that a setting names, or None for "auto"."""
    return None if name == "auto" else getattr(torch, name)


@dataclass(frozen=True)
class PlannedPart:
    """A part that this pod runs, and how."""

    part: Part[Any]
    stages: list[Role]
    """The stages of the part that this pod runs. The last one's settings apply."""
    ranks: int
    """How many ranks it is sharded over: all of the replica's, or one."""
    backend: Backend
    max_batch: int
    checkpoint: Checkpoint
    rounding: Rounding | None

    @property
    def file_bytes(self) -> int:
        return self.checkpoint.size(*self.part.prefixes)


def inspect_model(
    settings: WorkerSettings, model: WorkerModel, folder: Path, device: torch.device
) -> ModelProfile | WeightsNeeded | Unsupported:
    """Tells what a model needs in this pod. If its weights are yet to be fetched, it is judged by its small files.

    An error that a new copy of a file, or another try, might mend is raised.
    """
    try:
        checkpoint = open_checkpoint(folder, model.task)
        family = family_of(checkpoint, model.task)
        needed = weights_needed(checkpoint, family, settings.stages)
        if needed:
            _check_unquantized_layers(model, checkpoint)
            judge(family)
            return needed
        return LoadPlan(settings, model, folder, device).profile()
    except DamagedCheckpointError:
        raise
    except LoadError as error:
        return Unsupported(str(error))
    except (ImportError, ValueError) as error:  # how transformers refuses a model
        return Unsupported(explain(error))


class LoadPlan:
    """One model's plan in one pod. Raises `LoadError` if the model cannot be served."""

    def __init__(self, settings: WorkerSettings, model: WorkerModel, folder: Path, device: torch.device) -> None:
        self.model = model
        self.checkpoint = open_checkpoint(folder, model.task)
        self.family = family_of(self.checkpoint, model.task)
        self._settings = settings
        self._device = device
        self._on_gpu = device.type == "cuda"
        _check_unquantized_layers(model, self.checkpoint)
        self.parts: dict[str, PlannedPart] = {}
        for name, (part, stages) in self.family.parts.items():
            stages_here = [stage for stage in stages if stage in settings.stages]
            if stages_here:
                self.parts[name] = self._plan_part(name, part, stages_here)
        self.fingerprint = self._fingerprint() if self.parts else ""
        """A pod that runs no part of the model has none, and so needs nothing of its weights."""

    def profile(self) -> ModelProfile:
        """Returns what the worker needs to know to make room for the model, and to announce it."""
        parts = self.parts.values()
        stages = [stage for planned in parts for stage in planned.stages]
        home = self.family.home
        kv = self._kv_profile(self.parts[DECODER]) if DECODER in self.parts else None
        context = kv.context if kv else (self.model.max_context or UNLIMITED_CONTEXT)
        card = self.family.card(self.fingerprint, context) if home in stages else None
        return ModelProfile(
            fingerprint=self.fingerprint,
            stages=stages,
            home=home,
            on_gpu=self._on_gpu,
            file_bytes=sum(planned.file_bytes for planned in parts),
            weight_bytes=sum(
                self._on_device(_weight_bytes(planned) + _unstored_bytes(planned), planned) for planned in parts
            ),
            loading_bytes=max((self._loading_bytes(planned) for planned in parts), default=0),
            working_bytes=max((self._working_bytes(name, planned) for name, planned in self.parts.items()), default=0),
            kv=kv,
            notes=[note for name, planned in self.parts.items() for note in self._notes(name, planned)],
            card=card,
            card_digest=_card_digest(card) if card else "",
            prefixes=by_folder(loaded_prefixes(self.checkpoint, self.family, self._settings.stages)),
        )

    def kv_dtype(self) -> torch.dtype:
        name = self.model.kv_cache_dtype
        return FP8 if name == "fp8" else torch_dtype(name) or self.parts[DECODER].backend.kv_dtype

    def _fingerprint(self) -> str:
        """Hashes the model's files and options. Pods work together on a request only if their fingerprints agree."""
        model = self.model
        options = (
            f"{self.checkpoint.fingerprint()} {model.task} {model.dtype} {model.kv_cache_dtype} {model.max_context}"
            f" {WIRE_VERSION} {model.quantization} {model.unquantized_layers}"
        )
        digest = hashlib.sha256(options.encode())
        if model.activations != "auto":  # earlier releases have no such option
            digest.update(model.activations.encode())
        decoder = self.family.decoder
        if decoder and not decoder.cache_shape(1).is_plain:  # earlier releases hand such a cache off in another form
            digest.update(b"kinds")
        vocoder = self.family.vocoder
        if vocoder and vocoder.checkpoint:
            digest.update(vocoder.checkpoint.fingerprint().encode())
        for file in self.family.files:
            digest.update(file.name.encode() + file.read_bytes())
        return digest.hexdigest()[:16]

    def _plan_part(self, name: str, part: Part[Any], stages: list[Role]) -> PlannedPart:
        stage = self._settings.stages[stages[-1]]
        checkpoint = part.checkpoint or self.checkpoint
        kind = _ROUNDINGS.get(self._quantization(name, stage))
        rounding = kind(tuple(self.model.unquantized_layers)) if kind else None
        dtype = torch_dtype(stage.dtype or self.model.dtype)
        backend = select_backend(self._device, dtype, checkpoint.dtype, rounding, _narrowing(name, self.model))
        ranks = self._settings.tensor_parallel if self._settings.tensor_parallel in part.tensor_parallel_sizes else 1
        if ranks > 1 and name != DECODER:
            backend.graphs = None  # only a decoder's ranks agree on whether a capture has succeeded
        max_batch = self._max_batch(name, part, stage, backend)
        return PlannedPart(part, stages, ranks, backend, max_batch, checkpoint, rounding)

    def _quantization(self, name: str, stage: StageSettings) -> str:
        """A decoder or a scorer is quantised as its model says, an encoder as its stage says, and a vocoder never."""
        if name == VOCODER:
            return "none"
        if name in (DECODER, SCORER):
            return self.model.quantization
        return stage.quantization

    def _max_batch(self, name: str, part: Part[Any], stage: StageSettings, backend: Backend) -> int:
        if name == VOCODER:
            return 1
        if stage.max_batch_size:
            return stage.max_batch_size
        if name in (DECODER, SCORER):
            return DEFAULT_GPU_SEQUENCES if self._on_gpu else DEFAULT_MAX_SEQUENCES
        if self._on_gpu:
            budget = self._settings.memory.gpu_budget or torch.cuda.get_device_properties(backend.device).total_memory
        else:
            budget = resources.memory_budget() // self._replicas_per_pod
        tile_bytes = LIVE_VALUES * part.working_rows * part.width * backend.dtype.itemsize
        return max(1, min(DEFAULT_MAX_TILES, int(ENCODER_MEMORY_SHARE * budget / tile_bytes)))

    def _on_device(self, replica_bytes: float, planned: PlannedPart) -> int:
        """Converts a size over one replica's ranks to a size on the device."""
        if self._on_gpu:
            return math.ceil(replica_bytes / planned.ranks)
        by_rank = [replica_bytes / planned.ranks] * planned.ranks
        return self._settings.in_fullest_pod([by_rank] * self._settings.data_parallel)

    @property
    def _replicas_per_pod(self) -> int:
        return math.ceil(self._settings.data_parallel / self._settings.nodes)

    def _loading_bytes(self, planned: PlannedPart) -> int:
        """Estimates what loading a part takes beyond its weights. Tensors are read and converted one at a time."""
        size = planned.checkpoint.reading_bytes(*planned.part.prefixes) + LOADING_OVERHEAD_BYTES
        if self._on_gpu:
            return size
        if planned.part.whole_first:
            stored_bytes = planned.ranks * planned.file_bytes
            size += stored_bytes * planned.backend.dtype.itemsize // planned.checkpoint.dtype.itemsize
        return size * self._replicas_per_pod

    def _working_bytes(self, name: str, planned: PlannedPart) -> int:
        """Estimates what a part's largest pass takes beyond its weights and its KV."""
        part = planned.part
        backend = planned.backend
        mask_values = 0
        if name == DECODER:
            rows = backend.step_tokens
        elif name == SCORER:
            # An input is never cut into chunks.
            longest_input = min(part.working_rows, self.model.max_context or part.working_rows)
            rows = max(backend.pooling_tokens, longest_input)
            mask_values = LIVE_MASKS * longest_input**2
        else:
            rows = planned.max_batch * part.working_rows
        size = (LIVE_VALUES * rows * part.width + mask_values) * backend.dtype.itemsize
        if isinstance(part, DecoderPart):
            size += LIVE_LOGITS * planned.max_batch * part.vocabulary * torch.float32.itemsize
            size += LIVE_STATES * part.cache_shape(1).state_size * STATE_DTYPE.itemsize
            size += GRAPH_BYTES if backend.graphs else 0
        return size if self._on_gpu else size * self._replicas_per_pod

    def _kv_profile(self, planned: PlannedPart) -> KvProfile:
        part = planned.part
        backend = planned.backend
        assert isinstance(part, DecoderPart)
        spec = KvSpec(
            part.cache_shape(planned.ranks), self.kv_dtype(), backend.page_size, planned.ranks, backend.step_tokens
        )
        return KvProfile(
            page_size=spec.page_size,
            page_bytes=self._on_device(spec.replica_page_bytes, planned),
            replica_page_bytes=spec.replica_page_bytes,
            context=min(part.context, self.model.max_context or part.context),
            cross_attention_tokens=part.cross_attention_tokens,
            max_running=planned.max_batch,
            on_gpu=self._on_gpu,
            layout=spec.layout,
        )

    def _notes(self, name: str, planned: PlannedPart) -> Iterator[str]:
        part = planned.part
        yield from part.notes
        if self._on_gpu and name == DECODER and not is_plain_by_choice() and (problem := triton_problem(self._device)):
            yield f"It runs on plain torch, which is slower than the Triton kernels, since {problem}"
        if name == DECODER and self.checkpoint.quantization and self.checkpoint.quantization.quantizes_activations:
            yield "Its weights are held as they are quantised. Its scales for activations and KV are not used."
        if self.model.activations == "bfloat16" and name != VOCODER and not self._on_gpu and not multiplies_bfloat16():
            yield f"Its {name} part does not use bfloat16 activations, since this processor has no such products."
        if planned.ranks < self._settings.tensor_parallel:
            yield self._unsharded_note(name, planned)
        if (
            self.model.speculation == "promptLookup"
            and isinstance(part, DecoderPart)
            and part.cache_shape(1).state_size
        ):
            yield "Its speculation is off, since a recurrent state cannot take back a draft token."

    def _unsharded_note(self, name: str, planned: PlannedPart) -> str:
        return (
            f"Its {name} part cannot be cut {self._settings.tensor_parallel} ways, so it runs whole on one rank. "
            f"These tensorParallel sizes work: {', '.join(map(str, planned.part.tensor_parallel_sizes))}."
        )


def _narrowing(part_name: str, model: WorkerModel) -> Narrowing:
    """Only a decoder's activations are rounded to 8 bits, and a vocoder's are never rounded."""
    wants_float32 = "float32" in (model.dtype, model.kv_cache_dtype)  # and so transformers' answers, more than speed
    if part_name == VOCODER or model.activations == "wide" or (model.activations == "auto" and wants_float32):
        return Narrowing.NONE
    narrowing = Narrowing.INT8 if part_name == DECODER else Narrowing.NONE
    return narrowing | Narrowing.BFLOAT16 if model.activations == "bfloat16" else narrowing


def _check_unquantized_layers(model: WorkerModel, checkpoint: Checkpoint) -> None:
    for pattern in model.unquantized_layers if checkpoint.knows_names else ():
        if not any(matches(pattern, name) for name in checkpoint.names("")):
            raise LoadError(f'unquantizedLayers has "{pattern}", which matches none of the checkpoint\'s tensors.')


def _unstored_bytes(planned: PlannedPart) -> int:
    """Estimates what a part holds beyond its files: its matrices' padding, and an encoder's computed tables."""
    part = planned.part
    backend = planned.backend
    checkpoint = planned.checkpoint
    is_decoder = isinstance(part, DecoderPart)
    names = [name for name in checkpoint.names(*part.prefixes) if not checkpoint.is_quantized(name)]
    if is_decoder:
        names = [name for name in names if name.endswith(_UNJOINED_MATRICES) or (part.held and "expert" not in name)]
    shapes = map(checkpoint.shape, names)
    matrices = [shape for shape in shapes if len(shape) == 2 and shape[0] >= _LEAST_MATRIX_ROWS]
    padding = sum(-outputs % backend.panel_width * inputs for outputs, inputs in matrices)
    computed_values = 0 if part.held or is_decoder else part.computed_values
    computed_bytes = planned.ranks * computed_values * backend.dtype.itemsize
    return computed_bytes + padding * backend.weight_size(checkpoint.dtype)


def _card_digest(card: Card) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(card)).hexdigest()[:16]


def _weight_bytes(planned: PlannedPart) -> float:
    """Estimates the size of a part's weights once they are loaded, over one replica's ranks."""
    checkpoint = planned.checkpoint
    backend = planned.backend
    part = planned.part
    quantized = checkpoint.quantized_sizes(*part.prefixes)
    weight_size = backend.weight_size(checkpoint.dtype)
    rounded_size = planned.rounding.bytes_per_weight if planned.rounding else weight_size
    stays_packed = isinstance(part, DecoderPart) or part.held  # any other part's matrices are widened as they load
    size: float = quantized.packed_bytes if stays_packed else quantized.values * backend.dtype.itemsize
    if part.held:
        size -= quantized.values * rounded_size
        return size + planned.ranks * sum(_held_bytes(planned, tensor) for tensor in part.held(planned.ranks))
    values = (planned.file_bytes - quantized.file_bytes) / checkpoint.dtype.itemsize
    size += values * weight_size - _bytes_saved_by_rounding(planned, weight_size)
    if part.whole_first:  # every rank also keeps the input embedding, its largest tensor, whole and unpacked
        size += checkpoint.largest(*part.prefixes) / checkpoint.dtype.itemsize * planned.ranks * backend.dtype.itemsize
    return size


def _held_bytes(planned: PlannedPart, tensor: HeldTensor) -> float:
    if not tensor.is_matrix:
        return tensor.size * planned.backend.dtype.itemsize
    rounding = planned.rounding and planned.rounding.of_matrix([tensor.name])
    if rounding:
        return tensor.size * rounding.bytes_per_weight
    return tensor.size * planned.backend.weight_size(planned.checkpoint.dtype)


def _bytes_saved_by_rounding(planned: PlannedPart, weight_size: int) -> float:
    """Sums what a part's matrices lose by being quantised as they load."""
    if not planned.rounding:
        return 0
    checkpoint = planned.checkpoint
    saved = 0.0
    for name in checkpoint.names(*planned.part.prefixes):
        rounding = planned.rounding.of_matrix([name])
        if rounding and not checkpoint.is_quantized(name) and len(checkpoint.shape(name)) == 2:
            saved += math.prod(checkpoint.shape(name)) * (weight_size - rounding.bytes_per_weight)
    return saved
