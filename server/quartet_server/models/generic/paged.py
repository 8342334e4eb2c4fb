"""Answers a transformers model's calls for masks, attention and its cache, when its rows are several sequences'."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers.utils import import_utils

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.decoder import Step
from quartet_server.engine.kvcache.memory import KvCache
from quartet_server.kernels.backend import Attention, KvPool
from quartet_server.kernels.batch import Batch, FixedBatch, Span
from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.cpu.mixers import States
from quartet_server.kernels.torch_pool import TorchPool
from quartet_server.kernels.waits import on_host
from quartet_server.models.errors import LoadError
from quartet_server.models.generic.latent import LatentProjection

PAGED_ATTENTION = "quartet_paged"
"""The name under which transformers finds `_paged_attention` and `_local_mask`."""

_thread = threading.local()


class LocalMask(NamedTuple):
    """What a model gets in place of a mask that hides older tokens. The fields are those of `Attention`."""

    window: int | None = None
    chunk: int | None = None


class AttentionCall(NamedTuple):
    """Where one of a pass's calls of attention finds its KV."""

    kind: int
    layer: int
    """Its index among the layers of that kind."""
    writes: bool = True
    """Whether the KV is its own. If not, it shares an earlier layer's."""


class IndexLayer(Protocol):
    """What one of a sparse model's indexers keeps: a vector for each token."""

    def write(self, span: Span, vectors: Tensor) -> None:
        """Stores those of the span's rows."""

    def read(self, span: Span, start: int, end: int) -> Tensor:
        """Returns those of some of its sequence's tokens."""


