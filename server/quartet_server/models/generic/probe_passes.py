"""The passes that a probe runs. They compute no attention, and record what the model asks of them."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import LinearAttentionLayer

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.kernels.backend import Attention, KvShape
from quartet_server.kernels.batch import Batch, Span
from quartet_server.models.generic import stand_ins
from quartet_server.models.generic.paged import IndexLayer, ModelPass, latent_projection_of, run_model
from quartet_server.models.generic.recurrent import Mixer, StateTensor
from quartet_server.models.generic.sparse import Indexer

_FIRST_ROWS = 7
"""The rows of the first pass. No model is this wide, so a tensor's shape shows where its rows are."""
_TOKEN = stand_ins.SPOILT_TOKEN + 1
"""Every other token, and the first position, since positions may have a table of embeddings too."""
_MOST_STATES = 8  # of each kind, in one layer


@dataclass(frozen=True)
class SeenAttention:
    """One call of attention, as one rank made it. An indexer's is one with no query heads."""

    module: str
    query_heads: int
    shape: KvShape
    window: int | None
    owner: int
    """The index of the call whose KV it uses, which is its own unless it shares."""


class ProbePass(ModelPass):
    """A pass in which a row attends only to itself. Its sequences differ only in their recurrent states."""

    def __init__(self, model: Any, tp_group: TensorParallelGroup, spans: list[Span]) -> None:
        super().__init__(Batch(spans, page_size=1), torch.device("cpu"), tp_group)
        self._model = model
        self.calls = 0
        self.recurrent_starts: Collection[int] = ()
        """The starts of the state's tensors that are not a convolution's."""
        self.state_sums: dict[tuple[int, int], float] = {}
        """The sum of each tensor of the new states, by the sequence and the tensor's start."""

    def run(self, spoilt_sequence: int | None = None) -> Tensor:
        spans = self.batch.spans
        positions = _TOKEN + torch.cat([torch.arange(span.length - span.rows, span.length) for span in spans])
        tokens = [stand_ins.SPOILT_TOKEN if index == spoilt_sequence else _TOKEN for index in range(len(spans))]
        ids = torch.tensor(tokens).repeat_interleave(torch.tensor([span.rows for span in spans]))
        keep = torch.from_numpy(self.batch.starts[1:] - 1).long()
        return run_model(self._model, ids, positions, keep, self)

    def attend(self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        rows = int(self.batch.starts[-1])
        if any(tensor.shape[0] != 1 or tensor.shape[2] != rows for tensor in (queries, keys, values)):
            raise ValueError("The model attends to more than its tokens.")
        if queries.shape[1] % keys.shape[1] or keys.shape[1] != values.shape[1]:
            raise ValueError("The query heads cannot share the KV heads.")
        self.calls += 1
        by_kv_head = keys[0].sum(2) + values[0].sum(2)
        by_head = queries[0].sum(2) + by_kv_head.repeat_interleave(queries.shape[1] // keys.shape[1], dim=0)
        return (by_head.T * 0 + stand_ins.NUMBER)[..., None].repeat(1, 1, values.shape[3])

    def next_index_layer(self, width: int) -> IndexLayer:
        self.calls += 1
        return stand_ins.StandInIndexLayer(width)

    def read_state(self, sequence: int, start: int, into: Tensor) -> None:
        into.fill_(sequence if start in self.recurrent_starts else 0)

    def write_state(self, sequence: int, start: int, vector: Tensor) -> None:
        self.state_sums[sequence, start] = float(vector.sum())


class FirstPass(ProbePass):
    """A pass over one new sequence, which records the attention, and which modules keep a state."""

    def __init__(self, model: Any, tp_group: TensorParallelGroup) -> None:
        super().__init__(model, tp_group, [Span((), _FIRST_ROWS, _FIRST_ROWS)])
        self.seen: list[SeenAttention] = []
        self.updates = 0
        self.indexers: dict[str, Indexer] = {}
        self.was_given_the_rows: dict[nn.Module, bool] = {}
        """For each module that was called, whether it always got one vector for each of the pass's rows."""
        self._names = {module: name for name, module in model.named_modules()}
        self._kv: list[tuple[Tensor, Tensor | None]] = []
        self._running: list[tuple[str, bool]] = []
        """The modules that have been entered, each with whether it was given this pass and [1, rows, ...]."""
        self._state_layers: dict[int, Any] = {}
        self._states: dict[tuple[int, int, bool], str] = {}
        """The module that keeps each state, by its layer, its index, and whether it is a convolution's."""

    def run(self, spoilt_sequence: int | None = None) -> Tensor:
        with ExitStack() as hooks:
            for module, name in self._names.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            return super().run()

    def mixers(self) -> dict[str, Mixer]:
        """Returns the outermost modules that keep a state, each with its tensors laid out one after another."""
        owners = set(self._states.values())
        tensors: dict[str, list[StateTensor]] = {}
        start = 0
        for (layer, index, is_convolution), owner in self._states.items():
            outermost = min((name for name in owners if f"{owner}.".startswith(f"{name}.")), key=len)
            state_layer = self._state_layers[layer]
            state = (state_layer.conv_states if is_convolution else state_layer.recurrent_states)[index]
            tensor = StateTensor(layer, index, is_convolution, tuple(state.shape[1:]), state.dtype, start)
            tensors.setdefault(outermost, []).append(tensor)
            start += tensor.size
        return {name: Mixer(tuple(states)) for name, states in tensors.items()}

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.updates += 1
        return super().update(keys, values)

    def attend(self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        self._kv.append((keys, values))
        owner = next(index for index, kv in enumerate(self._kv) if kv[0] is keys and kv[1] is values)
        is_latent = latent_projection_of(module) is not None
        shape = KvShape(
            1, keys.shape[1], max(keys.shape[3], values.shape[3]), is_latent, attention.selected is not None
        )
        window = attention.window or attention.chunk
        self.seen.append(SeenAttention(self._names[module], queries.shape[1], shape, window, owner))
        return super().attend(module, queries, keys, values, attention)

    def get_compression_tail(self, layer_idx: int) -> None:
        return None

    def update_compressed_states(
        self, keys: Tensor, *_: object, group_size: int = 1, tail: Tensor | None = None, groups: Tensor | None = None
    ) -> Tensor:
        name = self._innermost_with_rows()
        indexer = Indexer(group_size, keys.shape[2], 0 if tail is None else tail.shape[2])
        self.indexers[name] = indexer
        self.seen.append(SeenAttention(name, 0, KvShape(1, 1, indexer.width, latent=True), None, len(self.seen)))
        self._kv.append((keys, None))
        return keys

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        return None

    get_recurrent_state = get_conv_state

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def update_conv_state(self, states: Tensor, layer_idx: int, state_idx: int = 0, **options: Any) -> Any:
        return self._state_layer(layer_idx, state_idx, True).update_conv_state(states, state_idx, **options)

    def update_recurrent_state(self, states: Tensor, layer_idx: int, state_idx: int = 0, **options: Any) -> Any:
        return self._state_layer(layer_idx, state_idx, False).update_recurrent_state(states, state_idx, **options)

    def _state_layer(self, layer: int, index: int, is_convolution: bool) -> Any:
        self._states[layer, index, is_convolution] = self._innermost_with_rows()
        return self._state_layers.setdefault(layer, LinearAttentionLayer(_MOST_STATES))

    def _innermost_with_rows(self) -> str:
        return next(name for name, has_rows in reversed(self._running) if has_rows)

    def _enter(self, name: str, module: nn.Module, arguments: tuple[object, ...], keywords: dict[str, object]) -> None:
        values = (*arguments, *keywords.values())
        first_tensor = next((value for value in values if isinstance(value, Tensor)), torch.empty(0))
        has_rows = first_tensor.shape[:2] == (1, _FIRST_ROWS)
        has_vectors = first_tensor.shape[:-1] in ((1, _FIRST_ROWS), (_FIRST_ROWS,))
        self.was_given_the_rows[module] = has_vectors and self.was_given_the_rows.get(module, True)
        self._running.append((name, has_rows and any(value is self for value in values)))

    def _leave(self, *_: object) -> None:
        self._running.pop()
