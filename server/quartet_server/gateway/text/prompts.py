"""From what a user sent to the token ids that a model is given."""

import re
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from quartet_server.gateway import pools
from quartet_server.gateway.memory import MemoryAccount
from quartet_server.gateway.text.conversation import (
    ChatMessage,
    Conversation,
    GenerationOptions,
    Text,
    Video,
)
from quartet_server.gateway.text.forms.phrases import text_of
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.gateway.text.system_messages import fit_system_messages
from quartet_server.gateway.text.template import ChatTemplate
from quartet_server.gateway.text.template_input import TemplateInput
from quartet_server.gateway.text.token_cost import ID_BYTES, LONG_CHARACTERS, measured_size, presumed_size
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import TranscriptionCard
from quartet_server.wire.modalities import MODALITIES, MediaKind

_END_MARK = f"{secrets.token_hex(12)} "


class ChatPrompt(NamedTuple):
    """A conversation's tokens, and where they leave the model."""

    ids: list[int]
    is_thinking: bool = False
    may_think: bool = False
    """It is thinking, or may begin its answer with a thought."""


PromptT = TypeVar("PromptT", list[int], ChatPrompt)


async def make_prompt(
    memory: MemoryAccount,
    model: ServedModel,
    texts: Sequence[str],
    param: str,
    tokenize: Callable[[], PromptT],
    must_fit: bool = True,
) -> PromptT:
    """Calls `tokenize`, which makes a prompt of `texts`, on a thread and within the request's memory.

    A long text is counted in slices first, so that one that is far too long is refused from its beginning alone.
    """
    size = presumed_size(texts)
    characters = size.characters
    if characters > LONG_CHARACTERS:
        most_tokens = 2 * model.card.context if must_fit else sys.maxsize
        size = await pools.prompts.run(characters, measured_size, model.tokenizer, texts, most_tokens, memory.most)
        if size.tokens > most_tokens:
            raise _too_long(model, f"about {size.tokens * characters // size.characters}", param)
    async with memory.borrowing(size.tokenizing_bytes, "Tokenising the prompt", param):
        prompt = await pools.prompts.run(characters, tokenize)
    memory.charge(
        len(prompt.ids if isinstance(prompt, ChatPrompt) else prompt) * ID_BYTES, "The prompt's tokens", param
    )
    return prompt


def check_media_rows(model: ServedModel, rows: int, param: str) -> None:
    """Refuses media that are far too long for the context, before their placeholders are tokenised."""
    if rows > 2 * model.card.context:
        raise _too_long(model, f"over {rows}", param)


def shown_texts(conversation: Conversation) -> list[str]:
    """Returns every text of a conversation that a template may show."""
    tools = [msgspec.json.encode(tool).decode() for tool in conversation.tools.shown]
    tools += [msgspec.json.encode(conversation.template_variables).decode()] * bool(conversation.template_variables)
    return tools + [text for message in conversation.messages for text in _texts(message)]


def chat_prompt(
    model: ServedModel,
    conversation: Conversation,
    placeholders: Sequence[tuple[MediaKind, str]] = (),
    transcripts: Sequence[str] | None = None,
) -> ChatPrompt:
    """Renders a conversation with the model's chat template, and tokenises it.

    The template writes one token for each file, which is then replaced with the placeholder that the file's encoder
    gave. The recordings have either placeholders or `transcripts`, which the template is shown as text.
    """
    card = model.card
    param = conversation.field_names.messages
    text = _rendered(model, conversation, transcripts)
    text = _with_placeholders(text, card.media_tokens, placeholders, param)
    pools.stop_if_abandoned()
    ids = model.tokenizer.encode(text)
    if card.first_token is not None and ids[:1] != [card.first_token]:
        ids.insert(0, card.first_token)
    kept_ids = fitted(model, ids, conversation.options, param)
    if placeholders and _loses_media(model, ids[: len(ids) - len(kept_ids)]):
        message = f"Truncating the prompt would cut into one of its files. Shorten the {param} instead."
        raise ServingError(400, message, code="context_length_exceeded", param=param)
    ids = kept_ids
    thought = model.form.thought
    if thought is None:
        return ChatPrompt(ids)
    is_thinking = thought.is_open_after(text, conversation.continues_last_message)
    has_answered = conversation.continues_last_message or thought.is_closed_after(text)
    may_think = is_thinking or not (has_answered or conversation.reasoning.enabled is False)
    return ChatPrompt(ids, is_thinking, may_think)


