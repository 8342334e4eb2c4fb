"""The messages between pods. A request is one msgpack message, and its reply a stream of frames.

| Route            | Caller -> callee              | Request        | Reply                          |
|------------------|-------------------------------|----------------|--------------------------------|
| `/v1/card`       | gateway -> decode             | `CardRequest`  | `Card`                         |
| `/v1/encode`     | gateway -> visual, audio      | `Encode`       | `Prepared`, `Encoded`, silence |
| `/v1/generate`   | gateway -> decode             | `Generate`     | `Tokens` until one finishes    |
| `/v1/prefill`    | decode -> prefill             | `Prefill`      | `KvChunk`..., `Tokens`         |
| `/v1/embedding`  | prefill, decode -> an encoder | `Pull`         | `Embedding`                    |

Any reply may end with a `Failure`. The connection is the lease: closing it cancels the work behind it, and an
encoder keeps an item's embeddings for as long as the reply to its `Encode` stays open.
"""

from typing import ClassVar, Literal

from msgspec import Struct

from quartet_server.contract.settings import ImageDetail
from quartet_server.wire.errors import ServingError

MediaKind = Literal["image", "audio"]
FinishReason = Literal["stop", "length"]


class Sampling(Struct, frozen=True):
    seed: int = 0
    """Any 64-bit integer, signed or not. A token's randomness depends on it and on the token's position alone."""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


class MediaRef(Struct, frozen=True):
    pod: str
    """The `host:port` of the encoder that holds it."""
    key: str


class Generation(Struct, frozen=True):
    """All that decides an answer."""

    model: str
    fingerprint: str
    """Of the card that the prompt was made with. A pod with other weights refuses it."""
    prompt: list[int]
    max_tokens: int
    """With the prompt, at most the card's context."""
    sampling: Sampling = Sampling()
    media: list[MediaRef] = []
    """Chat: their rows replace the prompt's image tokens, in order. Transcription: the one window to listen to."""
    ignore_eos: bool = False


class CardRequest(Struct, frozen=True):
    PATH: ClassVar[str] = "/v1/card"
    model: str


class Encode(Struct, frozen=True):
    PATH: ClassVar[str] = "/v1/encode"
    model: str
    fingerprint: str
    kind: MediaKind
    data: bytes
    """The file as the user sent it."""
    detail: ImageDetail = "high"


class Generate(Struct, frozen=True):
    PATH: ClassVar[str] = "/v1/generate"
    generation: Generation
    prefill_pod: str | None = None
    """The `host:port` to have the prompt computed at. None where the decode pod runs that stage itself."""


class Prefill(Struct, frozen=True):
    PATH: ClassVar[str] = "/v1/prefill"
    generation: Generation


class Pull(Struct, frozen=True):
    PATH: ClassVar[str] = "/v1/embedding"
    key: str


Request = CardRequest | Encode | Generate | Prefill | Pull


class SpeechCard(Struct, frozen=True):
    """A transcription's prompt is `[previous_token, *hint]` if any, `start_token`, and the language's token if known.

    The model generates the rest of its header as special tokens, the language first, and then the text.
    """

    start_token: int
    previous_token: int | None
    languages: dict[str, int]
    """By ISO 639-1 code. Empty for a model that knows only English."""


class Card(Struct, frozen=True, tag=True):
    """What the gateway needs to turn a request into tokens and back, without the model's files or torch."""

    fingerprint: str
    task: Literal["chat", "transcribe"]
    context: int
    """The most tokens that a prompt and its answer may hold together."""
    tokenizer: str
    """For `tokenizers.Tokenizer.from_str`: the tokenizer as transformers builds it, which `tokenizer.json` is not."""
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}
    """The template's variables, such as `bos_token`."""
    image_token: str | None = None
    """What the template writes for a part `{"type": "image"}`. None where the model takes no images."""
    speech: SpeechCard | None = None


class Prepared(Struct, frozen=True, tag=True):
    """The file could be read, and waits for its turn in the encoder."""

    keys: list[str]
    """One for an image. For a recording, one for each window that is not silent, in order."""
    placeholder: str = ""
    """For an image: the text that replaces the template's image token. It holds that token once per embedding row."""
    seconds: float = 0.0


class Encoded(Struct, frozen=True, tag=True):
    """Every key can now be pulled."""


class Embedding(Struct, frozen=True, tag=True):
    tensors: bytes
    """safetensors: `embedding`, [rows, width]."""


class KvChunk(Struct, frozen=True, tag=True):
    start: int
    tensors: bytes
    """safetensors: `keys` and `values` of the tokens from `start` on, each [layers, tokens, heads, head size]."""


class Tokens(Struct, frozen=True, tag=True):
    ids: list[int]
    finish: FinishReason | None = None
    """With "stop", the last id is the model's end-of-sequence token."""


class Failure(Struct, frozen=True, tag=True):
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    @classmethod
    def of(cls, error: ServingError) -> "Failure":
        return cls(error.status, error.message, error.code, error.param)

    def error(self) -> ServingError:
        return ServingError(self.status, self.message, code=self.code, param=self.param)


Reply = Card | Prepared | Encoded | Embedding | KvChunk | Tokens | Failure
