"""What the engine asks of a model that generates tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from quartet_server.engine.kvcache.memory import KvCache
from quartet_server.engine.kvcache.spec import CacheShape
from quartet_server.kernels.backend import Backend
from quartet_server.kernels.batch import Batch
from quartet_server.kernels.transfer import upload
from quartet_server.wire.messages import TranscriptionOptions, TwoWay


class TwoWayRows(NamedTuple):
    """The last rows of an image, all of which are in the step and see all of that image's tokens."""

    sequence: int
    """The index of its sequence in the batch."""
    first_row: int
    rows: int
    length: int
    """The length of the sequence up to the image's end."""
    layers: TwoWay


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
    further_batches: Sequence[Batch] = ()
    """The same rows over each further page table, in a model whose layers need several."""
    state_pages: Sequence[Sequence[int]] = ()
    """The pages of each sequence's recurrent state."""
    two_way: Sequence[TwoWayRows] = ()
    long_rows: Tensor | None = None
    """Under LongRoPE, whether each row's sequence is long enough for the long factors."""
    adapters: Sequence[str] = ()
    """If any sequence has a LoRA adapter, this has the fingerprint of each one's, or an empty string."""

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
        long_rows = None if self.long_rows is None else upload(self.long_rows, device)
        return replace(self, ids=ids, positions=positions, keep=keep, media=media, long_rows=long_rows)


class Decoder(ABC):
    """A model that predicts the next token over a paged KV cache.

    Under tensor parallelism it holds one rank's shard, but its attributes describe the whole model.
    """

    backend: Backend
    cache_shape: CacheShape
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
    short_context: int | None = None
    """Under LongRoPE, the length past which all of a sequence's tokens are rotated differently."""
    constrains: bool = False
    """Whether `constrain` has any rules."""
    aligns: bool = False
    """Whether it has alignment heads, whose cross-attention tells when each token is spoken."""
    replayable: bool = False
    """Whether `forward` needs only token ids to decode, so that a CUDA graph is worth a try."""

    @property
    def step_tokens(self) -> int:
        """The rows to put in one step. A request that arrives waits for the step that is under way."""
        return self.backend.step_tokens

    @abstractmethod
    def forward(self, step: Step, cache: KvCache) -> Tensor:
        """Stores the step's KV, and returns the logits of the rows to keep."""

    def store_cross_attention_kv(self, embedding: Tensor, cache: KvCache, batch: Batch) -> None:
        """Stores the cross-attention KV of `cross_attention_tokens` encoder rows."""
        raise NotImplementedError

    def header_length(self, options: TranscriptionOptions) -> int:
        """Returns how many tokens it generates before a transcript."""
        raise NotImplementedError

    def alignment_queries(self, step: Step, cache: KvCache) -> Tensor:
        """Runs rows whose KV is stored, and returns [rows, alignment heads, head size]. Other ranks' heads are zero."""
        raise NotImplementedError

    def alignment_scores(self, index: int, queries: Tensor, cache: KvCache, pages: list[int], ticks: int) -> Tensor:
        """Returns how well one alignment head's queries match the first `ticks` keys. Other ranks give zeros."""
        raise NotImplementedError

    def constrain(self, tokens: list[int], logits: Tensor, options: TranscriptionOptions, /) -> None:  # noqa: B027
        """Rules out, in place, the tokens that may not come next."""
