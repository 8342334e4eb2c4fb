"""One version of a model, with the tokenizer and the chat templates that the gateway builds from its card."""

import hashlib
import threading
from dataclasses import dataclass, field
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

import jinja2
from msgspec.structs import replace

from quartet_server.contract.settings import Task
from quartet_server.gateway.text.forms.description import AnswerForm
from quartet_server.gateway.text.forms.learning import learn_form
from quartet_server.gateway.text.forms.phrases import is_marker
from quartet_server.gateway.text.template import ChatTemplate
from quartet_server.gateway.text.tokenizer import ModelTokenizer, plain_added_tokens
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Card

_USUAL_MARKERS = (
    "<think>",
    "</think>",
    "<tool_response>",
    "</tool_response>",
)  # they count though no template has them
_tokenizers: WeakValueDictionary[object, ModelTokenizer] = WeakValueDictionary()
_building = threading.Lock()  # one tokenizer at a time, since each takes three times its own size meanwhile


class WrongTaskError(ServingError):
    """A model was asked for a task that is not its own. A dialect may add which of its routes the model takes."""

    def __init__(self, model: str, asked: Task, actual: Task) -> None:
        super().__init__(400, f'Model "{model}" does not {asked}.', code="wrong_task", param="model")
        self.actual = actual


class AdapterVersion(NamedTuple):
    name: str
    fingerprint: str


@dataclass(frozen=True)
class ServedModel:
    """One version of a model's weights, as the gateway needs it."""

    name: str
    card: Card
    _tokenizer: ModelTokenizer | None
    template: ChatTemplate | None
    tool_template: ChatTemplate | None
    """The template for conversations with tools. It is `template`, unless the checkpoint has a second one."""
    video_template: ChatTemplate | None = None
    """The template for conversations with a video, if that is not `template`."""
    takes_parts: bool = False
    """The template takes a message's content as a list of parts, as most multimodal models' do.

    Any other takes one text, in which a file is its token.
    """
    form: AnswerForm = field(default_factory=AnswerForm)
    """How the model writes its answers."""
    adapter: AdapterVersion | None = None
    """The LoRA adapter that the request has named. `name` is still the model's, as the pods know it."""

    @classmethod
    def of(cls, name: str, card: Card, chat_template: str | None = None) -> Self:
        """Builds a model from its card. A `chat_template` replaces all of the card's templates.

        Raises `ValueError` if a template cannot be compiled.
        """
        template = _compile(chat_template or card.chat_template, card)
        tool_template = None if chat_template else _compile(card.tool_template, card)
        video_template = None if chat_template else _compile(card.video_template, card)
        tool_template = tool_template or template
        tokenizer = _shared_tokenizer(card, template, tool_template) if card.tokenizer else None
        takes_parts = bool(card.media_tokens) and not (template and template.needs_text_content())
        form = AnswerForm()
        if card.task == "chat" and tool_template and tokenizer:
            has_think_token = tokenizer.added_token("</think>") is not None
            declared = None if chat_template else card.response_template
            form = learn_form(tool_template, takes_parts, has_think_token, declared)
        card = replace(card, tokenizer="")
        return cls(name, card, tokenizer, template, tool_template, video_template, takes_parts, form)

    @property
    def tokenizer(self) -> ModelTokenizer:
        assert self._tokenizer is not None, "A Piper voice has none."
        return self._tokenizer

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def require_task(self, task: Task) -> None:
        if self.card.task != task:
            raise WrongTaskError(self.name, task, self.card.task)


def _compile(source: str | None, card: Card) -> ChatTemplate | None:
    try:
        return ChatTemplate(source, card.special_tokens) if source else None
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"Line {error.lineno} of its chatTemplate is wrong: {error.message}") from error


def _shared_tokenizer(card: Card, *templates: ChatTemplate | None) -> ModelTokenizer:
    """Returns one tokenizer for all the models of a family, since it is most of what the gateway keeps for each."""
    label_tokens = card.scoring.label_marks if card.scoring else None
    control_tokens = (*card.media_tokens.values(), *(label_tokens or ()))
    markers: frozenset[str] = frozenset()
    if card.task == "chat":
        sources = [template.source for template in templates if template]
        spelt = " ".join([*sources, str(card.response_template), *_USUAL_MARKERS])
        markers = frozenset(text for text in plain_added_tokens(card.tokenizer) if is_marker(text) and text in spelt)
    key = (hashlib.sha256(card.tokenizer.encode()).digest(), control_tokens, markers)
    with _building:
        tokenizer = _tokenizers.get(key) or ModelTokenizer(card.tokenizer, *control_tokens, markers=markers)
        _tokenizers[key] = tokenizer
    return tokenizer
