"""A chat's answer, spoken sentence by sentence while the rest is still being written."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing

from quartet_server.gateway import pools
from quartet_server.gateway.concurrency import side_by_side
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.pipelines.events import AudioDelta, ChoiceStream, Finish, SpokenText, TextDelta
from quartet_server.gateway.pipelines.sentences import SentenceSplitter, speakable
from quartet_server.gateway.pipelines.speech import Speaker, SpeechUsage
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.text.conversation import Conversation, SpeechOutput, VoiceChoice
from quartet_server.gateway.text.served_model import WrongTaskError
from quartet_server.wire.errors import ServingError

LEAD_SECONDS = 3
"""A live answer's next utterance is to be ready so long before it is played. Making it sooner would keep other
conversations' first words waiting, for sound that an interruption may waste."""


async def speaker_for(
    dispatcher: Dispatcher, context: RequestContext, conversation: Conversation, voice: VoiceChoice
) -> Speaker:
    """Returns the speaker that the chat model's `speakWith` names, or raises a 400 if it names none."""
    message = f'Model "{conversation.model}" gives no audio. Set its speakWith to the name of a model that speaks.'
    gives_no_audio = ServingError(400, message, code="unsupported_parameter", param=conversation.field_names.speech)
    speech_model = dispatcher.catalog.settings(conversation.model).speak_with
    if speech_model is None:
        raise gives_no_audio
    try:
        return await Speaker.of(dispatcher, context, speech_model, voice)
    except WrongTaskError:
        raise gives_no_audio from None


async def spoken(written: ChoiceStream, speaker: Speaker, output: SpeechOutput, seed: int) -> ChoiceStream:
    """Adds `AudioDelta`s to a choice's events. Its `Finish` is held back until the last sentence has been spoken."""
    sentences: asyncio.Queue[str | None] = asyncio.Queue()  # None ends them
    usage = SpeechUsage()
    finish: Finish | None = None
    begun: list[str] = []  # the sentences that have gone to the speaker since its last sound
    plays_until = 0.0

    async def write() -> ChoiceStream:
        nonlocal finish
        splitter = SentenceSplitter(from_first_clause=output.is_live)
        async with aclosing(written):
            async for events in written:
                complete = splitter.cut("".join(event.text for event in events if isinstance(event, TextDelta)))
                if isinstance(events[-1], Finish):
                    finish = events[-1]
                    events.pop()
                    complete.append(splitter.held)
                for sentence in complete:
                    sentences.put_nowait(sentence)
                yield events
        sentences.put_nowait(None)

    async def utterances() -> AsyncIterator[str]:
        seconds_per_character = 0.0  # to make the last utterance
        while (sentence := await sentences.get()) is not None:
            begun.append(sentence)
            for utterance in await pools.prompts.run(len(sentence), speaker.utterances, speakable([sentence])):
                start = plays_until - LEAD_SECONDS - seconds_per_character * len(utterance)
                await asyncio.sleep(start - time.monotonic())
                started = time.monotonic()
                yield utterance
                seconds_per_character = (time.monotonic() - started) / len(utterance)

    async def speak() -> ChoiceStream:
        nonlocal plays_until
        sound = speaker.say(utterances(), output.file_format, seed, usage, output.speed, output.whole_file)
        async with aclosing(sound):
            async for data in sound:
                if output.live_bytes_per_second:
                    plays_until = max(plays_until, time.monotonic()) + len(data) / output.live_bytes_per_second
                text = "".join(begun)
                begun.clear()
                yield [SpokenText(text), AudioDelta(data)] if text and output.is_live else [AudioDelta(data)]

    async with side_by_side([write(), speak()]) as batches:
        async for _, events in batches:
            yield events
    assert finish is not None
    yield [Finish(finish.reason, speech_capped=usage.capped)]
