"""From what a user sent to the token ids that a model is given."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self
from weakref import WeakValueDictionary

import jinja2
import msgspec
from msgspec.structs import replace

from quartet_server.contract.settings import Task
from quartet_server.gateway.openai.chat_messages import AudioPart, Message, TextPart
from quartet_server.gateway.openai.tool_request import Tool
from quartet_server.gateway.text.template import ChatTemplate
from quartet_server.gateway.text.tokenizer import ChatTokenizer
from quartet_server.gateway.text.tool_detection import ToolSupport
from quartet_server.gateway.text.tool_parser import MISTRAL, MISTRAL_NAMED, short_id
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Card, TranscriptionCard

_SLICE = 1 << 16
_DEEPEST = 200
_ROUTES: dict[Task, str] = {
    "chat": "/v1/chat/completions",
    "transcribe": "/v1/audio/transcriptions",
    "speak": "/v1/audio/speech",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/v1/classify",
}

_vocabularies: WeakValueDictionary[object, ChatTokenizer] = WeakValueDictionary()
_building = threading.Lock()  # one at a time, since each takes three times its own size meanwhile


@dataclass(frozen=True)
class ServedModel:
    """One version of a model's weights, as the gateway needs it."""

    name: str
    card: Card
    _vocabulary: ChatTokenizer | None
    template: ChatTemplate | None
    tool_template: ChatTemplate | None

    @property
    def vocabulary(self) -> ChatTokenizer:
        assert self._vocabulary is not None, "A Piper voice has none."
        return self._vocabulary

    @cached_property
    def tool_support(self) -> ToolSupport:
        if self.tool_template is None:
            return ToolSupport(False, False, False, None)
        return ToolSupport.of(self.tool_template, in_parts=bool(self.card.image_token or self.card.audio_token))

    @classmethod
    def of(cls, name: str, card: Card, chat_template: str | None = None) -> Self:
        source = chat_template or card.chat_template
        try:
            template = ChatTemplate(source, card.special_tokens) if source else None
            own = card.tool_template and not chat_template and ChatTemplate(card.tool_template, card.special_tokens)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"Line {error.lineno} of its chatTemplate is wrong: {error.message}") from error
        return cls(
            name, replace(card, tokenizer=""), _vocabulary(card) if card.tokenizer else None, template, own or template
        )


def _vocabulary(card: Card) -> ChatTokenizer:
    """The models of a family share one, which is most of what the gateway keeps for each."""
    marks = (card.image_token, card.audio_token, *((card.scoring and card.scoring.label_marks) or ()))
    key = hashlib.sha256(card.tokenizer.encode()).digest(), marks
    with _building:
        vocabulary = _vocabularies[key] = _vocabularies.get(key) or ChatTokenizer(card.tokenizer, *marks)
    return vocabulary


def require_task(model: ServedModel, task: Task) -> None:
    if model.card.task != task:
        message = f'Model "{model.name}" does not {task}. Its route is {_ROUTES[model.card.task]}.'
        raise ServingError(400, message, code="wrong_task", param="model")


def chat_prompt(
    model: ServedModel,
    messages: Sequence[Message],
    images: Sequence[str] = (),
    transcripts: Sequence[str] | None = None,
    sounds: Sequence[str] = (),
    tools: Sequence[Tool] = (),
) -> list[int]:
    """`images` are the placeholders of the messages' images, in order. Their recordings have either kind of text."""
    template = template_for(model, messages, tools)
    _refuse_what_is_far_too_long(model, [text for message in messages for text in _texts(message)])
    heard = None if transcripts is None else iter(transcripts)
    shown_tools = _quoted(model.vocabulary, [tool.shown for tool in tools])
    text = template.render([_shown(model, message, heard) for message in messages], shown_tools)
    text = _expanded(text, model.card.image_token, images, "images")
    ids = model.vocabulary.encode(_expanded(text, model.card.audio_token, sounds, "recordings"))
    if model.card.first_token is not None and ids[:1] != [model.card.first_token]:
        ids.insert(0, model.card.first_token)
    return _fitting(model, ids, "messages")


def template_for(model: ServedModel, messages: Sequence[Message], tools: Sequence[Tool]) -> ChatTemplate:
    """Most templates that know nothing of tools leave them out without a word."""
    calls, results = any(it.tool_calls for it in messages), any(it.role == "tool" for it in messages)
    if (template := model.tool_template if tools or calls or results else model.template) is None:
        raise ServingError(400, f'Model "{model.name}" has no chat template. Give it a chatTemplate.', param="model")
    if tools and not model.tool_support.shows_tools:
        what, param = "tools", "tools"
    elif (calls and not model.tool_support.shows_calls) or (results and not model.tool_support.shows_results):
        what, param = "tool calls and their results", "messages"
    else:
        return template
    message = f'The chat template of model "{model.name}" cannot show {what}. Give it a chatTemplate that can.'
    raise ServingError(400, message, code="unsupported_parameter", param=param)


