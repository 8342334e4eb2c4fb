"""From what a user sent to the token ids that a model is given."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from quartet_server.gateway import pools
from quartet_server.gateway.memory import MemoryAccount
from quartet_server.gateway.text.conversation import (
    ChatMessage,
    Conversation,
    PastCall,
    Recording,
    Text,
    ToolDefinition,
    Video,
)
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.gateway.text.template import ChatTemplate
from quartet_server.gateway.text.token_cost import ID_BYTES, LONG_CHARACTERS, measured_size, presumed_size
from quartet_server.gateway.text.tool_parser import MISTRAL, MISTRAL_NAMED, short_id
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import TranscriptionCard
from quartet_server.wire.modalities import MODALITIES, MediaKind

_MAX_NESTING = 200  # well within Python's limit on recursion


async def make_prompt(
    memory: MemoryAccount, model: ServedModel, texts: Sequence[str], param: str, tokenize: Callable[[], list[int]]
) -> list[int]:
    """Calls `tokenize`, which makes a prompt of `texts`, on a thread and within the request's memory.

    A long text is counted in slices first, so that one that is far too long is refused from its beginning alone.
    """
    size = presumed_size(texts)
    characters = size.characters
    if characters > LONG_CHARACTERS:
        most_tokens = 2 * model.card.context
        size = await pools.prompts.run(characters, measured_size, model.tokenizer, texts, most_tokens, memory.most)
        if size.tokens > most_tokens:
            raise _too_long(model, f"about {size.tokens * characters // size.characters}", param)
    async with memory.borrowing(size.tokenizing_bytes, "Tokenising the prompt", param):
        ids = await pools.prompts.run(characters, tokenize)
    memory.charge(len(ids) * ID_BYTES, "The prompt's tokens", param)
    return ids


def check_media_rows(model: ServedModel, rows: int, param: str) -> None:
    """Refuses media that are far too long for the context, before their placeholders are tokenised."""
    if rows > 2 * model.card.context:
        raise _too_long(model, f"over {rows}", param)


def shown_texts(conversation: Conversation) -> list[str]:
    """Returns every text of a conversation that a template may show."""
    tools = [msgspec.json.encode(tool).decode() for tool in conversation.tools.shown]
    return tools + [text for message in conversation.messages for text in _texts(message)]


def chat_prompt(
    model: ServedModel,
    conversation: Conversation,
    placeholders: Sequence[tuple[MediaKind, str]] = (),
    transcripts: Sequence[str] | None = None,
) -> list[int]:
    """Renders a conversation with the model's chat template, and tokenises it.

    The template writes one token for each file, which is then replaced with the placeholder that the file's encoder
    gave. The recordings have either placeholders or `transcripts`, which the template is shown as text.
    """
    card = model.card
    param = conversation.field_names.messages
    template = template_for(model, conversation)
    template_input = _TemplateInput(model, transcripts, param)
    tools = [template_input.tool(tool) for tool in conversation.tools.shown]
    messages = [template_input.message(message) for message in conversation.messages]
    text = template.render(messages, tools, param)
    text = _with_placeholders(text, card.media_tokens, placeholders, param)
    pools.stop_if_abandoned()
    ids = model.tokenizer.encode(text)
    if card.first_token is not None and ids[:1] != [card.first_token]:
        ids.insert(0, card.first_token)
    _check_length(model, ids, param)
    return ids


def template_for(model: ServedModel, conversation: Conversation) -> ChatTemplate:
    """Returns the template for a conversation, or raises a 400 if the model has none that can show all of it.

    The check is needed because most templates that know nothing of tools leave them out without a word.
    """
    has_tools = bool(conversation.tools.shown)
    has_calls = any(message.tool_calls for message in conversation.messages)
    has_results = any(message.role == "tool" for message in conversation.messages)
    template = model.tool_template if has_tools or has_calls or has_results else model.template
    if template is model.template and conversation.media(Video):
        template = model.video_template or template
    if template is None:
        raise ServingError(400, f'Model "{model.name}" has no chat template. Give it a chatTemplate.', param="model")
    if has_tools and not model.tool_support.shows_tools:
        raise _cannot_show(model, "tools", conversation.field_names.tools)
    if (has_calls and not model.tool_support.shows_calls) or (has_results and not model.tool_support.shows_results):
        raise _cannot_show(model, "tool calls and their results", conversation.field_names.messages)
    return template


def raw_prompt(model: ServedModel, prompt: str | list[int], allow_special_tokens: bool, param: str) -> list[int]:
    """Returns the ids of a prompt that has no template. A text gets the tokens that the tokenizer puts around one."""
    if isinstance(prompt, str):
        tokenizer = model.tokenizer
        text = prompt if allow_special_tokens else tokenizer.quote(prompt)
        prompt, _ = tokenizer.add_special_tokens(tokenizer.encoding(text))
    _check_length(model, prompt, param)
    return prompt


def transcription_prompt(
    model: ServedModel, card: TranscriptionCard, language: str | None, hint: str
) -> tuple[list[int], int | None]:
    """Returns Whisper's prompt, and the token of the language if one is given and has a token."""
    language_token = None if language is None else _language_token(model, card, language)
    hint = hint.strip()
    if not hint:
        return [card.start_token], language_token
    if card.previous_token is None:
        raise ServingError(400, f'Model "{model.name}" takes no `prompt`.', param="prompt")
    room = model.card.context // 2 - 1  # Whisper was trained with at most this much of the text before a window
    hint_ids = model.tokenizer.encode_words(" " + hint[-LONG_CHARACTERS:])
    return [card.previous_token, *hint_ids[-room:], card.start_token], language_token


