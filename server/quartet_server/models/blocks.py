"""The blocks of SigLIP's and Whisper's encoders, with each norm, activation and sum inside a matrix product."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from quartet_server.kernels.backend import ACTIVATIONS, Activation, Backend, Norm


def norm_of(layer: Any) -> Norm:
    return Norm(layer.weight, layer.eps, layer.bias)


def fuse_blocks(encoder: Any, activation: str, backend: Backend) -> None:
    """For a loaded encoder that has no masks. With another activation, transformers' own blocks stay."""
    if activation in ACTIVATIONS:
        encoder.layers = nn.ModuleList([_Blocks(encoder.layers, activation, backend)])  # type: ignore[arg-type]


class _Blocks(nn.Module):
    def __init__(self, layers: Iterable[Any], activation: Activation, backend: Backend) -> None:
        super().__init__()
        self._backend, self._halves = backend, nn.Sequential()
        for layer in layers:
            siglip = hasattr(layer, "mlp")
            first, second = (
                (layer.layer_norm1, layer.layer_norm2)
                if siglip
                else (layer.self_attn_layer_norm, layer.final_layer_norm)
            )
            self._halves.append(_Attention(first, layer.self_attn, backend))
            self._halves.append(_FeedForward(second, layer.mlp if siglip else layer, activation))

    def forward(self, hidden: Tensor, *_: object, **__: object) -> Tensor:
        return self._backend.each_item(self._halves, hidden)


class _Attention(nn.Module):
    def __init__(self, norm: nn.LayerNorm, attention: Any, backend: Backend) -> None:
        super().__init__()
        self._norm, self._attention, self._backend = norm, attention, backend

    def forward(self, hidden: Tensor) -> Tensor:
        norm, own = norm_of(self._norm), self._attention
        queries, keys, values = (
            it.fused(hidden, norm).unflatten(2, (-1, own.head_dim)) for it in (own.q_proj, own.k_proj, own.v_proj)
        )
        mixed = self._backend.self_attention(queries, keys, values, own.head_dim**-0.5)
        output: Tensor = own.out_proj.fused(mixed.flatten(2), onto=hidden)
        return output


class _FeedForward(nn.Module):
    def __init__(self, norm: nn.LayerNorm, owner: Any, activation: Activation) -> None:
        super().__init__()
        self._norm, self._up, self._down, self._activation = norm, owner.fc1, owner.fc2, activation

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self._down.fused(self._up.fused(hidden, norm_of(self._norm), self._activation), onto=hidden)
        return output
