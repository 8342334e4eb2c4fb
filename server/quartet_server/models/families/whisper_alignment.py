"""Whisper's alignment heads, whose cross-attention follows the sound that is being written down."""

from typing import NamedTuple

import torch
from torch import Tensor

from quartet_server.models.checkpoint import Checkpoint


class AlignmentHead(NamedTuple):
    layer: int
    head: int


def alignment_heads(checkpoint: Checkpoint) -> list[AlignmentHead]:
    """Returns none if the list does not fit the decoder, as where a distilled model has kept its teacher's."""
    config = checkpoint.config
    layers = range(config.decoder_layers)
    heads = range(config.decoder_attention_heads)
    try:
        listed = [AlignmentHead(*pair) for pair in getattr(checkpoint.generation_config, "alignment_heads", None) or ()]
    except TypeError:
        return []
    return listed if all(layer in layers and head in heads for layer, head in listed) else []


def head_scores(queries: Tensor, keys: Tensor, ticks: int, filter_width: int) -> Tensor:
    """Returns how much each token stands out in one head's attention to each of the first `ticks` keys.

    The queries are scaled, and [tokens, head size]. The keys are [rows of the encoder, head size].
    """
    weights = (queries @ keys.T).softmax(-1)[:, :ticks]
    weights = weights - weights.mean(0)
    weights /= weights.square().mean(0).sqrt()
    return _median_filter(weights.nan_to_num_(0, 0, 0), filter_width)


def _median_filter(rows: Tensor, width: int) -> Tensor:
    """Filters each row, mirrored at its ends. Sorting whole shifted copies is many times quicker than `sort` is."""
    reach = width // 2
    length = rows.shape[1]
    if length <= reach:
        return rows
    padded = torch.nn.functional.pad(rows, (reach, reach), mode="reflect")
    candidates = [padded[:, shift : shift + length] for shift in range(2 * reach + 1)]
    for _ in range(reach + 1):  # each round takes out the greatest that is left
        greatest = candidates.pop()
        for index, candidate in enumerate(candidates):
            candidates[index] = torch.minimum(candidate, greatest)
            greatest = torch.maximum(candidate, greatest)
    return greatest
