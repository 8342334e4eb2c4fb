"""A request's answers as they are generated: each one's text, and the several that share a prompt."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from msgspec.structs import replace

from quartet_server.gateway.http.validation import derived_seed
from quartet_server.gateway.openai.generation_request import GenerationRequest
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.failover import Draft, relay
from quartet_server.gateway.text.detokenizer import AnswerText
from quartet_server.gateway.text.logprobs import Score, Scores
from quartet_server.gateway.text.prompts import ServedModel
from quartet_server.gateway.text.tool_parser import Call
from quartet_server.wire.messages import Generation


@dataclass
class Piece:
    """The one that has a `finish` is its answer's last."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    finish: Literal["stop", "length", "tool_calls"] | None = None
    scores: list[Score] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    sound: bytes = b""
    capped: bool = False
    """Its speech reached the most that its text allows."""

    @classmethod
    def joined(cls, pieces: Sequence["Piece"]) -> "Piece":
        return cls(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.ids],
            pieces[-1].finish,
            [score for piece in pieces for score in piece.scores],
            [call for piece in pieces for call in piece.calls],
            b"".join(piece.sound for piece in pieces),
            any(piece.capped for piece in pieces),
        )


Pieces = AsyncGenerator[Piece, None]


class Choices:
    """The `n` answers to one prompt. The others wait for the first one's first token, and find its KV in the cache."""

    model: ServedModel
    generation: Generation
    """Both are set before any piece comes."""

    def __init__(
        self, dispatcher: Dispatcher, request: GenerationRequest, draft: Draft, continues: bool = False
    ) -> None:
        """An answer that `continues` its prompt is decoded as what follows that, and not as a text's beginning."""
        self.cached_tokens = self.completion_tokens = 0
        self.markers: Mapping[int, str] = {}
        """Special tokens whose text is wanted."""
        self._dispatcher = dispatcher
        self._request = request
        self._draft = draft
        self._continues = continues
        self._begun = asyncio.Event()
        self._unbegun = set(range(request.n))
        self._undrafted = set(range(1, request.n))
        self._leases = AsyncExitStack()
        """On the media, until every answer has begun."""

    async def pieces(self, index: int) -> Pieces:
        """Closing it ends its work in every pod."""
        count, name = 0, self._request.model
        try:
            async with aclosing(relay(self._dispatcher, name, partial(self._draft_of, index))) as replies:
                tokens = await anext(replies)
                if not index:
                    self.cached_tokens = tokens.cached
                    self._begun.set()
                await self._let_go(index)
                before = self.generation.prompt if self._continues else []
                text = AnswerText(self.model.vocabulary, self._request.stop, self.markers, before)
                scores = Scores(self.model.vocabulary, first=not before)
                while True:
                    piece = Piece(finish=tokens.finish)
                    for at, token in enumerate(tokens.ids):
                        piece.text += text.push(token)
                        piece.ids.append(token)
                        if tokens.logprobs:
                            scores.push(token, tokens.logprobs[at])
                        if text.stopped:
                            piece.finish = "stop"
                            break
                    count += len(piece.ids)
                    self.completion_tokens += len(piece.ids)
                    if piece.finish:
                        break
                    piece.scores = [] if text.holding else scores.take()
                    yield piece
                    tokens = await anext(replies)
        finally:
            await self._let_go(index)
        if text.stopped:
            self._dispatcher.note_stopped(name, count)
        piece.text, piece.scores = piece.text + text.rest(), scores.take(len(text.cut.encode()))
        yield piece

    async def _draft_of(
        self, index: int, begun: ServedModel | None, leases: AsyncExitStack
    ) -> tuple[ServedModel, Generation]:
        if index in self._undrafted:
            await self._begun.wait()
            self._undrafted.remove(index)
        else:
            shared = self._undrafted and not self._begun.is_set()
            known = self.model if self._begun.is_set() else begun
            self.model, self.generation = await self._draft(known, self._leases if shared else leases)
        sampling = replace(self.generation.sampling, seed=derived_seed(self.generation.sampling.seed, index))
        return self.model, replace(self.generation, sampling=sampling)

    async def _let_go(self, index: int) -> None:
        self._unbegun.discard(index)
        if not self._unbegun:
            await self._leases.aclose()
