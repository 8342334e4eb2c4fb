"""What a family of models declares. An adapter is a module with a function from a `Checkpoint` to a `Family`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from quartet_server.contract.roles import Role
from quartet_server.engine.decoder import Decoder
from quartet_server.engine.encoder import Encoder
from quartet_server.engine.pooling_runner import Scorer
from quartet_server.engine.vocoder_runner import Codec, Reader
from quartet_server.kernels.backend import KvShape
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import Card

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Part(Generic[T_co]):
    tensors: tuple[str, ...]
    """The prefixes of its tensors' names, from which its size is known before it is loaded."""
    sizes: list[int]
    """The numbers of ranks that it can be cut for."""
    load: Callable[[Weights], T_co]
    width: int
    """Of its hidden states. With `rows`, it tells how much memory a pass takes."""
    rows: int = 1
    """In an encoder, for each piece. In a scorer, for its longest input."""
    whole_first: bool = False
    """transformers loads all of it, on every rank, before it is cut and packed."""
    checkpoint: Checkpoint | None = None
    """Where it is not in the model's own."""


@dataclass(frozen=True, kw_only=True)
class DecoderPart(Part[Decoder]):
    shape: KvShape
    context: int
    vocabulary: int
    cross_attention_tokens: int = 0


@dataclass(frozen=True)
class Family:
    encoders: dict[Role, Part[Encoder]]
    decoder: DecoderPart | None
    card: Callable[[str, int], Card]
    """From the fingerprint and the context."""
    decoder_stages: tuple[Role, ...] = (Role.PREFILL, Role.DECODE)
    scorer: Part[Scorer] | None = None
    """In place of a decoder, for a model that answers in one pass. It runs in prefill."""
    vocoder: Part[Codec | Reader] | None = None
    """Makes sound, in audio."""
    files: tuple[Path, ...] = ()
    """That change its answers, besides its checkpoints'."""

    @property
    def home(self) -> Role:
        """The stage that gives its card."""
        return Role.DECODE if self.decoder else Role.PREFILL if self.scorer else Role.AUDIO
