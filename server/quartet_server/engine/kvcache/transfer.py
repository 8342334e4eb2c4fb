"""Packing KV and embeddings for another pod, and checking what another pod has sent."""

from collections.abc import Mapping

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from quartet_server.kernels.backend import KvShape
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Embedding, KvChunk

# A chunk is copied several times on its way. One this small stays in the CPU's cache, and in memory that is already
# mapped.
CHUNK_BYTES = 768 << 10
CHUNK_TOKEN_MULTIPLE = 16


class BadHandoffError(ServingError):
    """Another pod sent KV, an embedding or a first token that does not fit the request."""

    def __init__(self, reason: str) -> None:
        super().__init__(502, f"What another pod sent for this request cannot be used: {reason}.", code="bad_handoff")


def chunk_tokens(token_bytes: int) -> int:
    """Returns how many tokens' KV to send in one chunk."""
    multiples = CHUNK_BYTES // max(1, token_bytes) // CHUNK_TOKEN_MULTIPLE
    return max(1, multiples) * CHUNK_TOKEN_MULTIPLE


def pack_kv(start: int, tokens: int, kv_by_kind: Mapping[int, tuple[Tensor, Tensor]]) -> KvChunk:
    """Packs keys and values, each [layers, tokens, heads, head size], of the tokens from `start` on."""
    tensors: dict[str, Tensor] = {}
    for kind, kv in kv_by_kind.items():
        tensors |= {name: tensor.contiguous() for name, tensor in zip(_names(kind), kv, strict=True)}
    return KvChunk(start, memoryview(safetensors.torch.save(tensors)), tokens)


def unpack_kv(chunk: KvChunk, shapes: Mapping[int, KvShape]) -> tuple[int, dict[int, tuple[Tensor, Tensor]]]:
    """Returns how many tokens a chunk covers, and the keys and values of these kinds, which must have these shapes."""
    tensors = _unpack(bytes(chunk.tensors), *(name for kind in shapes for name in _names(kind)))
    kv_by_kind = dict(zip(shapes, zip(tensors[::2], tensors[1::2], strict=True), strict=True))
    tokens = chunk.tokens or (tensors[0].shape[1] if tensors and tensors[0].ndim > 1 else 0)
    for kind, (keys, values) in kv_by_kind.items():
        shape = shapes[kind]
        heads = (shape.layers, tokens, shape.heads)
        if keys.shape != (*heads, shape.head_size) or values.shape != (*heads, 0 if shape.latent else shape.head_size):
            sizes = f"keys of {tuple(keys.shape)} and values of {tuple(values.shape)}"
            raise BadHandoffError(f"{sizes} do not fit the model")
    return tokens, kv_by_kind


def _names(kind: int) -> tuple[str, str]:
    return (f"keys.{kind}", f"values.{kind}") if kind else ("keys", "values")


def pack_state(length: int, part: Tensor) -> KvChunk:
    """Packs the next part of the recurrent state that follows from a prompt of this length."""
    return KvChunk(length, memoryview(safetensors.torch.save({"state": part})))


def unpack_state(chunk: KvChunk, missing: int) -> Tensor:
    """Returns the next part of a recurrent state, of which `missing` numbers are still to come."""
    (part,) = _unpack(bytes(chunk.tensors), "state")
    if part.ndim != 1 or len(part) > missing:
        raise BadHandoffError(f"a state of {tuple(part.shape)} came when {missing} numbers were missing")
    return part


def pack_embedding(embedding: Tensor) -> Embedding:
    return Embedding(safetensors.torch.save({"embedding": embedding.cpu().contiguous()}))


def unpack_embedding(message: Embedding, width: int) -> Tensor:
    """Returns an embedding of [rows, width]. Raises `BadHandoffError` if it has any other shape."""
    (embedding,) = _unpack(message.tensors, "embedding")
    if embedding.shape[1:] != (width,):
        raise BadHandoffError(f"an embedding of {tuple(embedding.shape)} does not fit a model {width} wide")
    return embedding


def _unpack(data: bytes, *names: str) -> list[Tensor]:
    try:
        tensors = safetensors.torch.load(data)
        return [tensors[name] for name in names]
    except (SafetensorError, KeyError) as error:
        raise BadHandoffError(f"its tensors cannot be read ({error})") from error