def raw_prompt(model: ServedModel, prompt: str | list[int], special: bool) -> list[int]:
    """A text gets what the tokenizer puts around one. With `special`, it may spell control tokens."""
    if isinstance(prompt, str):
        vocabulary = model.vocabulary
        _refuse_what_is_far_too_long(model, [prompt], "prompt")
        prompt, _ = vocabulary.framed(vocabulary.side(prompt if special else vocabulary.quote(prompt)))
    return _fitting(model, prompt, "prompt")


def _fitting(model: ServedModel, ids: list[int], param: str) -> list[int]:
    if len(ids) >= model.card.context:
        raise _too_long(model, str(len(ids)), param)
    if not ids:
        raise ServingError(400, f"An empty prompt comes of the {param}.", param=param)
    return ids


def speech_prompt(
    model: ServedModel, speech: TranscriptionCard, language: str | None, hint: str
) -> tuple[list[int], int | None]:
    """With the language's token, if it has one."""
    prompt, token = [speech.start_token], None
    if language is not None:
        code = language.strip().lower().replace("_", "-").partition("-")[0]  # browsers say en-US
        if code not in (known := speech.languages or ["en"]):
            message = f'Model "{model.name}" takes these ISO 639-1 codes as `language`: {", ".join(sorted(known))}.'
            raise ServingError(400, message, code="unsupported_language", param="language")
        token = speech.languages.get(code)
    if not (hint := hint.strip()):
        return prompt, token
    if speech.previous_token is None:
        raise ServingError(400, f'Model "{model.name}" takes no `prompt`.', param="prompt")
    room = model.card.context // 2 - 1  # Whisper was trained with at most this much of the text before a window
    return [speech.previous_token, *model.vocabulary.encode_words(" " + hint[-_SLICE:])[-room:], *prompt], token


def _shown(model: ServedModel, message: Message, transcripts: Iterator[str] | None) -> dict[str, Any]:
    quote, card = model.vocabulary.quote, model.card
    parts = []
    for part in message.parts:
        if isinstance(part, TextPart):
            parts.append({"type": "text", "text": quote(part.text)})
        elif isinstance(part, AudioPart):
            parts.append(
                {"type": "text", "text": quote(next(transcripts))} if transcripts else {"type": card.audio_part}
            )
        else:
            parts.append({"type": "image"})
    calls = [
        {
            "id": _call_id(model, it.id),
            "type": it.type,
            "function": {"name": it.function.name, "arguments": it.function.values},
        }
        for it in message.tool_calls
    ]
    answered = message.tool_call_id and _call_id(model, message.tool_call_id)
    more = {"name": message.name, "tool_calls": calls, "tool_call_id": answered}
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": parts if card.image_token or card.audio_token else "\n".join(part["text"] for part in parts),
        **_quoted(model.vocabulary, {key: value for key, value in more.items() if value}),
    }


def _call_id(model: ServedModel, call_id: str) -> str:
    return short_id(call_id) if model.tool_support.form in (MISTRAL, MISTRAL_NAMED) else call_id


def _quoted(vocabulary: ChatTokenizer, value: Any, depth: int = 0) -> Any:
    """Every text in a JSON value."""
    if depth > _DEEPEST:
        raise ServingError(
            400, f"A tool call's arguments are nested more than {_DEEPEST} levels deep.", param="messages"
        )
    if isinstance(value, dict):
        return {vocabulary.quote(key): _quoted(vocabulary, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_quoted(vocabulary, item, depth + 1) for item in value]
    return vocabulary.quote(value) if isinstance(value, str) else value


def _texts(message: Message) -> Iterator[str]:
    yield from (part.text for part in message.parts if isinstance(part, TextPart))
    yield from filter(None, (message.name, message.tool_call_id))
    for call in message.tool_calls:
        arguments = call.function.arguments
        yield from (call.id, call.function.name)
        yield arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()


def _expanded(text: str, token: str | None, placeholders: Sequence[str], kind: str) -> str:
    first, *others = text.split(token) if token else [text]
    if len(others) != len(placeholders):
        message = f"The model's chat template shows {len(others)} {kind} for the {len(placeholders)} in these messages."
        raise ServingError(400, message, param="messages")
    return first + "".join(placeholder + after for placeholder, after in zip(placeholders, others, strict=True))


def _refuse_what_is_far_too_long(model: ServedModel, texts: Sequence[str], param: str = "messages") -> None:
    """Tokenising takes a hundred times a text's size in memory, so a long text is first counted in slices."""
    if (length := sum(map(len, texts))) <= _SLICE:
        return
    tokens = read = 0
    for piece in (text[start : start + _SLICE] for text in texts for start in range(0, len(text), _SLICE)):
        tokens += len(model.vocabulary.encode(piece))
        read += len(piece)
        if tokens > 2 * model.card.context:
            raise _too_long(model, f"about {tokens * length // read}", param)


def _too_long(model: ServedModel, tokens: str, param: str) -> ServingError:
    message = (
        f'The prompt has {tokens} tokens, and the context of model "{model.name}" holds {model.card.context}, '
        f"the answer included. Shorten the {param}."
    )
    return ServingError(400, message, code="context_length_exceeded", param=param)
