"""What the engine asks of a model that generates tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from quartet_server.kernels.backend import Backend, KvPool, KvShape
from quartet_server.kernels.batch import Batch
from quartet_server.kernels.transfer import upload
from quartet_server.wire.messages import TranscriptionOptions


@dataclass(frozen=True)
class Step:
    """One forward pass."""

    ids: Tensor
    positions: Tensor
    """[rows], or [3, rows] for time, height and width when a sequence in it has media with a grid."""
    batch: Batch
    keep: Tensor
    """The rows whose logits are wanted."""
    media: tuple[Tensor, Tensor] | None = None
    """Rows, and the embeddings that replace their tokens'."""
    cross_attention: Batch | None = None
    """The same rows, over the pages that they cross-attend to."""

    def to(self, device: torch.device, dtype: torch.dtype) -> "Step":
        if device.type == "cpu" and self.media is None:
            return self
        ids, positions, keep = (upload(tensor, device) for tensor in (self.ids, self.positions, self.keep))
        media = self.media and (upload(self.media[0], device), upload(self.media[1], device).to(dtype))
        return Step(ids, positions, self.batch, keep, media, self.cross_attention)


class Decoder(ABC):
    """Under tensor parallelism it is one rank's part, but its attributes describe the whole model."""

    backend: Backend
    kv_shape: KvShape
    context: int
    vocabulary: int
    media_width: int
    """Of the embeddings that it takes from an encoder."""
    weight_bytes: int
    """On this rank."""
    cross_attention_tokens: int = 0
    """The encoder rows that each sequence cross-attends to."""
    replayable: bool = False
    """Its `forward` never waits for the device, so it can be a CUDA graph."""

    @abstractmethod
    def forward(self, step: Step, pool: KvPool) -> Tensor:
        """Store the step's KV, and return the logits of the rows to keep."""

    def store_cross_attention_kv(self, embedding: Tensor, pool: KvPool, batch: Batch) -> None:
        """Store the cross-attention KV of `cross_attention_tokens` encoder rows."""
        raise NotImplementedError

    def constrain(self, tokens: list[int], logits: Tensor, listening: TranscriptionOptions) -> None:  # noqa: B027
        """Rule out, in place, the tokens that may not come next."""
