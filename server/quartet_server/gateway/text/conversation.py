"""What a caller asks of a chat model, as plain values in no API's shape.

A dialect converts its request into a `Conversation`, gives it to `pipelines.chat`, and shapes the events that come out.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self, TypeVar

import msgspec

from quartet_server.contract.settings import ImageDetail
from quartet_server.wire.messages import Sampling
from quartet_server.wire.modalities import MediaKind

Schema = dict[str, Any]
"""A JSON Schema."""


@dataclass(frozen=True)
class Text:
    """A part of a message that is text."""

    text: str


@dataclass(frozen=True)
class Image:
    """A part of a message that is an image file, as the caller sent it."""

    KIND: ClassVar[MediaKind] = "image"
    data: bytes
    detail: ImageDetail | None = None
    """None leaves the detail to the model's settings."""


@dataclass(frozen=True)
class Recording:
    """A part of a message that is a sound file, as the caller sent it."""

    KIND: ClassVar[MediaKind] = "audio"
    data: bytes


@dataclass(frozen=True)
class Video:
    """A part of a message that is a video file, as the caller sent it. Its sound is not listened to."""

    KIND: ClassVar[MediaKind] = "video"
    data: bytes
    detail: ImageDetail | None = None
    fps: float | None = None
    """How many frames to sample from each second."""
    frames: int | None = None
    """How many frames to sample in all. With neither, the model's own rate applies."""
    most_frames: int | None = None


MediaFile = Image | Recording | Video
FileT = TypeVar("FileT", bound=MediaFile)


@dataclass(frozen=True)
class PastCall:
    """A tool call that the assistant made earlier in the conversation."""

    id: str
    name: str
    arguments: str | dict[str, Any]
    """An object, or the text that the model wrote for one, which need not be valid JSON."""


@dataclass(frozen=True)
class ChatMessage:
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    parts: Sequence[Text | MediaFile]
    """There is at least one part, which may be an empty text."""
    name: str | None = None
    tool_calls: Sequence[PastCall] = ()
    tool_call_id: str | None = None
    """The call whose result this message gives."""
    reasoning: str | None = None
    """What the assistant thought before this message. The chat template decides whether to show it."""


@dataclass(frozen=True)
class ToolDefinition:
    """A function that the model may be told of."""

    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    """A grammar holds the call's arguments to every keyword of `parameters`."""


@dataclass(frozen=True)
class ToolOptions:
    """The tools on offer, and how the answer may use them."""

    definitions: Sequence[ToolDefinition] = ()
    allowed_names: Collection[str] | None = None
    """The tools that the answer may call. None allows them all."""
    required: bool = False
    """The answer must be a call."""
    single_call: bool = False
    """The answer ends with its first call."""
    stream_arguments: bool = False
    """A call is announced, and its arguments are given out, while it is being written."""

    @property
    def allowed(self) -> list[ToolDefinition]:
        return [tool for tool in self.definitions if self.allowed_names is None or tool.name in self.allowed_names]

    @property
    def shown(self) -> Sequence[ToolDefinition]:
        """The tools that the prompt shows. If the answer may call none, they would only tempt the model."""
        return self.definitions if self.allowed else ()


@dataclass(frozen=True)
class GenerationOptions:
    """How the answers to a prompt are generated."""

    sampling: Sampling
    choices: int = 1
    """How many answers each prompt gets."""
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None
    """How many of the likeliest tokens to name with each token's log-probability. None asks for neither."""
    use_cache: bool = True
    """The request may read and fill the prefix cache and the encoders' caches."""
    streamed: bool = True
    """The answers are sent as they come, and not kept until the last has ended."""
    keep_special_tokens: bool = False
    """Special tokens are spelt out in the answer's text."""
    stop_tokens: Sequence[int] = ()
    """Tokens that end an answer, and are left out of its text."""
    min_tokens: int = 0
    """No end token, stop token or stop string ends an answer within its first tokens, this many."""
    cache_salt: str = ""
    """Only requests with the same salt share the prefix cache."""
    prompt_tokens: int | Literal["what fits", "any"] | None = None
    """How many of the prompt's last tokens are kept. With None, a prompt that does not fit the context is refused.

    "what fits" leaves room for `max_tokens`. "any" is for a prompt that is only counted.
    """
    unsaid: Collection[str] = ()
    """The fields of `sampling` that the request has left out, and that the model's `defaults` may set."""
    scores_prompt: bool = False
    """Every token has its log-probabilities: those of the prompt too, and those that have no text."""

    def for_counting(self) -> Self:
        """Returns options under which a prompt need not fit the context, unless it is to be truncated."""
        return replace(self, prompt_tokens=self.prompt_tokens or "any")

    def token_limit(self, room: int) -> int:
        """Returns the most tokens that an answer may have, where the context has `room` for this many."""
        return room if self.max_tokens is None else min(self.max_tokens, room)


@dataclass(frozen=True)
class ReasoningOptions:
    """How much a model that thinks is to think. None leaves it to the model's chat template."""

    enabled: bool | None = None
    effort: str | None = None
    """A word such as "low" or "high", for the templates that know one."""
    budget: int | None = None
    """The most tokens in a thought. At that many it is closed, and the answer begins."""


@dataclass(frozen=True)
class TextPattern:
    """What the whole answer must be: a match of a regular expression, one of some texts, or a text of a grammar."""

    kind: Literal["regex", "choice", "grammar"]
    texts: Sequence[str]


@dataclass(frozen=True)
class VoiceChoice:
    """The voice that a caller asks for."""

    name: str | None = None
    or_default: bool = True
    """A model that has no voice of this name speaks with its default one, instead of refusing."""


@dataclass(frozen=True)
class SpeechOutput:
    """How an answer is to be spoken as well as written."""

    voice: VoiceChoice
    file_format: str
    whole_file: bool
    """The sound is not streamed, so its file's header can give its length."""
    speed: float = 1
    live_bytes_per_second: int = 0
    """The pace at which somebody plays it as it comes, if anybody does."""

    @property
    def is_live(self) -> bool:
        """Such speech begins with the first clause, and `SpokenText` events say how far it has come."""
        return self.live_bytes_per_second > 0


@dataclass(frozen=True)
class FieldNames:
    """What the caller's API calls the parts of a conversation, so that an error can name the field to mend."""

    messages: str
    tools: str
    tool_choice: str
    response_schema: str
    speech: str


@dataclass(frozen=True)
class Conversation:
    """The messages so far, and what is wanted of the next one."""

    model: str
    messages: Sequence[ChatMessage]
    options: GenerationOptions
    field_names: FieldNames
    tools: ToolOptions = ToolOptions()
    response_schema: Schema | None = None
    """The answer must be JSON of this schema. The prompt does not show it."""
    speech: SpeechOutput | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    continues_last_message: bool = False
    """The last message is the beginning of the answer, and is left open."""
    opens_answer: bool = True
    """The prompt ends with what the template writes before an answer."""
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    pattern: TextPattern | None = None
    """It stands in place of a `response_schema`."""

    @property
    def schema_size(self) -> int:
        """The bytes of the tools and the response's schema, as JSON."""
        return len(msgspec.json.encode([self.tools.shown, self.response_schema, self.pattern]))

    @property
    def files(self) -> list[MediaFile]:
        """The files of all the messages, in order."""
        return [part for message in self.messages for part in message.parts if not isinstance(part, Text)]

    def media(self, kind: type[FileT]) -> list[FileT]:
        """Returns the files of one kind, in order."""
        return [file for file in self.files if isinstance(file, kind)]
