"""Multi-head latent attention (MLA), as DeepSeek has it, with only the latent in the cache.

The model makes each head's keys and values from a token's latent, by `kv_b_proj`. That is linear, so its key half can
be applied to the queries instead, and its value half to the result. All heads then attend over the latent itself.
"""

from typing import Any

import torch
from torch import Tensor, nn


def has_latent(module: nn.Module) -> bool:
    return hasattr(module, "expand_kv") and type(getattr(module, "kv_b_proj", None)) is nn.Linear


def keep_latent(attention: Any, weight: Tensor) -> None:
    """Has an attention module pass its latent on as it is. `weight` is this rank's heads of `kv_b_proj`."""
    attention.kv_b_proj = LatentProjection(weight, attention.qk_nope_head_dim, attention.v_head_dim)
    attention.expand_kv = _keys_and_values


def _keys_and_values(latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    """A key is the latent and the rotated part that all heads share. The value is that key's first columns."""
    return torch.cat([latent, rotated], dim=-1), latent


class LatentProjection(nn.Module):
    """The two halves of `kv_b_proj`."""

    def __init__(self, weight: Tensor, key_size: int, value_size: int) -> None:
        super().__init__()
        self.by_head = nn.Buffer(weight.unflatten(0, (-1, key_size + value_size)), persistent=False)
        """[heads, key size + value size, latent size]"""
        self._key_size = key_size

    def absorb(self, queries: Tensor) -> Tensor:
        """Turns queries of [1, heads, rows, head size] into ones for the latent and the rotated part."""
        size = self._key_size
        return torch.cat([queries[..., :size] @ self.by_head[:, :size], queries[..., size:]], dim=-1)

    def expand(self, attended: Tensor) -> Tensor:
        """Turns mixed latents of [rows, heads, latent size] into each head's values."""
        return (attended.transpose(0, 1) @ self.by_head[:, self._key_size :].mT).transpose(0, 1)
