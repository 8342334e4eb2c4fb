"""Sparse attention, in which an *indexer* chooses the tokens that each row attends to, as in DeepSeek-V3.2 and Qwen4.

An indexer takes its rows to be one sequence, so it is called once for each. It scores a key for each group of tokens,
and needs the raw states of a group's tokens until that group is whole. Both are kept as one more layer of KV: a group's
last token holds its key, and each other token its own raw state. So any prefix of a sequence can be gone on from.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map

from quartet_server.kernels.batch import Span
from quartet_server.models.generic.paged import IndexLayer, ModelPass


@dataclass(frozen=True)
class Indexer:
    """What an indexer keeps."""

    group_size: int
    key_size: int
    state_size: int
    """The size of a token's raw state, or 0 if each token is a group."""

    @property
    def width(self) -> int:
        return max(self.key_size, self.state_size)


def index_by_sequence(module: nn.Module, indexer: Indexer) -> None:
    """Makes a module choose, for each row, among the tokens of that row's own sequence."""
    module.forward = partial(_forward, module.forward, indexer)


def _forward(forward: Callable[..., Tensor], indexer: Indexer, *arguments: Any, **keywords: Any) -> Tensor:
    model_pass: ModelPass = keywords["cache"]
    layer = model_pass.next_index_layer(indexer.width)
    starts = model_pass.batch.starts.tolist()
    selections = []
    for index, span in enumerate(model_pass.batch.spans):
        own_arguments, own_keywords = tree_map(partial(_own_rows, starts, index), (arguments, keywords))
        own_keywords["cache"] = _SequenceIndex(indexer, layer, span)
        # This is how transformers says that there is no padding: by how many tokens lie before each place.
        own_keywords["attention_mask"] = torch.arange(span.length + 1, device=model_pass.device)[None]
        selections.append(forward(*own_arguments, **own_keywords))
    return torch.cat(selections, dim=1)


def _own_rows(starts: list[int], sequence: int, value: object) -> object:
    if isinstance(value, Tensor) and value.shape[:2] == (1, starts[-1]):
        return value[:, starts[sequence] : starts[sequence + 1]]
    return value


class _SequenceIndex:
    """What an indexer takes for its cache, in its call for one sequence."""

    def __init__(self, indexer: Indexer, layer: IndexLayer, span: Span) -> None:
        self._indexer = indexer
        self._layer = layer
        self._span = span
        self._earlier = span.length - span.rows
        self._in_open_group = self._earlier % indexer.group_size
        """How many of the earlier tokens are in the group that is not yet whole."""

    def get_compression_tail(self, layer_idx: int) -> Tensor | None:
        """Returns the raw states of the group that is not yet whole, with zeros for the tokens that it lacks."""
        if not self._in_open_group:
            return None
        indexer = self._indexer
        states = self._layer.read(self._span, self._earlier - self._in_open_group, self._earlier)
        return functional.pad(states[None, :, : indexer.state_size], (0, 0, 0, indexer.group_size - len(states)))

    def update_compressed_states(
        self, keys: Tensor, *_: object, tail: Tensor | None = None, groups: Tensor | None = None, **__: object
    ) -> Tensor:
        """Stores the keys of the groups that the rows complete, and returns those of all whole groups."""
        indexer = self._indexer
        span = self._span
        size = indexer.group_size
        stored = keys.new_zeros(self._in_open_group + span.rows, indexer.width)
        if groups is not None and tail is not None:
            stored[:, : indexer.state_size] = torch.cat([groups[0].flatten(0, 1), tail[0]])[: len(stored)]
        stored[size - 1 :: size, : indexer.key_size] = keys[0, : len(stored) // size]
        self._layer.write(span, stored[self._in_open_group :])
        whole_groups = self._layer.read(span, 0, span.length)[size - 1 :: size, : indexer.key_size]
        return functional.pad(whole_groups, (0, 0, 0, 1))[None]  # and one that nothing may choose, in case of none
