"""Packing embeddings and chunks of KV for another pod, and checking what another pod has sent.

Only a pod whose release has no KV connector sends chunks, or asks for them.
"""

import safetensors.torch
import torch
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


def pack_kv(start: int, block: Tensor) -> KvChunk:
    """Packs a block (see `KvShape.block`) of the tokens from `start` on."""
    keys, values = (half.cpu().clone(memory_format=torch.contiguous_format) for half in block.unbind(1))
    return KvChunk(start, memoryview(safetensors.torch.save({"keys": keys, "values": values})))


def unpack_kv(chunk: KvChunk, shape: KvShape) -> Tensor:
    """Returns a chunk as a block, which must be of this shape."""
    keys, values = _unpack(bytes(chunk.tensors), "keys", "values")
    if keys.shape != values.shape or (*keys.shape[:1], *keys.shape[2:]) != (shape.layers, shape.heads, shape.head_size):
        raise BadHandoffError(f"keys of {tuple(keys.shape)} and values of {tuple(values.shape)} do not fit the model")
    return torch.stack([keys, values], dim=1)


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
