"""From a chat request to its answer: encode the media, make the prompt, and follow the generation."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import NamedTuple

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import ImageDetail
from quartet_server.gateway.answer_text import AnswerText
from quartet_server.gateway.chat_request import AudioPart, ChatRequest, ImagePart
from quartet_server.gateway.concurrency import task_group, together
from quartet_server.gateway.dispatch import Dispatcher, Encoding
from quartet_server.gateway.logprobs import Score, Scores
from quartet_server.gateway.prompts import Model, chat_prompt, require_task
from quartet_server.gateway.relay import relay
from quartet_server.gateway.transcription import transcribe
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode, FinishReason, Generation, Tokens

_DETAILS: dict[str, ImageDetail] = {"low": "low", "high": "high", "original": "high"}


class Piece(NamedTuple):
    text: str
    ids: list[int]
    finish: FinishReason | None
    scores: list[Score]


class Answer:
    def __init__(self, question: "_Question", stops: list[str], first: Tokens, rest: AsyncIterator[Tokens]) -> None:
        self.prompt = question.prompt
        self.cached_tokens = first.cached
        self.completion_tokens = 0
        self.text = AnswerText(question.model.vocabulary, stops)
        self._scores = Scores(question.model.vocabulary)
        self._first: Tokens | None = first
        self._rest = rest

    async def next(self) -> Piece:
        """The piece that has a `finish` is the last."""
        tokens, self._first = self._first or await anext(self._rest), None
        text = ""
        for count, token in enumerate(tokens.ids, 1):
            text += self.text.push(token)
            self.completion_tokens += 1
            if tokens.logprobs:
                self._scores.push(token, tokens.logprobs[count - 1])
            if self.text.stopped:
                return Piece(text, tokens.ids[:count], "stop", self._scores.take(len(self.text.cut.encode())))
        if tokens.finish:
            return Piece(text + self.text.rest(), tokens.ids, tokens.finish, self._scores.take())
        return Piece(text, tokens.ids, None, [] if self.text.holding else self._scores.take())


@asynccontextmanager
async def answer(dispatcher: Dispatcher, request: ChatRequest) -> AsyncIterator[Answer]:
    """Entered once the first token has come. Leaving the block, at any moment, ends the work in every pod."""
    question = _Question(dispatcher, request)
    async with aclosing(relay(dispatcher, request.model, question.draft)) as tokens:
        first = await anext(tokens)
        yield (given := Answer(question, request.stop, first, tokens))
    if given.text.stopped:
        dispatcher.note_stopped(request.model, given.completion_tokens)


class _Question:
    """Each draft has the media encoded anew, which the encoders' caches make cheap. Transcripts are made once."""

    model: Model
    prompt: list[int]

    def __init__(self, dispatcher: Dispatcher, request: ChatRequest) -> None:
        self._dispatcher = dispatcher
        self._request = request
        self._settings = dispatcher.catalog.settings(request.model)
        self._images, recordings = request.parts(ImagePart), request.parts(AudioPart)
        self._spoken, self._sounds = (recordings, []) if self._settings.transcribe_with else ([], recordings)
        self._transcripts: dict[int, str] = {}

    async def draft(self, begun: Model | None, leases: AsyncExitStack) -> tuple[Model, Generation]:
        request, dispatcher = self._request, self._dispatcher
        stages = [stage for stage, parts in ((Role.VISUAL, self._images), (Role.AUDIO, self._sounds)) if parts]
        self.model = model = begun or await dispatcher.catalog.model(request.model, stages)
        self._check_abilities(model)
        if stages or self._spoken:
            leases.enter_context(dispatcher.warming(model))

        async def encode(part: ImagePart | AudioPart) -> Encoding:
            return await leases.enter_async_context(dispatcher.encode(model, self._file(model, part)))

        files: list[ImagePart | AudioPart] = [*self._images, *self._sounds]
        async with task_group() as group:
            tasks = [group.create_task(encode(part)) for part in files]
            for index in set(range(len(self._spoken))) - self._transcripts.keys():
                group.create_task(self._transcribe(index))
        encodings = [task.result() for task in tasks]
        if not begun:  # a template may show the time
            texts, images = [encoding.prepared.placeholder for encoding in encodings], len(self._images)
            transcripts = [text for _, text in sorted(self._transcripts.items())] if self._spoken else None
            self.prompt = await asyncio.to_thread(
                chat_prompt, model, request.messages, texts[:images], transcripts, texts[images:]
            )
        await together(encoding.done() for encoding in encodings)
        return model, Generation(
            model=model.name,
            fingerprint=model.card.fingerprint,
            prompt=self.prompt,
            max_tokens=request.token_limit(room=model.card.context - len(self.prompt)),
            sampling=request.sampling,
            media=[ref for encoding in encodings for ref in encoding.media],
            ignore_eos=request.ignore_eos,
            top_logprobs=request.top_logprobs if request.logprobs else None,
            cache=not request.disable_prompt_cache,
        )

    def _file(self, model: Model, part: ImagePart | AudioPart) -> Encode:
        name, fingerprint, cache = model.name, model.card.fingerprint, not self._request.disable_prompt_cache
        if isinstance(part, AudioPart):
            return Encode(name, fingerprint, "audio", part.input_audio.data, cache=cache)
        detail = _DETAILS.get(part.image_url.detail, self._settings.image_detail)
        return Encode(name, fingerprint, "image", part.image_url.url, detail, self._settings.max_image_pixels, cache)

    def _check_abilities(self, model: Model) -> None:
        require_task(model, "chat")
        if self._images and model.card.image_token is None:
            raise ServingError(400, f'Model "{model.name}" takes no images.', param="messages")
        if self._sounds and model.card.audio_token is None:
            raise self._deaf()

    async def _transcribe(self, index: int) -> None:
        name, data = self._settings.transcribe_with, self._spoken[index].input_audio.data
        if name is None or name not in self._dispatcher.catalog.names:
            raise self._deaf()
        try:
            transcript = await transcribe(self._dispatcher, name, data, cache=not self._request.disable_prompt_cache)
        except ServingError as error:
            if error.code == "wrong_task":
                raise self._deaf() from error
            raise
        self._transcripts[index] = transcript.text

    def _deaf(self) -> ServingError:
        message = f'Model "{self._settings.name}" takes no audio. Set its transcribeWith to the name of a speech model.'
        return ServingError(400, message, param="messages")
