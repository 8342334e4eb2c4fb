"""From a chat request to its answers: encode the media, make the prompt, and read the tool calls out of the text."""

import asyncio
from contextlib import AsyncExitStack, aclosing

from quartet_server.contract.roles import Role
from quartet_server.gateway.concurrency import task_group, together
from quartet_server.gateway.openai.chat_messages import AudioPart, ImagePart, MediaPart
from quartet_server.gateway.openai.chat_request import ChatRequest
from quartet_server.gateway.pipelines.choices import Choices, Pieces
from quartet_server.gateway.pipelines.encoding import encode_request
from quartet_server.gateway.pipelines.transcription import Options, Transcription
from quartet_server.gateway.routing.dispatch import Dispatcher, Encoding
from quartet_server.gateway.text.grammars import grammar_of
from quartet_server.gateway.text.prompts import ServedModel, chat_prompt, require_task, template_for
from quartet_server.gateway.text.tool_parser import PLAIN, CallReader
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Generation


class Chat:
    """Each draft has the media encoded anew, which the encoders' caches make cheap. Transcripts are made once."""

    _prompt: list[int]

    def __init__(self, dispatcher: Dispatcher, request: ChatRequest) -> None:
        self._dispatcher = dispatcher
        self._request = request
        self._settings = dispatcher.catalog.settings(request.model)
        self._images, recordings = request.parts(ImagePart), request.parts(AudioPart)
        self._spoken, self._sounds = (recordings, []) if self._settings.transcribe_with else ([], recordings)
        self._transcripts: dict[int, str] = {}
        self._tools = request.tools if request.functions else []  # those that it may not call would only tempt it
        self._form = PLAIN
        self._grammar: str | None = None
        self.choices = Choices(dispatcher, request, self._draft)

    def pieces(self, index: int) -> Pieces:
        pieces = self.choices.pieces(index)
        return self._with_calls(pieces) if self._tools else pieces

    async def _with_calls(self, pieces: Pieces) -> Pieces:
        reader, request = None, self._request
        async with aclosing(pieces):
            async for piece in pieces:
                reader = reader or CallReader(self._form, [function.name for function in request.functions])
                piece.text, piece.calls = reader.push(piece.text)
                if request.one_call and piece.calls:
                    piece.calls, piece.finish = piece.calls[:1], "tool_calls"
                    break
                if piece.finish:
                    piece.text += reader.rest()
                    piece.finish = "tool_calls" if reader.count and piece.finish == "stop" else piece.finish
                    break
                yield piece
        yield piece

    async def _draft(self, begun: ServedModel | None, leases: AsyncExitStack) -> tuple[ServedModel, Generation]:
        request, dispatcher = self._request, self._dispatcher
        stages = [stage for stage, parts in ((Role.VISUAL, self._images), (Role.AUDIO, self._sounds)) if parts]
        dispatcher.expect_prompt()
        if self._spoken or "audio" in request.modalities:
            dispatcher.expect_sound()
        model = begun or await dispatcher.catalog.model(request.model, [*stages, Role.DECODE])
        self._check_abilities(model)
        if not begun and (self._tools or request.response_format.wanted is not None):
            await asyncio.to_thread(self._plan_format, model)
        if stages or self._spoken:
            leases.enter_context(dispatcher.warming(model))

        async def encode(part: MediaPart) -> Encoding:
            file = encode_request(dispatcher, model, part, not request.disable_prompt_cache)
            return await leases.enter_async_context(dispatcher.encode(model, file))

        files: list[MediaPart] = [*self._images, *self._sounds]
        async with task_group() as group:
            tasks = [group.create_task(encode(part)) for part in files]
            for index in set(range(len(self._spoken))) - self._transcripts.keys():
                group.create_task(self._transcribe(index))
        encodings = [task.result() for task in tasks]
        if not begun:  # a template may show the time
            texts, images = [encoding.prepared.placeholder for encoding in encodings], len(self._images)
            transcripts = [text for _, text in sorted(self._transcripts.items())] if self._spoken else None
            self._prompt = await asyncio.to_thread(
                chat_prompt, model, request.messages, texts[:images], transcripts, texts[images:], self._tools
            )
        await together(encoding.done() for encoding in encodings)
        return model, Generation(
            model=model.name,
            fingerprint=model.card.fingerprint,
            prompt=self._prompt,
            max_tokens=request.token_limit(room=model.card.context - len(self._prompt)),
            sampling=request.sampling,
            media=[ref for encoding in encodings for ref in encoding.media],
            ignore_eos=request.ignore_eos,
            top_logprobs=request.top_logprobs if request.logprobs else None,
            cache=not request.disable_prompt_cache,
            grammar=self._grammar,
        )

    def _plan_format(self, model: ServedModel) -> None:
        request = self._request
        template_for(model, request.messages, self._tools)
        if self._tools:
            if model.tool_support.form is None and not request.tool_choice.forced:
                message = (
                    f'The tool calls of model "{model.name}" cannot be read. Force one with `tool_choice`, or give it '
                    "a chatTemplate that writes them as Qwen, Llama 3 or Mistral do."
                )
                raise ServingError(400, message, code="unsupported_parameter", param="tools")
            self._form = model.tool_support.form or PLAIN
            tokens = {model.vocabulary.added_token(marker): marker for marker in self._form.markers}
            self.choices.markers = {token: marker for token, marker in tokens.items() if token is not None}
        self._grammar = grammar_of(request, self._form, model.vocabulary)

    def _check_abilities(self, model: ServedModel) -> None:
        require_task(model, "chat")
        if self._images and model.card.image_token is None:
            raise ServingError(400, f'Model "{model.name}" takes no images.', param="messages")
        if self._sounds and model.card.audio_token is None:
            raise self._deaf()

    async def _transcribe(self, index: int) -> None:
        name, data = self._settings.transcribe_with, self._spoken[index].file
        if name is None or name not in self._dispatcher.catalog.names:
            raise self._deaf()
        options = Options(self._dispatcher.limits.audio_seconds, cache=not self._request.disable_prompt_cache)
        try:
            self._transcripts[index] = await Transcription(self._dispatcher, name, data, options).text()
        except ServingError as error:
            if error.code == "wrong_task":
                raise self._deaf() from error
            raise

    def _deaf(self) -> ServingError:
        message = f'Model "{self._settings.name}" takes no audio. Set its transcribeWith to the name of a speech model.'
        return ServingError(400, message, param="messages")