def _language_token(model: ServedModel, card: TranscriptionCard, language: str) -> int | None:
    code = language.strip().lower().replace("_", "-").partition("-")[0]  # browsers say en-US
    known = card.languages or ["en"]
    if code not in known:
        message = f'Model "{model.name}" takes these ISO 639-1 codes as `language`: {", ".join(sorted(known))}.'
        raise ServingError(400, message, code="unsupported_language", param="language")
    return card.languages.get(code)


class _TemplateInput:
    """Puts messages and tools in the form that transformers gives a chat template, with every text quoted."""

    def __init__(self, model: ServedModel, transcripts: Sequence[str] | None, param: str) -> None:
        self._model = model
        self._quote = model.tokenizer.quote
        self._transcripts = None if transcripts is None else iter(transcripts)
        self._param = param

    def tool(self, tool: ToolDefinition) -> Any:
        fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        function = {key: value for key, value in fields.items() if value is not None}
        return self._quoted({"type": "function", "function": function}, depth=1)

    def message(self, message: ChatMessage) -> dict[str, Any]:
        """Converts one message. Messages must come in order, since each recording takes the next transcript."""
        parts = []
        for part in message.parts:
            if isinstance(part, Text):
                parts.append({"type": "text", "text": self._quote(part.text)})
            elif not isinstance(part, Recording):
                parts.append({"type": part.KIND})
            elif self._transcripts is not None:
                parts.append({"type": "text", "text": self._quote(next(self._transcripts))})
            else:
                parts.append({"type": self._model.card.audio_part})
        optional = {
            "name": message.name,
            "tool_calls": [self._call(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id and self._call_id(message.tool_call_id),
        }
        return {
            "role": message.role,
            "content": parts if self._model.takes_parts else "\n".join(map(self._as_text, parts)),
            **self._quoted({key: value for key, value in optional.items() if value}),
        }

    def _as_text(self, part: dict[str, str]) -> str:
        card = self._model.card
        if part["type"] == "text":
            return part["text"]
        return {"image": card.image_token, "video": card.video_token}.get(part["type"], card.audio_token) or ""

    def _call(self, call: PastCall) -> dict[str, Any]:
        function = {"name": call.name, "arguments": _argument_values(call)}
        return {"id": self._call_id(call.id), "type": "function", "function": function}

    def _call_id(self, call_id: str) -> str:
        return short_id(call_id) if self._model.tool_support.call_format in (MISTRAL, MISTRAL_NAMED) else call_id

    def _quoted(self, value: Any, depth: int = 0) -> Any:
        """Returns a JSON value with every text in it quoted."""
        if depth > _MAX_NESTING:
            message = f"A tool call's arguments are nested more than {_MAX_NESTING} levels deep."
            raise ServingError(400, message, param=self._param)
        if isinstance(value, dict):
            return {self._quote(key): self._quoted(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self._quoted(item, depth + 1) for item in value]
        return self._quote(value) if isinstance(value, str) else value


def _argument_values(call: PastCall) -> object:
    """Returns the object that templates take. What a model once wrote wrongly is shown as the text that it was."""
    if not isinstance(call.arguments, str):
        return call.arguments
    try:
        return msgspec.json.decode(call.arguments or "{}")
    except (ValueError, RecursionError):
        return call.arguments


def _texts(message: ChatMessage) -> Iterator[str]:
    """Yields every text of a message that a template may show."""
    yield from (part.text for part in message.parts if isinstance(part, Text))
    yield from filter(None, (message.name, message.tool_call_id))
    for call in message.tool_calls:
        yield call.id
        yield call.name
        yield call.arguments if isinstance(call.arguments, str) else msgspec.json.encode(call.arguments).decode()


def _with_placeholders(
    text: str, tokens: Mapping[MediaKind, str], placeholders: Sequence[tuple[MediaKind, str]], param: str
) -> str:
    """Replaces each media token with the next placeholder of its kind. A placeholder may hold any such token."""
    by_token = {}
    for kind, token in tokens.items():
        own = [placeholder for own_kind, placeholder in placeholders if own_kind == kind]
        if text.count(token) != len(own):
            shown = f"{text.count(token)} {MODALITIES[kind].files}"
            message = f"The model's chat template shows {shown} for the {len(own)} in these messages."
            raise ServingError(400, message, param=param)
        by_token[token] = iter(own)
    if not placeholders:
        return text
    return re.sub("|".join(map(re.escape, by_token)), lambda match: next(by_token[match[0]]), text)


def _check_length(model: ServedModel, ids: list[int], param: str) -> None:
    """Refuses a prompt that is empty, or that leaves no room for one token of an answer."""
    if len(ids) >= model.card.context:
        raise _too_long(model, str(len(ids)), param)
    if not ids:
        raise ServingError(400, f"An empty prompt comes of the {param}.", param=param)


def _too_long(model: ServedModel, tokens: str, param: str) -> ServingError:
    message = (
        f'The prompt has {tokens} tokens, and the context of model "{model.name}" holds {model.card.context}, '
        f"the answer included. Shorten the {param}."
    )
    return ServingError(400, message, code="context_length_exceeded", param=param)


def _cannot_show(model: ServedModel, what: str, param: str) -> ServingError:
    message = f'The chat template of model "{model.name}" cannot show {what}. Give it a chatTemplate that can.'
    return ServingError(400, message, code="unsupported_parameter", param=param)
