"""One generation's progress. All that is kept between steps is kept here, and never in a model or a batch."""

from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
from torch import Tensor

from quartet_server.engine.generation.grammar import GrammarMatcher
from quartet_server.engine.generation.mrope import grid_positions
from quartet_server.engine.generation.prompt_lookup import NgramProposer
from quartet_server.wire.claim import UNNAMED, Caller
from quartet_server.wire.engine_events import Handoff
from quartet_server.wire.messages import Generation
from quartet_server.wire.prefixes import extend_digests, media_rows, media_starts


@dataclass(eq=False)
class Sequence:
    """A request in the generator. Its `tokens` are the prompt and the answer so far.

    The first `computed` tokens have their KV in the pool, and the rest are `pending`. A step that computes the last
    pending token samples a new one, so a sequence that is decoding always has exactly one pending.
    """

    id: int
    generation: Generation
    handoff: Handoff
    max_length: int
    """The most tokens that it may reach, the prompt and the answer together."""
    claimant: str
    """The request that it is one choice of."""
    sent: int = 0
    """How many tokens' KV the decode pod has, if the sequence is handed off."""
    is_long: bool = False
    """Whether it is past a LongRoPE model's short context. That changes the KV of all its tokens."""
    takes_offer: bool = False
    """Whether the decode pod that it is computed for fetches the KV. It then keeps its pages until it is cancelled."""
    caller: Caller = UNNAMED
    was_admitted: bool = False
    segment_end: int = 0
    """The length up to which it has been admitted."""
    computed: int = 0
    """How many of `tokens` have their KV in the pool."""
    cached: int = 0
    """How many tokens' KV came from the prefix cache."""
    pages: list[int] = field(default_factory=list)
    """The pages of its cross-attention KV, and then those of the layers that see every token."""
    room: int = 0
    """It has pages for at least this many tokens."""
    private_pages: list[int] = field(default_factory=list)
    """The pages that it overwrites: its recurrent state and its sliding windows, in the order of `PageLayout`."""
    copied_pages: int = 0
    """Up to which page of tokens the prefix cache has been offered copies of its windows."""
    checkpoints: list[int] = field(default_factory=list)
    """The lengths, still ahead, at which its recurrent state is to be copied to the prefix cache."""
    unverified: list[bytes] = field(default_factory=list)
    """The digests of those copies that no other sequence can find yet."""
    shared_pages: int = 0
    """How many of its pages another sequence was already using when it was admitted."""
    published_pages: int = 0
    """How many of its pages the prefix cache has been offered."""
    missing_media: list[int] = field(default_factory=list)
    """The media whose embeddings are still to come, by index."""
    media_embeddings: dict[int, Tensor] = field(default_factory=dict)
    """The embeddings that have come, by the media's index, until the prompt is computed."""
    speech_embeddings: dict[int, Tensor] = field(default_factory=dict)
    """The embeddings that a talker itself has made, of a voice or of frames, by the index of the token they replace."""
    preset_kv: tuple[Tensor, Tensor] | None = None
    """The keys and values of its first tokens (a stored voice), until it has pages for them."""
    matcher: GrammarMatcher | None = None
    proposer: NgramProposer | None = None
    draft_tokens: list[int] = field(default_factory=list)
    """The tokens that the current step tries after its last token."""

    def __post_init__(self) -> None:
        self.tokens = self.generation.prompt + self.generation.generated
        self.prompt_length = len(self.generation.prompt)
        self.media_rows = media_rows(self.generation)
        """For each media, the indices of the tokens that its embedding replaces."""
        self.two_way_runs = [
            (run, ref.two_way)
            for ref, rows in zip(self.generation.media, self.media_rows, strict=True)
            if ref.two_way
            for run in _runs(rows)
        ]
        """Each run of an image's tokens that attend both ways, with the layers in which they do."""
        self._media_starts = media_starts(self.generation, self.media_rows)
        if self.generation.speech:  # like an image, a voice gives the same tokens other KV
            self._media_starts[0] = self.generation.speech.voice
        if self.is_long:
            self._media_starts[0] = f"long {self._media_starts.get(0, '')}"
        scores_prompt = self.generation.scores_prompt and self.handoff is not Handoff.RECEIVE
        self.prompt_logprobs = bytearray() if scores_prompt else None
        """Those of the rows computed so far, if they are to be computed here, until they leave with the first token."""
        self._digests: list[bytes] = []
        self.grid_positions = grid_positions(self.prompt_length, self.generation.media, self.media_rows)

    @property
    def produced(self) -> int:
        """The length of the answer so far, including what was generated before it was resumed."""
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        """How many of `tokens` have no KV yet."""
        return len(self.tokens) - self.computed

    @property
    def held_pages(self) -> int:
        return len(self.pages) + len(self.private_pages)

    @property
    def is_ready(self) -> bool:
        """Whether all that the sequence needs from other pods and threads has come, so that it can be in a step."""
        if self.handoff is Handoff.RECEIVE or self.missing_media or self.computed == len(self.tokens):
            return False
        return self.matcher is None or self.matcher.is_ready()

    @property
    def is_streaming(self) -> bool:
        """Whether it is ready, and has only the token that it last generated to compute."""
        return self.computed == len(self.tokens) - 1 >= self.prompt_length and self.is_ready

    @property
    def can_start_over(self) -> bool:
        """Whether it could give up its pages and wait again, with no work lost and nothing to fetch a second time."""
        has_all_inputs = len(self.media_embeddings) == len(self.generation.media) and not self.generation.speech
        return has_all_inputs and self.computed == self.cached

    def uncomputed_media(self) -> list[int]:
        """Returns the indices of the media that are cross-attended to, or that reach past the computed tokens."""
        return [index for index, rows in enumerate(self.media_rows) if not rows or rows[-1] >= self.computed]

    def chunk_rows(self, most_rows: int) -> int:
        """Returns how many of its pending tokens to compute next, which is at most `most_rows` if that can be.

        A chunk ends at a checkpoint. It never ends inside a two-way run, whose rows need each other's KV.
        """
        end = min(self.computed + most_rows, self.checkpoints[0] if self.checkpoints else len(self.tokens))
        for run, _ in self.two_way_runs:
            if run.start < end < run.stop:
                end = run.stop
        return end - self.computed

    def scored_rows(self, rows: int) -> int:
        """Returns how many of its next rows give the log-probability of a token of its prompt."""
        return 0 if self.prompt_logprobs is None else min(rows, self.pending - 1)

    def digests(self, page_size: int) -> list[bytes]:
        """Returns the prefix digest of each whole page. Frames of speech have none: an id does not say what one is."""
        tokens = self.generation.prompt if self.generation.speech else self.tokens
        extend_digests(self._digests, tokens, self._media_starts, page_size)
        return self._digests

    def positions(self, rows: int, skip: int = 0) -> npt.NDArray[np.int64]:
        """Returns the positions of its next rows: [1, rows], or [3, rows] if it has media with a grid."""
        indices = np.arange(self.computed + skip, self.computed + skip + rows)
        if self.grid_positions is None:
            return indices[None]
        # The table ends with the first token after the prompt. From there on, every axis counts up by one.
        in_table = np.minimum(indices, self.prompt_length)
        positions: npt.NDArray[np.int64] = self.grid_positions[:, in_table] + (indices - in_table)
        return positions


def _runs(indices: list[int]) -> list[range]:
    """Splits rising indices into their runs of neighbours."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return [range(run[0], run[-1] + 1) for run in runs if len(run)]