class ModelPass(transformers.Cache, ABC):  # type: ignore[misc]
    """One forward pass. The model takes it for its cache, and also hands it to attention as `quartet_pass`."""

    def __init__(self, batch: Batch, device: torch.device, tp_group: TensorParallelGroup) -> None:
        super().__init__(layers=[])
        self.batch = batch
        self.device = device
        self.tp_group = tp_group

    @abstractmethod
    def attend(self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        """Stores a layer's KV and attends to it. It takes [1, heads, rows, size], and returns [rows, heads, size]."""

    @abstractmethod
    def next_index_layer(self, width: int) -> IndexLayer:
        """Returns the cache of the indexer that is about to run. It counts as one call of attention."""

    @abstractmethod
    def read_state(self, sequence: int, start: int, into: Tensor) -> None:
        """Fills a vector from the recurrent state of the batch's sequence with this index."""

    @abstractmethod
    def write_state(self, sequence: int, start: int, vector: Tensor) -> None: ...

    def read_states(self, sequences: Sequence[int], start: int, into: Tensor) -> None:
        """Fills a row for each of these sequences."""
        for sequence, vector in zip(sequences, into, strict=True):
            self.read_state(sequence, start, vector)

    def write_states(self, sequences: Sequence[int], start: int, vectors: Tensor) -> None:
        for sequence, vector in zip(sequences, vectors, strict=True):
            self.write_state(sequence, start, vector)

    def only(self, sequences: Sequence[int], rows: int) -> AbstractContextManager[None]:
        """Marks the call of a module that is given so many rows of these sequences, and no others."""
        return nullcontext()

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        """Stores nothing, since `attend` does. The keys carry the pass, for models that drop keywords on the way."""
        keys.__dict__["quartet_pass"] = self
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        """Models add this to each row's index to get its token's. So it is one number for each row."""
        return self._row_offsets

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """One token more than the rows, so that `_local_mask` can ask about a second one."""
        return query_length + 1, 0

    @cached_property
    def _row_offsets(self) -> Tensor:
        batch = self.batch
        if isinstance(batch, FixedBatch):
            return (batch.indices.lengths - batch.indices.starts[1:]).long()
        offsets = np.repeat(batch.lengths - batch.starts[1:], np.diff(batch.starts))
        return torch.from_numpy(offsets).to(self.device, torch.int64)


class PagedPass(ModelPass):
    """A pass over the paged cache. `calls` are the model's calls of attention, in the order that it makes them."""

    def __init__(
        self, step: Step, cache: KvCache, calls: Sequence[AttentionCall], tp_group: TensorParallelGroup
    ) -> None:
        super().__init__(step.batch, step.ids.device, tp_group)
        self._cache = cache
        self._dtype = cache.backend.dtype
        self._batches = (step.batch, *step.further_batches)
        self._two_way = step.two_way
        self._state_pages = step.state_pages
        self._native_states: States | None = None
        self._calls: Iterator[AttentionCall] = iter(calls)

    @property
    def attends_both_ways(self) -> bool:
        return bool(self._two_way)

    def attend(self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        call = next(self._calls)
        pool, layer, table = self._cache.places[call.kind][call.layer]
        batch = self._batches[table]
        head_size = pool.shape.head_size
        if call.writes:
            stored_values = _by_row(values, 0 if pool.shape.latent else head_size)
            pool.write(layer, batch, _by_row(keys, head_size), stored_values)
        queries = _by_row(queries, head_size)
        attended = pool.attend(layer, batch, queries, attention)
        for image in self._two_way:  # these rows attend again, to all up to their image's end
            if image.layers == "all" or attention.window:
                rows = slice(image.first_row, image.first_row + image.rows)
                alone = Batch([Span(batch.spans[image.sequence].pages, image.rows, image.length)], batch.page_size)
                attended[rows] = pool.attend(layer, alone, queries[rows], replace(attention, causal=False))
        return attended[..., : values.shape[3]]

    def next_place(self) -> tuple[KvPool, int, Batch]:
        """Returns the pool, the layer in it and the pages of the next call of attention, which it counts as made."""
        call = next(self._calls)
        pool, layer, table = self._cache.places[call.kind][call.layer]
        return pool, layer, self._batches[table]

    def next_index_layer(self, width: int) -> IndexLayer:
        pool, layer, _ = self.next_place()
        assert isinstance(pool, TorchPool)
        return _PagedIndexLayer(pool, layer, self._dtype)

    def only(self, sequences: Sequence[int], rows: int) -> AbstractContextManager[None]:
        return self._cache.backend.adapters.only(sequences, rows)

    def native_states(self, kernels: Kernels) -> States:
        """Returns the sequences' states where they lie, for the native mixers."""
        if self._native_states is None:
            self._native_states = States(kernels, self._cache.state_memory, self._state_pages, self.batch)
        return self._native_states

    def read_state(self, sequence: int, start: int, into: Tensor) -> None:
        self._cache.read_state(self._state_pages[sequence], start, into)

    def write_state(self, sequence: int, start: int, vector: Tensor) -> None:
        self._cache.write_state(self._state_pages[sequence], start, vector)


class GraphPass(PagedPass):
    """A pass in a CUDA graph, where only the device knows the pages. States are read and written for runs of rows."""

    def read_states(self, sequences: Sequence[int], start: int, into: Tensor) -> None:
        self._cache.read_states(self._pages_of(sequences), start, into)

    def write_states(self, sequences: Sequence[int], start: int, vectors: Tensor) -> None:
        self._cache.write_states(self._pages_of(sequences), start, vectors)

    def _pages_of(self, sequences: Sequence[int]) -> Tensor:
        assert isinstance(self.batch, FixedBatch) and self.batch.state_pages is not None
        return self.batch.state_pages[sequences[0] : sequences[-1] + 1]


def run_model(model: Any, ids: Tensor, positions: Tensor, keep: Tensor, model_pass: ModelPass) -> Tensor:
    """Returns the logits of the rows in `keep`, as [kept rows, vocabulary]."""

    def only_kept_rows(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        """Not every model obeys `logits_to_keep`."""
        (hidden,) = arguments
        return hidden if hidden.shape[1] == len(keep) else hidden[:, keep]

    with ExitStack() as scope:
        scope.enter_context(model.get_output_embeddings().register_forward_pre_hook(only_kept_rows))
        _thread.is_in_graph = isinstance(model_pass, GraphPass)
        scope.callback(setattr, _thread, "is_in_graph", False)
        output = model(
            input_ids=ids[None],
            attention_mask=torch.ones_like(ids)[None],
            position_ids=positions[..., None, :],
            cache=model_pass,
            use_cache=True,
            logits_to_keep=keep,
            quartet_pass=model_pass,
        )
    logits: Tensor = output.logits[0]
    return logits


class _PagedIndexLayer(NamedTuple):
    pool: TorchPool
    layer: int
    dtype: torch.dtype

    def write(self, span: Span, vectors: Tensor) -> None:
        keys = vectors[:, None]
        self.pool.write(self.layer, Batch([span], self.pool.page_size), keys, keys[..., :0])

    def read(self, span: Span, start: int, end: int) -> Tensor:
        return self.pool.read_keys(self.layer, span.pages, start, end)[:, 0].to(self.dtype)


def _by_row(heads: Tensor, size: int) -> Tensor:
    """Turns [1, heads, rows, any size] into [rows, heads, size]. Keys or values that are narrower get zeros."""
    rows = heads[0].transpose(0, 1)
    if rows.shape[2] == size:
        return rows
    return functional.pad(rows, (0, size - rows.shape[2])) if size else rows[..., :0]


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface: [1, heads, rows, head size] in, [1, rows, heads, head size] out."""
    model_pass = options.get("quartet_pass", getattr(key, "quartet_pass", None))
    indices = options.get("indices")  # with these, the mask only says the same again
    mask = LocalMask() if attention_mask is None or indices is not None else attention_mask
    is_unknown = options.get("position_bias") is not None or options.get("block_indices") is not None
    if not isinstance(model_pass, ModelPass) or not isinstance(mask, LocalMask) or is_unknown:
        raise LoadError(f"{type(module).__name__} needs a kind of attention that is not supported.")
    sinks = options.get("s_aux")
    if sinks is not None:
        sinks = (sinks if len(sinks) == query.shape[1] else sinks[model_pass.tp_group.cut(len(sinks))]).float()
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    selected = None if indices is None else indices[0]
    softcap = options.get("softcap")
    attention = Attention(scale, window=mask.window, softcap=softcap, chunk=mask.chunk, sinks=sinks, selected=selected)
    latent = latent_projection_of(module)
    if latent is None:
        return model_pass.attend(module, query, key, value, attention)[None], None
    attended = model_pass.attend(module, latent.absorb(query), key, value, attention)
    return latent.expand(attended)[None], None


def latent_projection_of(module: Any) -> LatentProjection | None:
    projection = module._modules.get("kv_b_proj")
    return projection if isinstance(projection, LatentProjection) else None


def _local_mask(
    *,
    mask_function: Callable[..., Tensor],
    config: Any,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> LocalMask | None:
    """Implements transformers' mask interface. It tells the kinds of mask apart by what one row sees."""

    def sees(position: int, token: int) -> bool:
        with on_host():
            return bool(mask_function(*map(torch.tensor, (0, 0, position, token))))

    if use_vmap or sees(0, 1):  # `use_vmap` means that the model has laid a rule of its own over the mask
        raise LoadError("Its attention is not causal, so it cannot generate text token by token.")
    if local_size is None:
        return None
    is_chunked = getattr(config, "attention_chunk_size", None) == local_size and not sees(local_size, local_size - 1)
    return LocalMask(chunk=local_size) if is_chunked else LocalMask(window=local_size)


def _is_in_graph() -> bool:
    """transformers skips its checks of values in a capture. The passes that prepare one must run the same code."""
    return getattr(_thread, "is_in_graph", False) or _is_capturing()


_is_capturing = import_utils.is_cuda_stream_capturing
import_utils.is_cuda_stream_capturing = _is_in_graph
transformers.AttentionInterface.register(PAGED_ATTENTION, _paged_attention)
transformers.AttentionMaskInterface.register(PAGED_ATTENTION, _local_mask)
