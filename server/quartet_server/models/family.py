"""What a family of models declares. An adapter is a module with a function from a `Checkpoint` to a `Family`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from quartet_server.contract.roles import Role
from quartet_server.engine.decoder import Decoder
from quartet_server.engine.encoder import Encoder
from quartet_server.engine.kvcache.spec import CacheShape
from quartet_server.engine.pooling_runner import Scorer
from quartet_server.engine.vocoder_runner import Codec, Synthesizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.lora import LayerShapes
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import Card

T_co = TypeVar("T_co", covariant=True)

# The names of a model's parts, which are also metric labels. An encoder is named for its stage: "visual" or "audio".
DECODER = "decoder"
SCORER = "scorer"
VOCODER = "vocoder"


class HeldTensor(NamedTuple):
    """One weight that a rank holds."""

    name: str
    size: int
    """How many numbers it has."""
    is_matrix: bool
    """Whether the backend packs it. If not, it has the type of the activations."""


@dataclass(frozen=True)
class Part(Generic[T_co]):
    """A part of a model that is loaded as a whole: how to load it, and what tells its size beforehand."""

    prefixes: tuple[str, ...]
    """The prefixes of its tensors' names, from which its size is known before it is loaded."""
    tensor_parallel_sizes: list[int]
    """The numbers of ranks that it can be sharded over."""
    load: Callable[[Weights], T_co]
    width: int
    """The width of its hidden states. With `working_rows`, it tells how much memory a pass takes."""
    working_rows: int = 1
    """An estimate of the rows of hidden states in memory: for one tile of an encoder, or a scorer's longest input."""
    whole_first: bool = False
    """Whether transformers loads all of it, on every rank, before it is sharded and packed."""
    checkpoint: Checkpoint | None = None
    """The checkpoint that holds it, if that is not the model's own."""
    held: Callable[[int], Sequence[HeldTensor]] | None = None
    """Lists one rank's weights, given the number of ranks. Without it, their size follows from the files'."""
    computed_values: int = 0
    """How many numbers it holds that are in no file, such as a table of sinusoids."""
    notes: Sequence[str] = ()
    """What the status is to say about it."""


@dataclass(frozen=True, kw_only=True)
class DecoderPart(Part[Decoder]):
    """A decoder, with what sizes its KV pool before it is loaded. The fields mean what they do in `Decoder`."""

    cache_shape: Callable[[int], CacheShape]
    """Takes the number of ranks."""
    context: int
    vocabulary: int
    cross_attention_tokens: int = 0
    adaptable: LayerShapes = field(default_factory=dict)
    """The layers that LoRA adapters may add to."""


class StagedPart(NamedTuple):
    """A part, and the stages that it runs, in a request's order."""

    part: Part[Any]
    stages: tuple[Role, ...]


@dataclass(frozen=True)
class Family:
    """The parts of one model. Each pod loads those that run in its stages."""

    encoders: dict[Role, Part[Encoder]]
    decoder: DecoderPart | None
    card: Callable[[str, int], Card]
    """Makes the model's card from its fingerprint and its context length."""
    decoder_stages: tuple[Role, ...] = (Role.PREFILL, Role.DECODE)
    scorer: Part[Scorer] | None = None
    """The part that takes a decoder's place in a model that answers in one pass."""
    vocoder: Part[Codec | Synthesizer] | None = None
    """The part that makes sound."""
    files: tuple[Path, ...] = ()
    """The files that change the model's answers, besides those of its checkpoints."""

    @property
    def parts(self) -> dict[str, StagedPart]:
        """The parts that the model has, by name, each with its stages."""
        parts = {stage.value: StagedPart(encoder, (stage,)) for stage, encoder in self.encoders.items()}
        if self.decoder:
            parts[DECODER] = StagedPart(self.decoder, self.decoder_stages)
        if self.scorer:
            parts[SCORER] = StagedPart(self.scorer, (Role.PREFILL,))
        if self.vocoder:
            parts[VOCODER] = StagedPart(self.vocoder, (Role.AUDIO,))
        return parts

    @property
    def home(self) -> Role:
        """The stage that gives the model's card: the last stage of its first part that is not an encoder."""
        main_part = next(staged for name, staged in self.parts.items() if name not in self.encoders)
        return main_part.stages[-1]
