"""What the engine asks of a model that generates tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from quartet_server.kernels.backend import Backend, KvPool, KvShape
from quartet_server.kernels.batch import Batch


@dataclass(frozen=True)
class Step:
    """One forward pass. Its tensors are on the model's device."""

    ids: Tensor
    positions: Tensor
    batch: Batch
    keep: Tensor
    """The rows whose logits are wanted."""
    media: tuple[Tensor, Tensor] | None = None
    """Rows, and the embeddings that replace their tokens'."""
    memory: Batch | None = None
    """The same rows, over the pages that they cross-attend to."""

    def with_media(self, hidden: Tensor) -> Tensor:
        if self.media is not None:
            rows, embeddings = self.media
            hidden[rows] = embeddings.to(hidden.dtype)
        return hidden


class Decoder(ABC):
    backend: Backend
    kv_shape: KvShape
    context: int
    vocabulary: int
    width: int
    """Of the embeddings that it takes from an encoder."""
    weight_bytes: int
    media_token: int | None = None
    """The token that an embedding row replaces."""
    memory_tokens: int = 0
    """The encoder rows that each sequence cross-attends to."""

    @abstractmethod
    def forward(self, step: Step, pool: KvPool) -> Tensor:
        """Store the step's KV, and return the logits of the rows to keep."""

    def remember(self, embedding: Tensor, pool: KvPool, batch: Batch) -> None:
        """Store the cross-attention KV of `memory_tokens` encoder rows."""
        raise NotImplementedError

    def constrain(self, tokens: list[int], logits: Tensor) -> None:  # noqa: B027
        """Rule out, in place, the tokens that may not come next."""
