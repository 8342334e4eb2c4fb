"""A chat's answer, spoken sentence by sentence while the rest is still being written."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace

from quartet_server.gateway.concurrency import side_by_side
from quartet_server.gateway.pipelines.choices import Piece, Pieces
from quartet_server.gateway.pipelines.sentences import Sentences
from quartet_server.gateway.pipelines.speech import Recital, Speaker


async def spoken(answer: Pieces, speaker: Speaker, form: str, seed: int, whole: bool) -> Pieces:
    waiting: asyncio.Queue[str | None] = asyncio.Queue()
    recital, last = Recital(), Piece()

    async def writing() -> Pieces:
        sentences = Sentences()
        async with aclosing(answer):
            async for piece in answer:
                for sentence in sentences.push(piece.text) + (sentences.rest() if piece.finish else []):
                    waiting.put_nowait(sentence)
                last.finish = piece.finish
                yield replace(piece, finish=None)
        waiting.put_nowait(None)

    async def texts() -> AsyncIterator[str]:
        while sentence := await waiting.get():
            for text in speaker.pieces([sentence]):
                yield text

    async def speaking() -> Pieces:
        async with aclosing(speaker.say(texts(), form, seed, recital, whole=whole)) as sounds:
            async for sound in sounds:
                yield Piece(sound=sound)

    async with side_by_side([writing(), speaking()]) as pieces:
        async for _, piece in pieces:
            yield piece
    yield replace(last, capped=recital.capped)