def _loses_media(model: ServedModel, cut_ids: list[int]) -> bool:
    media_ids = {model.tokenizer.added_token(token) for token in model.card.media_tokens.values()}
    return not media_ids.isdisjoint(cut_ids)


def _rendered(model: ServedModel, conversation: Conversation, transcripts: Sequence[str] | None) -> str:
    param = conversation.field_names.messages
    template = template_for(model, conversation)
    is_continued = conversation.continues_last_message
    if is_continued:
        *earlier, last = conversation.messages
        if not isinstance(last.parts[-1], Text):
            raise ServingError(
                400, "The last message cannot be continued, since it does not end with text.", param=param
            )
        last = replace(last, parts=[*last.parts[:-1], Text(last.parts[-1].text + _END_MARK)])
        conversation = replace(conversation, messages=[*earlier, last])
    given = TemplateInput(model, conversation, transcripts)
    opens_answer = conversation.opens_answer and not is_continued
    render = partial(
        template.render, tools=given.tools(), param=param, variables=given.variables(), opens_answer=opens_answer
    )
    text = render(fit_system_messages(given.messages(), render))
    if is_continued:
        return _up_to_end_mark(text, param)
    thought = model.form.thought
    if thought and conversation.reasoning.enabled is False and thought.is_open_after(text):
        return text + text_of(thought.closer)  # the template has no switch
    return text


def _up_to_end_mark(text: str, param: str) -> str:
    """Cuts a prompt where its last message ends. As in transformers, a template that trims messages trims that too."""
    before, mark, rest = text.rpartition(_END_MARK.strip())
    if not mark:
        raise ServingError(
            400, "The chat template does not show the last message, so it cannot be continued.", param=param
        )
    return before if rest.startswith(" ") else before.rstrip()


def template_for(model: ServedModel, conversation: Conversation) -> ChatTemplate:
    """Returns the template for a conversation, or raises a 400 if the model has none that can show all of it.

    The check is needed because most templates that know nothing of tools leave them out without a word.
    """
    form = model.form
    has_tools = bool(conversation.tools.shown)
    has_calls = any(message.tool_calls for message in conversation.messages)
    has_results = any(message.role == "tool" for message in conversation.messages)
    template = model.tool_template if has_tools or has_calls or has_results else model.template
    if template is model.template and conversation.media(Video):
        template = model.video_template or template
    if template is None:
        raise ServingError(400, f'Model "{model.name}" has no chat template. Give it a chatTemplate.', param="model")
    if has_tools and not (form.shows_tools or form.calls):
        raise _cannot_show(model, "tools", conversation.field_names.tools)
    if not form.calls and ((has_calls and not form.shows_calls) or (has_results and not form.shows_results)):
        raise _cannot_show(model, "tool calls and their results", conversation.field_names.messages)
    return template


def raw_prompt(model: ServedModel, text: str, allow_special_tokens: bool, add_special_tokens: bool = True) -> list[int]:
    """Returns the ids of a prompt that has no template, by default with those that the tokenizer puts around a text."""
    tokenizer = model.tokenizer
    encoding = tokenizer.encoding(text if allow_special_tokens else tokenizer.quote(text, keeps_markers=True))
    ids: list[int] = tokenizer.add_special_tokens(encoding)[0] if add_special_tokens else encoding.ids
    return ids


def fitted(model: ServedModel, ids: list[int], options: GenerationOptions, param: str) -> list[int]:
    """Truncates a prompt as the options say. Refuses one that is empty, or leaves no room for an answer."""
    kept = options.prompt_tokens
    if kept == "any":
        return ids
    if kept == "what fits":
        kept = model.card.context - (options.max_tokens or 1)
        if kept < 1:
            message = (
                f'The context of model "{model.name}" holds {model.card.context} tokens, so an answer of '
                f"{options.max_tokens} leaves no room for a truncated prompt. Ask for a shorter one."
            )
            raise ServingError(400, message, code="context_length_exceeded", param=param)
    if kept is not None:
        ids = ids[-kept:]
    _check_length(model, ids, param)
    return ids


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


def _texts(message: ChatMessage) -> Iterator[str]:
    """Yields every text of a message that a template may show."""
    yield from (part.text for part in message.parts if isinstance(part, Text))
    yield from filter(None, (message.name, message.tool_call_id, message.reasoning))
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
