"""The messages between pods. A request is one msgpack message, and its reply a stream of frames.

| Route            | Caller -> callee              | Request        | Reply                          |
|------------------|-------------------------------|----------------|--------------------------------|
| `/v1/card`       | gateway -> decode, prefill    | `CardRequest`  | `Card`                         |
| `/v1/encode`     | gateway -> visual, audio      | `Encode`       | `Prepared`, `Encoded`, silence |
| `/v1/generate`   | gateway, audio -> decode      | `Generate`     | `Tokens`..., perhaps `Paused`  |
| `/v1/prefill`    | decode -> prefill             | `Prefill`      | `KvOffer`, `Tokens`, silence   |
| `/v1/embedding`  | prefill, decode -> an encoder | `Pull`         | `Embedding`, `EmbeddingOffer`  |
| `/v1/speak`      | gateway -> audio              | `Speak`        | `Tokens`..., perhaps `Paused`  |
| `/v1/read`       | gateway -> audio              | `Read`         | `Tokens`                       |
| `/v1/score`      | gateway -> prefill            | `Score`        | `Scores`                       |
| `/v1/warm`       | gateway, decode -> any        | `Warm`         | `Warmed`                       |
| `/v1/profile`    | gateway -> any                | `Profile`      | `Traces`                       |

Any reply may end with a `Failure`, and the reply to a call whose `Claim` asks for isolation also has `Isolated` frames.
The connection is the lease: closing it cancels the work behind it, and an encoder keeps an item's embeddings for as
long as the reply to its `Encode` stays open.

An offer names bytes that the caller's ranks then fetch themselves, as `wire.fetch` describes. Where either pod's
release knows no offers, a prefill pod sends `KvChunk`s in place of its offer, and an encoder always sends the
`Embedding`.

Pods of two releases serve together during a rollout. So a field that is renamed keeps its name on the wire with
`field(name=...)`, and a class that is renamed keeps its tag. Tests hold both, and hold the table to the routes.
"""

from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.contract.report import Feature
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import ImageDetail, Task
from quartet_server.wire.errors import ServingError
from quartet_server.wire.modalities import MODALITIES, MediaKind

FinishReason = Literal["stop", "length"]
TwoWay = Literal["all", "windowed"]
"""The layers in which the tokens of an image also see those of its tokens that follow them."""

Grid = tuple[int, ...]
"""The height and width that an embedding's rows form. A frame that goes on with the grid of the frames before it has a
third number first: its time position, counted from that grid's start."""


class Sampling(Struct, frozen=True):
    """How each token is sampled from the model's logits."""

    seed: int = 0
    """Any 64-bit integer, signed or not. A token's randomness depends on it and on the token's position alone."""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}


class TranscriptionOptions(Struct, frozen=True):
    """What a transcription's header is to say, and whether its tokens are timed."""

    language: int | None = None
    """The language's token. With None, the model takes the likeliest."""
    translate: bool = False
    timestamps: bool = False
    aligned_ticks: int = 0
    """If the tokens are to be timed, this is how many of the window's ticks hold sound, and not padding."""


class SpeechOptions(Struct, frozen=True):
    """How a talker is to speak.

    A talker generates frames of sound. Each has a latent, and an id that says whether speech has ended by then.
    """

    voice: str
    tail: int
    """The frames that follow the one at which speech ends."""


class MediaRef(Struct, frozen=True):
    """Names one embedding, of an image, a video's frames or a window of audio, and says where to pull it from."""

    key: str
    rows: int
    token: int | None = None
    """The prompt's token that each row replaces. None for a window that is cross-attended to."""
    grid: Grid | None = None
    """Only a model whose positions have several axes has one."""
    pod: str = ""
    """The `host:port` of the encoder that holds it. The gateway fills it in."""
    two_way: TwoWay | None = None


