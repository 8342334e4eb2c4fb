"""From a conversation to its answer: encode the media, make the prompt, read the tool calls out, and speak the text."""

from dataclasses import replace
from functools import partial

from quartet_server.contract.roles import Role
from quartet_server.gateway import pools
from quartet_server.gateway.concurrency import task_group
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.pipelines.answer import Answer
from quartet_server.gateway.pipelines.choices import Choices, PreparedPrompt, text_generation
from quartet_server.gateway.pipelines.decoding import Decoding
from quartet_server.gateway.pipelines.encoding import encode_requests
from quartet_server.gateway.pipelines.spoken_answers import speaker_for, spoken
from quartet_server.gateway.pipelines.transcription import Transcription, TranscriptOptions
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.failover import GenerationPlan, with_retries
from quartet_server.gateway.routing.media import PromptMedia
from quartet_server.gateway.routing.stages import request_stages
from quartet_server.gateway.sampling import derived_seed
from quartet_server.gateway.text.conversation import Conversation, Recording
from quartet_server.gateway.text.defaults import with_template_defaults
from quartet_server.gateway.text.forms.description import PLAIN_CALLS, AnswerForm
from quartet_server.gateway.text.grammars import Grammar, grammar_of
from quartet_server.gateway.text.prompts import (
    ChatPrompt,
    chat_prompt,
    check_media_rows,
    make_prompt,
    shown_texts,
    template_for,
)
from quartet_server.gateway.text.schema_check import check_schemas
from quartet_server.gateway.text.served_model import ServedModel, WrongTaskError
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Prepared
from quartet_server.wire.modalities import MODALITIES, MediaKind


async def answer_chat(dispatcher: Dispatcher, context: RequestContext, conversation: Conversation) -> Answer:
    """Sets up the answer to a conversation. This is where every chat dialect comes in."""
    options = conversation.options
    chat = _Chat(dispatcher, context, conversation)
    choices = Choices(dispatcher, context, conversation.model, options, chat)
    streams = [choices.stream(index) for index in range(options.choices)]
    if conversation.speech:
        speaker = await speaker_for(dispatcher, context, conversation, conversation.speech.voice)
        streams = [
            spoken(stream, speaker, conversation.speech, derived_seed(options.sampling.seed, index))
            for index, stream in enumerate(streams)
        ]
    return Answer(dispatcher.metrics, context, conversation.model, [choices], streams)


async def prompt_of(dispatcher: Dispatcher, context: RequestContext, conversation: Conversation) -> list[int]:
    """Returns the tokens of a conversation's prompt, those of its media included, however many they are."""
    conversation = replace(conversation, options=conversation.options.for_counting())

    async def attempt() -> list[int]:
        plan = (await _Chat(dispatcher, context, conversation).prepare(None)).plan
        await plan.media.end_leases()
        return plan.generation.prompt

    return await with_retries(dispatcher, conversation.model, attempt)


