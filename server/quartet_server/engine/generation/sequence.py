"""One generation's progress. All that is kept between steps is kept here, and never in a model or a batch."""

from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
from torch import Tensor

from quartet_server.engine.generation.grammar import Guide
from quartet_server.engine.generation.mrope import grid_positions
from quartet_server.engine.generation.prompt_lookup import NgramProposer
from quartet_server.wire.engine_events import Handoff
from quartet_server.wire.messages import Generation
from quartet_server.wire.prefixes import extend_digests, media_rows, media_starts


@dataclass(eq=False)
class Sequence:
    id: int
    generation: Generation
    handoff: Handoff
    max_length: int
    """The prompt and the answer together."""
    sent: int = 0
    """How many tokens' KV the decode pod has, for one that is computed for it."""
    segment_end: int = 0
    """The length up to which it was admitted."""
    computed: int = 0
    """How many of `tokens` have their KV in the pool."""
    cached: int = 0
    """How many had it without being computed."""
    pages: list[int] = field(default_factory=list)
    borrowed: int = 0
    """How many of its pages another sequence already used when it came."""
    published: int = 0
    """How many of its pages the prefix cache has been offered."""
    wanted: list[int] = field(default_factory=list)
    """The media whose embeddings are still to come, by index."""
    embeddings: dict[int, Tensor] = field(default_factory=dict)
    inputs: dict[int, Tensor] = field(default_factory=dict)
    """By place: embeddings that the decoder itself has made, of a voice or of frames."""
    preset: tuple[Tensor, Tensor] | None = None
    """The keys and values of its first tokens, until it has pages for them."""
    guide: Future[Guide] | None = None
    proposer: NgramProposer | None = None
    draft_tokens: list[int] = field(default_factory=list)
    """The tokens that this step tries after its last."""

    def __post_init__(self) -> None:
        self.tokens = self.generation.prompt + self.generation.generated
        self.media_rows = media_rows(self.generation)
        self._media_starts = media_starts(self.generation, self.media_rows)
        if self.generation.speech:
            self._media_starts[0] = self.generation.speech.voice
        self._digests: list[bytes] = []
        self._grid = grid_positions(self.prompt_length, self.generation.media, self.media_rows)

    @property
    def prompt_length(self) -> int:
        return len(self.generation.prompt)

    @property
    def produced(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def fed(self) -> bool:
        """Whether all that it needs from other pods and threads has come."""
        return self.handoff is not Handoff.RECEIVE and not self.wanted and (self.guide is None or self.guide.done())

    def digests(self, page_size: int) -> list[bytes]:
        """Of its whole pages. A frame's id does not say what the frame is, so those have none."""
        tokens = self.generation.prompt if self.generation.speech else self.tokens
        extend_digests(self._digests, tokens, self._media_starts, page_size)
        return self._digests

    def positions(self, rows: int, skip: int = 0) -> npt.NDArray[np.int64]:
        """Of its next rows: [1, rows], or [3, rows] if it has media with a grid."""
        indices = np.arange(self.computed + skip, self.computed + skip + rows)
        if self._grid is None:
            return indices[None]
        known = np.minimum(indices, self.prompt_length)
        positions: npt.NDArray[np.int64] = self._grid[:, known] + (indices - known)
        return positions
