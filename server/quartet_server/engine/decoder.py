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
    """The inputs of one forward pass. Its rows are the tokens of all its sequences, one sequence after another."""

    ids: Tensor
    positions: Tensor
    """Each row's position: [rows], or [3, rows] for time, height and width when any sequence has media with a grid."""
    batch: Batch
    """Which rows belong to which sequence, and that sequence's KV pages."""
    keep: Tensor
    """The rows whose logits are wanted."""
    media: tuple[Tensor, Tensor] | None = None
    """Some rows, and the embeddings that take the place of their tokens' embeddings."""
    cross_attention: Batch | None = None
    """The same rows as in `batch`, over the pages that they cross-attend to."""

    def to(self, device: torch.device, dtype: torch.dtype) -> "Step":
        """Returns this step with its tensors on the device, and its media embeddings in `dtype`."""
        if device.type == "cpu" and self.media is None:
            return self
        ids = upload(self.ids, device)
        positions = upload(self.positions, device)
        keep = upload(self.keep, device)
        media = None
        if self.media:
            rows, embeddings = self.media
            media = (upload(rows, device), upload(embeddings, device).to(dtype))
        return Step(ids, positions, self.batch, keep, media, self.cross_attention)


class Decoder(ABC):
    """A model that predicts the next token over a paged KV cache.

    Under tensor parallelism it holds one rank's shard, but its attributes describe the whole model.
    """

    backend: Backend
    kv_shape: KvShape
    context: int
    """The most tokens that a sequence may have."""
    vocabulary: int
    """The number of token ids."""
    media_width: int
    """The width of the embeddings that it takes from an encoder."""
    weight_bytes: int
    """The size of the weights on this rank."""
    cross_attention_tokens: int = 0
    """The number of encoder rows that each sequence cross-attends to."""
    replayable: bool = False
    """Whether `forward` never waits for the device, and so can be recorded as a CUDA graph."""

    @property
    def step_tokens(self) -> int:
        """The rows to put in one step. A request that arrives waits for the step that is under way."""
        return self.backend.step_tokens

    @abstractmethod
    def forward(self, step: Step, pool: KvPool) -> Tensor:
        """Stores the step's KV, and returns the logits of the rows to keep."""

    def store_cross_attention_kv(self, embedding: Tensor, pool: KvPool, batch: Batch) -> None:
        """Stores the cross-attention KV of `cross_attention_tokens` encoder rows."""
        raise NotImplementedError

    def constrain(self, tokens: list[int], logits: Tensor, options: TranscriptionOptions, /) -> None:  # noqa: B027
        """Rules out, in place, the tokens that may not come next."""
