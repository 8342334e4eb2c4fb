"""Runs a model's mixers, which are its layers with a recurrent or a convolution state, on a batch of sequences.

A mixer takes its rows to be one sequence. So it is called once for each group of sequences that have equally many
rows, as a batch, with a cache of transformers' own that holds just their states.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers.cache_utils import LinearAttentionLayer

from quartet_server.engine.kvcache.spec import STATE_DTYPE
from quartet_server.kernels.batch import FixedBatch
from quartet_server.models.generic.paged import ModelPass

GROUP_STATE_BYTES = 32 << 20
"""A mixer makes several copies of its states, so one call gets no more of them than this, or else one."""
GRAPH_STATE_BYTES = 128 << 20
"""The same in a CUDA graph, where every call makes the graph larger."""


class StateTensor(NamedTuple):
    """One tensor that a mixer keeps for each sequence."""

    layer: int
    """With `index` and `is_convolution`, this is where transformers' cache has it."""
    index: int  # type: ignore[assignment]
    is_convolution: bool
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int
    """Where it begins among the numbers of the sequence's state."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Mixer:
    """What a module keeps."""

    tensors: tuple[StateTensor, ...]
    token_by_token: bool = False
    """Whether it ignores its recurrent state when it is given several tokens, as transformers' Mamba does."""


def run_by_sequence(module: nn.Module, mixer: Mixer, dtype: torch.dtype) -> None:
    """Makes a module keep the sequences of a pass apart. `dtype` is that of its activations."""
    module.forward = partial(_forward, module.forward, mixer, dtype)


def _forward(forward: Callable[..., Any], mixer: Mixer, dtype: torch.dtype, *arguments: Any, **keywords: Any) -> Any:
    model_pass = next(value for value in (*arguments, *keywords.values()) if isinstance(value, ModelPass))
    starts = model_pass.batch.starts_on(model_pass.device)
    row_count = model_pass.batch.rows

    def run(cache: Any, rows: Tensor) -> Any:
        """Calls the mixer on some of the pass's rows, given as [sequences, tokens]."""

        def narrow(value: object) -> object:
            if isinstance(value, Tensor) and value.shape[:2] == (1, row_count):
                return value[0][rows]
            return cache if value is model_pass else value

        return forward(*map(narrow, arguments), **{name: narrow(value) for name, value in keywords.items()})

    outputs = []
    output_rows = []
    for sequences, tokens, goes_on in _groups(model_pass, mixer):
        cache = _load_states(model_pass, mixer, dtype, sequences, goes_on)
        first_rows = starts[sequences.start : sequences.stop] if isinstance(sequences, range) else starts[sequences]
        rows = first_rows[:, None].long() + torch.arange(tokens, device=model_pass.device)
        for call_rows in rows.split(1 if mixer.token_by_token and goes_on else tokens, dim=1):
            with model_pass.only(sequences, call_rows.shape[1]):
                outputs.append(run(cache, call_rows))
            output_rows.append(call_rows.flatten())
        _store_states(model_pass, mixer, sequences, cache)
    order = torch.cat(output_rows).argsort()

    def join(*parts: Any) -> Any:
        return None if parts[0] is None else torch.cat([part.flatten(0, 1) for part in parts])[order][None]

    return tree_map(join, *outputs)


def _groups(model_pass: ModelPass, mixer: Mixer) -> Iterator[tuple[list[int] | range, int, bool]]:
    """Yields sequences that one call can take, with their number of rows, and whether they have a state yet."""
    state_bytes = sum(tensor.size for tensor in mixer.tensors) * STATE_DTYPE.itemsize
    if isinstance(model_pass.batch, FixedBatch):
        most = max(1, GRAPH_STATE_BYTES // state_bytes)
        for first in range(0, model_pass.batch.rows, most):
            yield range(first, min(first + most, model_pass.batch.rows)), 1, True
        return
    alike: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    for index, span in enumerate(model_pass.batch.spans):
        alike[span.rows, span.length > span.rows].append(index)
    most = max(1, GROUP_STATE_BYTES // state_bytes)
    for (tokens, goes_on), sequences in alike.items():
        for first in range(0, len(sequences), most):
            yield sequences[first : first + most], tokens, goes_on


def _load_states(
    model_pass: ModelPass, mixer: Mixer, dtype: torch.dtype, sequences: Sequence[int], goes_on: bool
) -> Any:
    state_count = 1 + max(tensor.index for tensor in mixer.tensors)
    layers = {tensor.layer: LinearAttentionLayer(state_count) for tensor in mixer.tensors}
    for tensor in mixer.tensors:
        # A convolution's state is its last inputs. A recurrent state stays as wide as it is stored.
        state_dtype = dtype if tensor.is_convolution and tensor.dtype.is_floating_point else tensor.dtype
        states = torch.zeros(len(sequences), *tensor.shape, dtype=state_dtype, device=model_pass.device)
        if goes_on:
            model_pass.read_states(sequences, tensor.start, states.view(len(sequences), -1))
        layer = layers[tensor.layer]
        layer.has_previous_state[tensor.index] = goes_on
        if tensor.is_convolution:
            layer.conv_states[tensor.index] = states
            layer.conv_kernel_size[tensor.index] = tensor.shape[-1]
            layer.is_conv_states_initialized[tensor.index] = True
        else:
            layer.recurrent_states[tensor.index] = states
            layer.is_recurrent_states_initialized[tensor.index] = True
    return transformers.Cache(layers=[layers.get(index) for index in range(max(layers) + 1)])


def _store_states(model_pass: ModelPass, mixer: Mixer, sequences: Sequence[int], cache: Any) -> None:
    for tensor in mixer.tensors:
        layer = cache.layers[tensor.layer]
        states = (layer.conv_states if tensor.is_convolution else layer.recurrent_states)[tensor.index]
        model_pass.write_states(sequences, tensor.start, states.reshape(len(sequences), -1))
