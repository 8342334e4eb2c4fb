"""Runs the layers of SigLIP's and Whisper's encoders with each norm, activation and residual fused into a matmul."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from quartet_server.kernels.backend import ACTIVATIONS, Activation, Backend, Norm


def norm_of(layer_norm: Any) -> Norm:
    """Describes a `LayerNorm` in the form that `Matrix.fused` takes."""
    return Norm(layer_norm.weight, layer_norm.eps, layer_norm.bias)


def fuse_encoder_layers(encoder: Any, activation: str, backend: Backend) -> None:
    """Replaces a loaded encoder's layers with fused ones, which ignore attention masks.

    If the kernels do not have the activation, transformers' own layers stay.
    """
    if activation in ACTIVATIONS:
        fused = FusedEncoderLayers(encoder.layers, activation, backend)  # type: ignore[arg-type]
        encoder.layers = nn.ModuleList([fused])


class FusedEncoderLayers(nn.Module):
    """All of an encoder's layers as one module, so that the backend can take each item through them in turn."""

    def __init__(self, layers: Iterable[Any], activation: Activation, backend: Backend) -> None:
        super().__init__()
        self._backend = backend
        self._sublayers = nn.Sequential()
        for layer in layers:
            if hasattr(layer, "mlp"):  # SigLIP
                self._sublayers.append(FusedSelfAttention(layer.layer_norm1, layer.self_attn, backend))
                self._sublayers.append(FusedMLP(layer.layer_norm2, layer.mlp, activation))
            else:  # Whisper, whose layer holds `fc1` and `fc2` itself
                self._sublayers.append(FusedSelfAttention(layer.self_attn_layer_norm, layer.self_attn, backend))
                self._sublayers.append(FusedMLP(layer.final_layer_norm, layer, activation))

    def forward(self, hidden: Tensor, *_: object, **__: object) -> Tensor:
        """Takes and returns [items, tokens, width]. The input is overwritten."""
        return self._backend.run_encoder_blocks(self._sublayers, hidden)


class FusedSelfAttention(nn.Module):
    """A norm and unmasked self-attention, whose result is added to the hidden states in place."""

    def __init__(self, norm: nn.LayerNorm, attention: Any, backend: Backend) -> None:
        super().__init__()
        self._norm = norm
        self._attention = attention
        self._backend = backend

    def forward(self, hidden: Tensor) -> Tensor:
        norm = norm_of(self._norm)
        attention = self._attention
        by_head = (-1, attention.head_dim)
        queries = attention.q_proj.fused(hidden, norm).unflatten(2, by_head)
        keys = attention.k_proj.fused(hidden, norm).unflatten(2, by_head)
        values = attention.v_proj.fused(hidden, norm).unflatten(2, by_head)
        attended = self._backend.self_attention(queries, keys, values, attention.head_dim**-0.5)
        output: Tensor = attention.out_proj.fused(attended.flatten(2), onto=hidden)
        return output


class FusedMLP(nn.Module):
    """A norm and a two-layer MLP, whose result is added to the hidden states in place."""

    def __init__(self, norm: nn.LayerNorm, mlp: Any, activation: Activation) -> None:
        super().__init__()
        self._norm = norm
        self._up = mlp.fc1
        self._down = mlp.fc2
        self._activation = activation

    def forward(self, hidden: Tensor) -> Tensor:
        intermediate = self._up.fused(hidden, norm_of(self._norm), self._activation)
        output: Tensor = self._down.fused(intermediate, onto=hidden)
        return output