class Generation(Struct, frozen=True):
    """All that decides an answer, so any decode pod can go on with it."""

    model: str
    fingerprint: str
    """The fingerprint of the card that the prompt was made with. A pod with other weights refuses the generation."""
    prompt: list[int]
    max_tokens: int
    """The longest answer, with the tokens already generated. Together with the prompt it fits the card's context."""
    sampling: Sampling = Sampling()
    media: list[MediaRef] = []
    """A chat's media in the prompt's order, or the one window that a transcription listens to."""
    ignore_eos: bool = False
    top_logprobs: int | None = None
    """How many of the likeliest tokens to name with each token's log-probability. None asks for neither."""
    generated: list[int] = []
    paused: bool = False
    """The last call for this generation ended for lack of room, perhaps before any token."""
    cache: bool = True
    """The generation may read and fill the prefix cache."""
    grammar: str | None = None
    """What the answer must match, in llguidance's Lark."""
    reported: list[int] = []
    """Tokens whose log-probabilities are named after the likeliest ones'."""
    transcription: TranscriptionOptions = field(default=TranscriptionOptions(), name="listening")
    speech: SpeechOptions | None = field(default=None, name="speaking")
    latents: list[bytes] = []
    """A talker's latents, one for each id that it has generated, as little-endian float32."""
    stop_tokens: list[int] = []
    """Tokens that end the answer as the model's end tokens do, even under `ignore_eos`."""
    min_tokens: int = 0
    """No token that would end the answer is sampled until it has this many."""
    cache_salt: str = ""
    """Only generations with the same salt share prefixes."""
    prompt_logprobs: int | None = None
    """As `top_logprobs`, for the prompt's tokens. They come with the answer's first token."""
    adapter: str = ""
    """The fingerprint of the LoRA adapter that answers, if one does. Only a pod that reports it is sent this."""

    @property
    def weights(self) -> str:
        """Names all the weights that its KV is computed with."""
        return f"{self.fingerprint}+{self.adapter}" if self.adapter else self.fingerprint

    @property
    def scores_prompt(self) -> bool:
        """Tells whether the prompt's log-probabilities are still to come."""
        return self.prompt_logprobs is not None and not self.generated

    @property
    def features(self) -> set[Feature]:
        """What a pod must have reported before it is sent this. Any other would pass over fields that matter."""
        uses: dict[Feature, object] = {
            "stop_token_ids": self.stop_tokens,
            "min_tokens": len(self.generated) < self.min_tokens,
            "cache_salt": self.cache_salt,
            "prompt_logprobs": self.scores_prompt,
            "word_timestamps": self.transcription.aligned_ticks,
        }
        return {feature for feature, is_used in uses.items() if is_used}

    @property
    def resumed(self) -> bool:
        """Tells whether this goes on from an earlier call."""
        return self.paused or bool(self.generated)


class CardRequest(Struct, frozen=True):
    """Asks for a model's `Card`."""

    PATH: ClassVar[str] = "/v1/card"
    model: str


class VideoOptions(Struct, frozen=True):
    """Which frames of a video are sampled, and which of those one encoder is to encode."""

    fps: float | None = None
    frames: int | None = None
    """With neither this nor `fps`, the model's own rate applies."""
    most_frames: int = DEFAULT_LIMITS.video_frames
    """If a rate gives more, this many are spread over the whole video."""
    megapixel_limit: int = DEFAULT_LIMITS.video_megapixels
    """A video whose sample takes more decoding is refused."""
    share: int = 0
    shares: int = 1
    """The sampled frames are cut into this many runs, of which `share` names one. The first has the placeholder."""


class Encode(Struct, frozen=True):
    """Asks an encoder for the embeddings of one image, recording or video."""

    PATH: ClassVar[str] = "/v1/encode"
    model: str
    fingerprint: str
    kind: MediaKind
    data: bytes
    """The file as the user sent it."""
    detail: ImageDetail = "high"
    max_pixels: int | None = None
    """A larger image is shrunk to this."""
    cache: bool = True
    pixel_limit: int = DEFAULT_LIMITS.image_pixels
    """A larger image is refused, as is a recording past `seconds_limit`."""
    seconds_limit: int = DEFAULT_LIMITS.audio_seconds
    clip: tuple[float, float] | None = None
    """The first and last second of the part to transcribe."""
    video: VideoOptions | None = None
    cache_salt: str = ""
    """Only requests with the same salt share embeddings."""
    vad_filter: bool = False
    """A transcription leaves out the windows in which nobody speaks. An earlier release leaves out only silent ones."""


class Generate(Struct, frozen=True):
    """Asks a decode pod to begin a generation, or to go on with one."""

    PATH: ClassVar[str] = "/v1/generate"
    generation: Generation
    prefill_pod: str | None = None
    """The `host:port` to have the prompt computed at. None has the decode pod compute it."""
    fallback: bool = False
    """The decode pod computes the prompt only because no prefill pod is up."""
    stopped: list[int] = []
    """The lengths of other answers that a stop string has ended. To their pods, they looked cancelled."""