class _Chat:
    """Makes a conversation's prompt and grammar, and says how its answers are to be read."""

    def __init__(self, dispatcher: Dispatcher, context: RequestContext, conversation: Conversation) -> None:
        self._dispatcher = dispatcher
        self._context = context
        self._settings = dispatcher.catalog.settings(conversation.model)
        self._conversation = with_template_defaults(conversation, self._settings.defaults)
        # Recordings go either to another model, which transcribes them, or to this model's own audio encoder.
        transcribes = bool(self._settings.transcribe_with)
        self._transcribed_recordings = conversation.media(Recording) if transcribes else []
        self._encoded_files = [file for file in conversation.files if not (transcribes and isinstance(file, Recording))]
        self._transcripts: dict[int, str] = {}
        """The transcripts by their recordings' numbers. They are kept if the prompt has to be made again."""

    async def prepare(self, model: ServedModel | None) -> PreparedPrompt:
        """Makes the prompt as soon as the encoders have read the files, so that a bad one is refused early."""
        dispatcher = self._dispatcher
        conversation = self._conversation
        files = self._encoded_files
        stages = request_stages("chat", (file.KIND for file in files))

        # These stages are woken from zero pods, but not waited for here. Decode can stand in for prefill. The audio
        # stage serves the `transcribeWith` or `speakWith` model, whose own calls wait for it.
        wake = [Role.PREFILL]
        if self._transcribed_recordings or conversation.speech:
            wake.append(Role.AUDIO)
        dispatcher.wake(*wake)

        model = model or await dispatcher.catalog.model(conversation.model, stages)
        self._check_abilities(model)
        if conversation.tools.shown or conversation.response_schema is not None or conversation.pattern:
            form, grammar = await pools.grammars.run(conversation.schema_size, self._choose_form, model)
        else:
            form, grammar = model.form, None
        if grammar:
            await check_schemas(grammar, self._context.memory)

        use_cache = conversation.options.use_cache
        param = conversation.field_names.messages
        requests = [
            request
            for file in files
            for request in encode_requests(dispatcher, self._context, model, file, use_cache, param)
        ]
        has_media = bool(files or self._transcribed_recordings)
        media = PromptMedia(dispatcher, self._context, model, requests, warm_decoder=has_media)
        try:
            replies = await self._read_media(media) if has_media else []
            check_media_rows(model, sum(ref.rows for reply in replies for ref in reply.media), param)
            placeholders = [
                (request.kind, reply.placeholder)
                for request, reply in zip(requests, replies, strict=True)
                if not (request.video and request.video.share)
            ]
            prompt = await self._render(model, placeholders)
        except BaseException:  # otherwise the leases pass to failover, with the plan
            await media.end_leases()
            raise
        thought = form.thought if prompt.may_think else None
        grammar_text = grammar.text(thought, prompt.is_thinking) if grammar else None
        generation = text_generation(model, self._settings.defaults, prompt.ids, conversation.options, grammar_text)
        is_continued = conversation.continues_last_message
        decoding = Decoding(form, conversation.tools, prompt.is_thinking, conversation.reasoning.budget, is_continued)
        return PreparedPrompt(GenerationPlan(model, generation, media, chosen_for=stages, wake=wake), decoding)

    def _check_abilities(self, model: ServedModel) -> None:
        model.require_task("chat")
        for kind in (file.KIND for file in self._encoded_files if file.KIND not in model.card.media_tokens):
            if kind == "audio":
                raise self._takes_no_audio()
            param = self._conversation.field_names.messages
            raise ServingError(400, f'Model "{model.name}" takes no {MODALITIES[kind].name}.', param=param)

    def _choose_form(self, model: ServedModel) -> tuple[AnswerForm, Grammar | None]:
        """Settles how the model is to write its answers, and returns that with their grammar."""
        conversation = self._conversation
        template_for(model, conversation)  # what the template cannot show is refused before any media is encoded
        form = model.form
        if conversation.tools.shown and form.calls is None:
            if not conversation.tools.required:
                names = conversation.field_names
                message = (
                    f'The tool calls of model "{model.name}" cannot be read. Force one with `{names.tool_choice}`, or '
                    "give it a chatTemplate that writes their arguments as JSON, in tags or as Python does."
                )
                raise ServingError(400, message, code="unsupported_parameter", param=names.tools)
            form = replace(form, calls=PLAIN_CALLS)
        return form, grammar_of(conversation, form, model.tokenizer)

    async def _read_media(self, media: PromptMedia) -> list[Prepared]:
        """Gets the encoders' first replies and the missing transcripts, all at once. Returns the replies."""
        async with task_group() as group:
            opening = group.create_task(media.open())
            for number in range(len(self._transcribed_recordings)):
                if number not in self._transcripts:
                    group.create_task(self._transcribe(number))
        return opening.result()

    async def _render(self, model: ServedModel, placeholders: list[tuple[MediaKind, str]]) -> ChatPrompt:
        conversation = self._conversation
        transcripts = [text for _, text in sorted(self._transcripts.items())]
        tokenize = partial(chat_prompt, model, conversation, placeholders, transcripts or None)
        texts = shown_texts(conversation) + transcripts
        param = conversation.field_names.messages
        must_fit = conversation.options.prompt_tokens is None
        return await make_prompt(self._context.memory, model, texts, param, tokenize, must_fit)

    async def _transcribe(self, number: int) -> None:
        transcriber = self._settings.transcribe_with
        if transcriber is None or transcriber not in self._dispatcher.catalog.names:
            raise self._takes_no_audio()
        options = TranscriptOptions(self._context.limits.audio_seconds, use_cache=self._conversation.options.use_cache)
        recording = self._transcribed_recordings[number]
        transcription = Transcription(self._dispatcher, self._context, transcriber, recording.data, options)
        try:
            self._transcripts[number] = await transcription.text()
        except WrongTaskError as error:
            raise self._takes_no_audio() from error

    def _takes_no_audio(self) -> ServingError:
        message = f'Model "{self._settings.name}" takes no audio. Set its transcribeWith to the name of a speech model.'
        return ServingError(400, message, param=self._conversation.field_names.messages)
