"""Recognises a recurrent layer: a short convolution, the gated delta rule, or Mamba-2's state space."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from quartet_server.kernels.backend import Norm
from quartet_server.kernels.batch import Batch, Span
from quartet_server.kernels.cpu import mixers
from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.cpu.blocks import Residual
from quartet_server.kernels.cpu.mixers import MixerCore, States
from quartet_server.models.generic.fusion.norms import epsilon_of
from quartet_server.models.generic.fusion.parts import Block, Products, number_named, products_of
from quartet_server.models.generic.fusion.recording import ROWS, STATE_SAMPLE_STEP, Call, agree, scripted_state
from quartet_server.models.generic.paged import PagedPass
from quartet_server.models.generic.recurrent import Mixer

TOLERANCE = 2e-4
"""transformers takes differences of running sums of the decays, which loses more than other blocks do."""


def recognise_mixer(kernels: Kernels, call: Call, mixer: Mixer) -> Block | None:
    products = products_of(call)
    if not products or call.attended or mixer.token_by_token:
        return None
    core = _candidate(call.module, mixer)
    if not core or not _mixes_alike(kernels, core, mixer, call, products):
        return None
    block = mixers.Mixer(kernels, products.first_matrices, core, products.last)

    def run(residual: Residual, hidden: Tensor, output: Tensor, paged_pass: PagedPass, _: object) -> None:
        block(residual, hidden, output, paged_pass.native_states(kernels))

    return Block(run, products.is_shard, needs_pass=True)


def _candidate(module: Any, mixer: Mixer) -> MixerCore | None:
    """Returns the core that the module's parameters and the shapes of its state suggest."""
    convolutions = [child for child in module.children() if isinstance(child, nn.Conv1d)]
    windows = [tensor for tensor in mixer.tensors if tensor.is_convolution]
    matrices = [tensor for tensor in mixer.tensors if not tensor.is_convolution]
    if len(convolutions) != 1 or [window.shape for window in windows] != [convolutions[0].weight[:, 0].shape]:
        return None
    taps = convolutions[0].weight[:, 0].T.contiguous()
    core = MixerCore("short_convolution", taps, convolutions[0].bias, windows[0].start)
    if not matrices:
        return core

    norm = getattr(module, "norm", None)
    epsilon = epsilon_of(norm)
    if len(matrices) != 1 or len(matrices[0].shape) != 3 or norm is None or epsilon is None:
        return None
    if not all(hasattr(owner, name) for owner, name in ((module, "A_log"), (module, "dt_bias"), (norm, "weight"))):
        return None
    core = replace(core, recurrent_start=matrices[0].start, norm=Norm(norm.weight, epsilon))
    core = replace(core, rates=-module.A_log.exp(), step_bias=module.dt_bias)
    if hasattr(module, "D"):
        heads, value_size, key_size = matrices[0].shape
        core = replace(core, recurrence="state_space", skip=module.D)
        core = replace(core, norm_size=int(number_named(norm, "group_size") or heads * value_size))
        core = replace(core, step_limits=getattr(module, "time_step_limit", None) or (0, math.inf))
    else:
        heads, key_size, value_size = matrices[0].shape
        core = replace(core, recurrence="delta_rule", norm_size=value_size)
    key_heads = (taps.shape[1] - heads * value_size) // (2 * key_size)
    return replace(core, heads=heads, key_heads=key_heads, key_size=key_size, value_size=value_size)


def _mixes_alike(kernels: Kernels, core: MixerCore, mixer: Mixer, call: Call, products: Products) -> bool:
    """Runs the core from the recording's state, and compares its result and the state that it leaves."""
    first = mixer.tensors[0].start
    state = torch.cat([scripted_state(tensor.start, tensor.size) for tensor in mixer.tensors])
    states = States(kernels, state[None], [[0]], Batch([Span((), ROWS, 2 * ROWS)], page_size=1))
    alone = replace(
        core, convolution_start=core.convolution_start - first, recurrent_start=max(core.recurrent_start - first, 0)
    )
    try:
        result = alone.run(kernels, products.core_input, states)
    except ValueError:  # the parameters are of another kind of mixer
        return False
    samples = {
        tensor.start: state[tensor.start - first :][: tensor.size : STATE_SAMPLE_STEP] for tensor in mixer.tensors
    }
    same_state = all(agree(sample[None], call.states[start][None], TOLERANCE) for start, sample in samples.items())
    return same_state and agree(result, products.core_result, TOLERANCE)