class Speak(Struct, frozen=True):
    """Asks an audio pod to have a decode pod's talker generate, and to pass its frames on with their sound."""

    PATH: ClassVar[str] = "/v1/speak"
    generate: Generate
    decode_pod: str


class Read(Struct, frozen=True):
    """Asks an audio pod to read a text aloud, with a voice that needs no talker."""

    PATH: ClassVar[str] = "/v1/read"
    model: str
    fingerprint: str
    text: str
    voice: str
    speed: float = 1.0
    resumed: bool = False
    """An earlier text of the same speech has been read, so a full queue does not turn this one away."""


class Prefill(Struct, frozen=True):
    """Asks a prefill pod for a prompt's KV and the first token."""

    PATH: ClassVar[str] = "/v1/prefill"
    generation: Generation
    skip: int = 0
    """How many tokens' KV the caller already has."""
    takes_offer: bool = False


class Pull(Struct, frozen=True):
    """Asks an encoder for one embedding that it holds."""

    PATH: ClassVar[str] = "/v1/embedding"
    key: str
    takes_offer: bool = False


class Score(Struct, frozen=True):
    """Asks for the embeddings or the logits of a batch of tokenised inputs."""

    PATH: ClassVar[str] = "/v1/score"
    model: str
    fingerprint: str
    ids: list[list[int]]
    types: list[list[int]]
    """Which text of a pair each token is from."""
    pairs: bool = False
    route: str = ""
    """Which of the model's pipelines the inputs go through."""
    prompt_tokens: int = 0
    """How many tokens at the start of each input the pooling leaves out."""


class Warm(Struct, frozen=True):
    """Asks a pod to load a model, since a request for it is on its way."""

    PATH: ClassVar[str] = "/v1/warm"
    model: str
    fingerprint: str
    prefill_pod: str | None = None


class Profile(Struct, frozen=True):
    """Asks a pod to profile its ranks for this long."""

    PATH: ClassVar[str] = "/v1/profile"
    seconds: float


Request = CardRequest | Encode | Generate | Speak | Read | Prefill | Pull | Score | Warm | Profile


def stage_of(request: Request) -> Role | None:
    """The stage that computes for a request. None for one that has no client's input computed."""
    match request:
        case Encode():
            return MODALITIES[request.kind].stage
        case Speak() | Read():
            return Role.AUDIO
        case Prefill() | Score():
            return Role.PREFILL
        case Generate():
            return Role.DECODE
    return None


class TranscriptionCard(Struct, frozen=True):
    """The special tokens of a model that transcribes.

    A transcription's prompt is `[previous_token, *hint]` if there is a hint, and then `start_token`.
    The model generates the rest of its header as special tokens, the language first, and then the text.
    """

    start_token: int
    previous_token: int | None
    languages: dict[str, int]
    """Each language's token, by ISO 639-1 code. A model that knows only English has none."""
    language_names: dict[int, str] = {}
    """Each language's name, by its token."""
    first_timestamp: int = 1 << 30
    """The token for a window's start. Each one after it is `tick` seconds later."""
    tick: float = 0.02
    no_speech_token: int | None = None
    aligns: bool | None = None
    """Whether the checkpoint names the alignment heads that time its tokens. An earlier release does not say."""


class TalkerCard(Struct, frozen=True):
    """How to prompt a talker, which is a decoder that generates frames of sound."""

    voice_token: int
    """The token that the prompt has once for each of the voice's rows."""
    placeholders: list[int]
    """The prompt's tokens that are not text."""
    frame_rate: float
    tail: int
    """The frames that follow the one at which speech ends."""
    short_tail: int
    short_words: int
    """A text of at most this many words takes `short_tail`."""


class Voice(Struct, frozen=True):
    """One voice of a model that speaks, and the rows that it takes in a talker's prompt."""

    rows: int = 0
    computed: bool = False
    """The voice is stored as KV, so the template does not write its place."""


class SpeechCard(Struct, frozen=True):
    """The sample rate and the voices of a model that speaks."""

    rate: int
    voices: dict[str, Voice]
    """The voices by name. The first is the default."""
    talker: TalkerCard | None = None


