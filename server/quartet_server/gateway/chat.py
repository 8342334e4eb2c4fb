"""From a chat request to its answer: encode the media, make the prompt, and follow the generation."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import GatewayModel, ImageDetail
from quartet_server.gateway.answer_text import AnswerText
from quartet_server.gateway.chat_request import AudioPart, ChatRequest, ImagePart
from quartet_server.gateway.concurrency import task_group, together
from quartet_server.gateway.dispatch import Dispatcher, Encoding
from quartet_server.gateway.prompts import Model, chat_prompt
from quartet_server.gateway.transcription import transcribe
from quartet_server.wire.client import Replies
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import FinishReason, Generation, Tokens

_DETAILS: dict[str, ImageDetail] = {"low": "low", "high": "high", "original": "high"}


class Piece(NamedTuple):
    text: str
    ids: list[int]
    finish: FinishReason | None


class Answer:
    def __init__(self, prompt: list[int], text: AnswerText, first: Tokens, replies: Replies) -> None:
        self.prompt = prompt
        self.completion_tokens = 0
        self._text = text
        self._first: Tokens | None = first
        self._replies = replies

    async def next(self) -> Piece:
        """The piece that has a `finish` is the last."""
        tokens, self._first = self._first or await self._replies.next(Tokens), None
        text = ""
        for count, token in enumerate(tokens.ids, 1):
            text += self._text.push(token)
            self.completion_tokens += 1
            if self._text.stopped:
                return Piece(text, tokens.ids[:count], "stop")
        return Piece(text + self._text.rest() if tokens.finish else text, tokens.ids, tokens.finish)


@asynccontextmanager
async def answer(dispatcher: Dispatcher, request: ChatRequest) -> AsyncIterator[Answer]:
    """Entered once the first token has come. Leaving the block, at any moment, ends the work in every pod."""
    settings = dispatcher.catalog.settings(request.model)
    images = request.parts(ImagePart)

    async def attempt() -> Answer:
        model = await dispatcher.catalog.model(settings.name, [Role.PREFILL, *([Role.VISUAL] if images else [])])
        _check_abilities(model, request)
        async with AsyncExitStack() as leases:

            async def encode(part: ImagePart) -> Encoding:
                detail = _DETAILS.get(part.image_url.detail, settings.image_detail)
                return await leases.enter_async_context(dispatcher.encode(model, "image", part.image_url.url, detail))

            async with task_group() as group:
                seeing = [group.create_task(encode(part)) for part in images]
                hearing = [group.create_task(_heard(dispatcher, settings, part)) for part in request.parts(AudioPart)]
            encodings, transcripts = [task.result() for task in seeing], [task.result() for task in hearing]
            placeholders = [encoding.prepared.placeholder for encoding in encodings]
            prompt = await asyncio.to_thread(chat_prompt, model, request.messages, placeholders, transcripts)
            await together(encoding.done() for encoding in encodings)
            generation = Generation(
                model=model.name,
                fingerprint=model.card.fingerprint,
                prompt=prompt,
                max_tokens=request.token_limit(room=model.card.context - len(prompt)),
                sampling=request.sampling,
                media=[ref for encoding in encodings for ref in encoding.media],
                ignore_eos=request.ignore_eos,
            )
            first, replies = await generating.enter_async_context(dispatcher.generate(model, generation))
        return Answer(prompt, AnswerText(model.vocabulary, request.stop), first, replies)

    async with AsyncExitStack() as generating:
        yield await dispatcher.persist(settings.name, attempt)


def _check_abilities(model: Model, request: ChatRequest) -> None:
    if model.card.task != "chat":
        message = f'Model "{model.name}" does not chat. Send recordings to /v1/audio/transcriptions.'
        raise ServingError(400, message, code="wrong_task", param="model")
    if model.card.image_token is None and request.parts(ImagePart):
        raise ServingError(400, f'Model "{model.name}" takes no images.', param="messages")


async def _heard(dispatcher: Dispatcher, settings: GatewayModel, part: AudioPart) -> str:
    message = f'Model "{settings.name}" takes no audio. Set its transcribeWith to the name of a speech model.'
    if settings.transcribe_with is None or settings.transcribe_with not in dispatcher.catalog.names:
        raise ServingError(400, message, param="messages")
    try:
        return (await transcribe(dispatcher, settings.transcribe_with, part.input_audio.data)).text
    except ServingError as error:
        if error.code == "wrong_task":
            raise ServingError(400, message, param="messages") from error
        raise
