"""From what a user sent to the token ids that a model is given."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakValueDictionary

import jinja2
from msgspec.structs import replace

from quartet_server.contract.settings import Task
from quartet_server.gateway.chat_request import AudioPart, Message, TextPart
from quartet_server.gateway.template import ChatTemplate
from quartet_server.gateway.vocabulary import Vocabulary
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Card, SpeechCard

_SLICE = 1 << 16
_ROUTES: dict[Task, str] = {
    "chat": "/v1/chat/completions",
    "transcribe": "/v1/audio/transcriptions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/v1/classify",
}

_vocabularies: WeakValueDictionary[object, Vocabulary] = WeakValueDictionary()
_building = threading.Lock()  # one at a time, since each takes three times its own size meanwhile


@dataclass(frozen=True)
class Model:
    """One version of a model's weights, as the gateway needs it."""

    name: str
    card: Card
    vocabulary: Vocabulary
    template: ChatTemplate | None

    @classmethod
    def of(cls, name: str, card: Card, chat_template: str | None = None) -> Self:
        source = chat_template or card.chat_template
        try:
            template = ChatTemplate(source, card.special_tokens) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"Line {error.lineno} of its chatTemplate is wrong: {error.message}") from error
        return cls(name, replace(card, tokenizer=""), _vocabulary(card), template)


def _vocabulary(card: Card) -> Vocabulary:
    """The models of a family share one, which is most of what the gateway keeps for each."""
    marks = (card.image_token, card.audio_token, *((card.scoring and card.scoring.label_marks) or ()))
    key = hashlib.sha256(card.tokenizer.encode()).digest(), marks
    with _building:
        vocabulary = _vocabularies[key] = _vocabularies.get(key) or Vocabulary(card.tokenizer, *marks)
    return vocabulary


def require_task(model: Model, task: Task) -> None:
    if model.card.task != task:
        message = f'Model "{model.name}" does not {task}. Its route is {_ROUTES[model.card.task]}.'
        raise ServingError(400, message, code="wrong_task", param="model")


def chat_prompt(
    model: Model,
    messages: Sequence[Message],
    images: Sequence[str] = (),
    transcripts: Sequence[str] | None = None,
    sounds: Sequence[str] = (),
) -> list[int]:
    """`images` are the placeholders of the messages' images, in order. Their recordings have either kind of text."""
    if model.template is None:
        raise ServingError(400, f'Model "{model.name}" has no chat template. Give it a chatTemplate.', param="model")
    _refuse_what_is_far_too_long(model, messages)
    heard = None if transcripts is None else iter(transcripts)
    text = model.template.render([_shown(model, message, heard) for message in messages])
    text = _expanded(text, model.card.image_token, images, "images")
    ids = model.vocabulary.encode(_expanded(text, model.card.audio_token, sounds, "recordings"))
    if model.card.first_token is not None and ids[:1] != [model.card.first_token]:
        ids.insert(0, model.card.first_token)
    if len(ids) >= model.card.context:
        raise _too_long(model, str(len(ids)))
    if not ids:
        raise ServingError(400, "The messages make an empty prompt.", param="messages")
    return ids


def speech_prompt(model: Model, speech: SpeechCard, language: str | None, hint: str) -> list[int]:
    prompt = [speech.start_token]
    if language is not None:
        code = language.strip().lower().replace("_", "-").partition("-")[0]  # browsers say en-US
        if code not in (known := speech.languages or ["en"]):
            message = f'Model "{model.name}" takes these ISO 639-1 codes as `language`: {", ".join(sorted(known))}.'
            raise ServingError(400, message, code="unsupported_language", param="language")
        prompt += [speech.languages[code]] if speech.languages else []
    if not (hint := hint.strip()):
        return prompt
    if speech.previous_token is None:
        raise ServingError(400, f'Model "{model.name}" takes no `prompt`.', param="prompt")
    room = model.card.context // 2 - 1  # Whisper was trained with at most this much of the text before a window
    return [speech.previous_token, *model.vocabulary.encode_words(" " + hint[-_SLICE:])[-room:], *prompt]


def _shown(model: Model, message: Message, transcripts: Iterator[str] | None) -> dict[str, Any]:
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
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": parts if card.image_token or card.audio_token else "\n".join(part["text"] for part in parts),
        **({"name": quote(message.name)} if message.name else {}),
    }


def _expanded(text: str, token: str | None, placeholders: Sequence[str], kind: str) -> str:
    first, *others = text.split(token) if token else [text]
    if len(others) != len(placeholders):
        message = f"The model's chat template shows {len(others)} {kind} for the {len(placeholders)} in these messages."
        raise ServingError(400, message, param="messages")
    return first + "".join(placeholder + after for placeholder, after in zip(placeholders, others, strict=True))


def _refuse_what_is_far_too_long(model: Model, messages: Sequence[Message]) -> None:
    """Tokenising takes a hundred times a text's size in memory, so a long text is first counted in slices."""
    texts = [part.text for message in messages for part in message.parts if isinstance(part, TextPart)]
    texts += [message.name for message in messages if message.name]
    if (length := sum(map(len, texts))) <= _SLICE:
        return
    tokens = read = 0
    for piece in (text[start : start + _SLICE] for text in texts for start in range(0, len(text), _SLICE)):
        tokens += len(model.vocabulary.encode(piece))
        read += len(piece)
        if tokens > 2 * model.card.context:
            raise _too_long(model, f"about {tokens * length // read}")


def _too_long(model: Model, tokens: str) -> ServingError:
    message = (
        f'The prompt has {tokens} tokens, and the context of model "{model.name}" holds {model.card.context}, '
        "the answer included. Shorten the messages."
    )
    return ServingError(400, message, code="context_length_exceeded", param="messages")