class InputTemplate(Struct, frozen=True):
    """The chat template that shows a scorer its texts, as messages."""

    source: str
    variables: dict[str, Any] = {}
    takes_parts: bool = False
    """A message's content is a list of parts, and not a text."""
    keeps_ending: bool = True
    """An input that is cut still ends with what the template writes after its texts."""


class InputForm(Struct, frozen=True):
    """How one type of input becomes a scorer's tokens."""

    context: int
    route: str = ""
    """Which of the model's pipelines it goes through."""
    special_tokens: bool = True
    """The tokenizer puts its special tokens around it, unless there is a template."""
    token_types: bool = True
    """The model is told which text of a pair each token is from."""
    cuts_start: bool = False
    """An input that is too long loses its start, and not its end."""
    skips_prompt: bool = False
    """The pooling leaves out the prompt's tokens."""
    template: InputTemplate | None = None


ScoreActivation = Literal["Sigmoid", "Tanh", "ReLU", "Softplus"]
"""The functions of `torch.nn` that the gateway can apply to a reranker's logit."""


class ScoringCard(Struct, frozen=True):
    """How to prepare the inputs, and read the outputs, of a model that embeds, reranks or classifies."""

    prefix: str = ""
    """The default prompt."""
    lower_case: bool = False
    """Only earlier releases set it. Now the tokenizer itself makes a text lower case."""
    normalized: bool = False
    labels: list[str] = []
    multi_label: bool = False
    label_marks: tuple[str, str] | None = None
    """GLiClass: the token before each of the caller's labels, and the one after them all."""
    labels_first: bool = False
    width: int = 1024
    """About how many numbers the model gives for one input."""
    prompts: dict[str, str] = {}
    """The model's prompts, by name."""
    forms: dict[str, InputForm] = {}
    """By `input_type`, with "" for a request that names none. Without any, all inputs have the plainest form."""
    activation: ScoreActivation = "Sigmoid"


class Card(Struct, frozen=True, tag=True):
    """What the gateway needs to turn a request into tokens and back, without the model's files or torch."""

    fingerprint: str
    task: Task
    context: int
    """The most tokens that a prompt and its answer may hold together."""
    tokenizer: str
    """The tokenizer as transformers builds it, which `tokenizer.json` is not, for `tokenizers.Tokenizer.from_str`."""
    chat_template: str | None = None
    tool_template: str | None = None
    """The template for requests with tools, where the checkpoint has a second one for them."""
    special_tokens: dict[str, str] = {}
    """The template's variables, such as `bos_token`."""
    image_token: str | None = None
    """What the template writes for a part `{"type": "image"}`. None where the model takes no images."""
    audio_token: str | None = None
    """What the template writes for a part of the type `audio_part`. None where the model takes no audio."""
    audio_part: str = "audio"
    first_token: int | None = None
    """A token that is put before any prompt that does not begin with it, as the model's processor would do."""
    transcription: TranscriptionCard | None = field(default=None, name="speech")
    scoring: ScoringCard | None = None
    speech: SpeechCard | None = field(default=None, name="voice")
    video_token: str | None = None
    """What the template writes for a part `{"type": "video"}`. None where the model takes no video."""
    video_template: str | None = None
    """The template for conversations with a video, where `chat_template` would leave it out."""
    response_template: Any = None
    """How the checkpoint says that its answers are to be read, in transformers' format."""
    recommended_sampling: dict[str, int | float] = {}
    """The fields of `Sampling` for which the checkpoint recommends another value than their default."""

    @property
    def media_tokens(self) -> dict[MediaKind, str]:
        """The token that a chat's prompt has for a file, for each kind of media that the model takes."""
        tokens: dict[MediaKind, str | None] = {
            "image": self.image_token,
            "audio": self.audio_token,
            "video": self.video_token,
        }
        return {kind: token for kind, token in tokens.items() if token}


class Prepared(Struct, frozen=True, tag=True):
    """The file could be read, and waits for its turn in the encoder."""

    media: list[MediaRef]
    """An image has one embedding. A recording has one for each window, and a video for each frame or pair."""
    placeholder: str = ""
    """The text that replaces the template's token in a chat. It holds that token once for each embedding row."""
    seconds: float = 0.0
    """The length of the whole recording, or of all that comes before a clip's end if it does not begin at zero."""
    spans: list[tuple[float, float]] = []
    """The first and last second of each window of a transcription."""
    rest: float | None = None
    """Where the next clip is to begin, which is at a pause, if the recording goes on."""


