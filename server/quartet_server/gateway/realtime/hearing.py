"""Transcribes what a user has said, for the model and for the client."""

import asyncio
import math
import time

from quartet_server.gateway.accounting import CLIENT_LEFT
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.pipelines.transcription import Transcription, TranscriptOptions
from quartet_server.gateway.realtime.config import SessionConfig, TranscriptionConfig
from quartet_server.gateway.realtime.history import Item, Utterance
from quartet_server.gateway.realtime.outbox import Outbox, error_object
from quartet_server.gateway.realtime.work import SessionContext, Work
from quartet_server.gateway.text.prompts import transcription_prompt
from quartet_server.wire.errors import ServingError

MOST_AT_ONCE = 4
FREE_TRANSCRIPTS = 4
"""So many count as part of the response that follows them. Each further one is a request of its own."""

_EVENT = "conversation.item.input_audio_transcription"


def transcribes(session: SessionContext, name: str) -> bool:
    catalog = session.dispatcher.catalog
    if known := catalog.last_known(name):
        return known.card.task == "transcribe"
    return any(catalog.settings(other).transcribe_with == name for other in catalog.names)


def transcribers(session: SessionContext) -> list[str]:
    """Returns the speech-to-text models that the caller may name."""
    names = session.dispatcher.catalog.names
    return [name for name in names if transcribes(session, name) and session.policy.may_use(name)]


class Hearing:
    """The transcripts that are being made. The client is told of them in the order of their turns."""

    def __init__(self, session: SessionContext, outbox: Outbox) -> None:
        self._session = session
        self._outbox = outbox
        self._works: dict[Utterance, Work[None]] = {}
        self._reports: list[asyncio.Task[None]] = []
        self._places = asyncio.Semaphore(MOST_AT_ONCE)
        self._unanswered_count = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._reports)

    async def room(self) -> None:
        """Waits until another turn may be taken, so that a flood of them is held back."""
        while len(self._reports) >= MOST_AT_ONCE:
            await asyncio.wait(self._reports[:1])

    def note_answer(self) -> None:
        self._unanswered_count = 0

    def check(self, config: SessionConfig) -> None:
        """Refuses a language that the model does not know."""
        wanted = config.audio.input.transcription
        model = self._session.dispatcher.catalog.last_known(self._transcriber(config) or "")
        if wanted and model and model.card.transcription:
            try:
                transcription_prompt(model, model.card.transcription, wanted.language, hint="")
            except ServingError as error:
                param = "audio.input.transcription.language"
                raise ServingError(error.status, error.message, code=error.code, param=param) from None

    def begin(self, utterance: Utterance, config: SessionConfig) -> None:
        """Starts on a transcript, if the model or the client wants one."""
        wanted = config.audio.input.transcription or TranscriptionConfig()
        transcriber = self._transcriber(config)
        recording = utterance.recording
        if transcriber is None or recording is None or utterance in self._works:
            return
        stands_for_sound = config.type == "transcription" or self._own_transcriber() is not None

        async def transcribe(context: RequestContext) -> None:
            options = TranscriptOptions(context.limits.audio_seconds, language=wanted.language, hint=wanted.prompt)
            transcription = Transcription(self._session.dispatcher, context, transcriber, recording, options)
            async with self._places:
                utterance.transcript = await transcription.text()
            context.usage.audio_seconds = math.ceil(transcription.seconds)
            if stands_for_sound:
                utterance.recording = None

        self._works[utterance] = Work(self._session, "realtime_transcription", transcriber, transcribe)

    def drop(self, utterance: Utterance) -> None:
        if work := self._works.pop(utterance, None):
            work.task.cancel()

    def keep(self, item: Item, config: SessionConfig) -> None:
        """Has the transcripts of an item that is now in the conversation made, counted and told."""
        for index, part in enumerate(item.parts):
            if isinstance(part, Utterance) and (part.recording or part in self._works):
                refusal = None
                self._unanswered_count += 1
                try:
                    if config.type == "transcription" or self._unanswered_count > FREE_TRANSCRIPTS:
                        self._session.policy.quota.admit(time.monotonic())
                    self.begin(part, config)
                except ServingError as error:
                    refusal = error
                    self.drop(part)
                    part.recording = None
                report = self._session.spawn(self._report(item.id, index, part, config, refusal, self._reports[-1:]))
                self._reports.append(report)
                report.add_done_callback(self._reports.remove)

    async def settle(self, items: list[Item]) -> None:
        """Waits until these items have their transcripts. The chat pipeline tries again for one that has failed."""
        works = (self._works.get(utterance) for item in items for utterance in item.utterances)
        tasks = [work.task for work in works if work]
        if tasks and self._own_transcriber():
            await asyncio.wait(tasks)

    def _own_transcriber(self) -> str | None:
        catalog = self._session.dispatcher.catalog
        return catalog.settings(self._session.model).transcribe_with

    def _transcriber(self, config: SessionConfig) -> str | None:
        """Clients name OpenAI's models by default, so a name that is not ours stands for the session's own."""
        wanted = config.audio.input.transcription
        if wanted is None:
            return self._own_transcriber()
        usable = transcribers(self._session)
        if wanted.model in usable and not self._session.policy.is_gateway:  # whose caller may have only the alias
            return wanted.model
        own = self._own_transcriber()
        return own or (self._session.model if config.type == "transcription" else next(iter(usable), None))

    async def _report(
        self,
        item_id: str,
        index: int,
        utterance: Utterance,
        config: SessionConfig,
        refusal: ServingError | None,
        earlier: list[asyncio.Task[None]],
    ) -> None:
        work = self._works.get(utterance)
        status = CLIENT_LEFT
        error: ServingError | None = refusal or ServingError(400, "No model here transcribes.", code="model_not_found")
        try:
            if earlier:
                await asyncio.wait(earlier)
            if work:
                error = await work.task
                status = error.status if error else 200
        finally:
            self._works.pop(utterance, None)
            if work:
                work.count(status)
        if config.audio.input.transcription is None:
            return
        place = {"item_id": item_id, "content_index": index}
        if error or work is None:
            self._outbox.emit(f"{_EVENT}.failed", **place, error=error and error_object(error))
            return
        if utterance.transcript:
            self._outbox.emit(f"{_EVENT}.delta", **place, delta=utterance.transcript)
        usage = {"type": "duration", "seconds": work.context.usage.audio_seconds}
        self._outbox.emit(f"{_EVENT}.completed", **place, transcript=utterance.transcript, usage=usage)