class Encoded(Struct, frozen=True, tag=True):
    """Every embedding that `Prepared` named can now be pulled."""


class Embedding(Struct, frozen=True, tag=True):
    """An encoder's output for one image, or for one window of audio."""

    tensors: bytes
    """safetensors: `embedding`, [rows, width]."""


class EmbeddingOffer(Struct, frozen=True, tag=True):
    """Answers `Pull` for a large embedding. The bytes to fetch are those of `Embedding.tensors`."""

    ticket: str
    size: int


class KvOffer(Struct, frozen=True, tag=True):
    """A prompt's KV, which can be fetched while it is computed. It stays for as long as the call is open."""

    ticket: str
    fingerprint: str
    shape: str
    """Describes the model's whole cache, whatever the number of ranks."""
    start: int
    end: int
    """It covers the tokens from `start` up to this one."""
    window_start: int
    """The layers with a window are left out for the tokens before this one, which the answer will not see."""
    dtype: str
    heads: list[list[tuple[int, int]]]
    """For each rank and each kind of layer, the first of the heads that the rank holds, and the end of them."""
    block_bytes: int
    size: int
    """The bytes of it all, with each head once."""


class KvChunk(Struct, frozen=True, tag=True):
    """A run of a prompt's KV, between a prefill pod and a decode pod of which one knows no `KvOffer`."""

    start: int
    tensors: memoryview
    """safetensors: `keys` and `values` of the tokens from `start` on, each [layers, tokens, heads, head size].

    It is a view of the frame that it came in, so passing it on copies it once.
    """


class Logprobs(Struct, frozen=True):
    """The model's own log-probabilities at one position, before any penalty, temperature or filter."""

    chosen: float
    top: list[tuple[int, float]]


class Tokens(Struct, frozen=True, tag=True):
    """The next tokens of a generation, with whatever comes with them."""

    ids: list[int]
    finish: FinishReason | None = None
    """Why the generation has ended, if it has. With "stop", the last id is an end token or a stop token."""
    cached: int = 0
    """How many of the tokens before a call's first were not computed for it."""
    logprobs: list[Logprobs] = []
    """The log-probabilities of each id, if they were asked for."""
    latents: list[bytes] = []
    """A talker's latent for each id."""
    sound: bytes = b""
    """The audio stage's mono samples at the card's rate, as little-endian float32."""
    prompt_logprobs: bytes = b""
    """With an answer's first token, if they were asked for. `wire.prompt_logprobs` has their layout."""
    ticks: list[int] = []
    """With a timed transcription's last token: for every id of the whole answer, the tick at which it has been said."""


class Paused(Struct, frozen=True, tag=True):
    """The pod has no room for more of this generation. The caller is to send it again, with what it has generated."""


class Scores(Struct, frozen=True, tag=True):
    """Answers `Score`."""

    rows: list[bytes]
    """Each input's embedding or logits, as little-endian float32."""


class Warmed(Struct, frozen=True, tag=True):
    """Answers `Warm`, once the model is in memory."""


class Traces(Struct, frozen=True, tag=True):
    """Answers `Profile`."""

    files: dict[str, bytes]
    """A gzipped Chrome trace for each rank, by name."""


class Isolated(Struct, frozen=True, tag=True):
    """Says that the call has a replica to itself from now on, or no longer. If the pod dies meanwhile, it is the cause.

    Only a caller that has asked for isolation gets it, so a pod of a release that does not know it never does.
    """

    alone: bool


class Failure(Struct, frozen=True, tag=True):
    """A `ServingError` as a message. It is the last frame of its reply.

    If a process died with the call in it, `code` is `rank_lost` or `worker_lost`, and `param` is the call's stage.
    """

    status: int
    message: str
    code: str | None = None
    param: str | None = None

    @classmethod
    def of(cls, error: ServingError) -> "Failure":
        return cls(error.status, error.message, error.code, error.param)

    def error(self) -> ServingError:
        return ServingError(self.status, self.message, code=self.code, param=self.param)


Reply = (Card | Prepared | Encoded | Tokens | Paused | Scores | Warmed | Traces | Isolated | Failure) | (
    Embedding | EmbeddingOffer | KvOffer | KvChunk
)
