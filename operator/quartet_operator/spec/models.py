"""The fields of `spec.models`, and the rules that hold between the models of one list."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field
from pydantic.alias_generators import to_camel

from quartet_operator.spec.base import INT32_MAX, INT32_MIN, OBJECT_NAME_PATTERN, Count, SchemaObject
from quartet_operator.spec.quantity import Bytes, BytesOrZero
from quartet_operator.spec.rules import Rule, matching
from quartet_operator.spec.storage import REGISTRY_PATTERN
from quartet_server.contract.settings import (
    MAX_LOADED_ADAPTERS,
    Activations,
    Dtype,
    ImageDetail,
    KvDtype,
    Quantization,
    SamplingDefaults,
    Speculation,
    Task,
)

MAX_MODELS = 64  # the API server prices the rules that compare models by the square of this
MAX_ADAPTERS = 256

LOCAL_ONLY = "file:// works only with `quartet serve`; on a cluster, use pvc://claim/path"

_REPO_PART = "[A-Za-z0-9_][-A-Za-z0-9_.]*"
_S3_URI = "s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/@]+)*/?(@[A-Za-z0-9_][-A-Za-z0-9_.]{0,63})?"
_OCI_URI = (
    f"oci://{REGISTRY_PATTERN}(/[a-z0-9][-a-z0-9_.]*)+"
    f"((:{_REPO_PART}(@sha256:[0-9a-f]{{64}})?|@sha256:[0-9a-f]{{64}})(/{_REPO_PART})*)?"
)

ModelName = Annotated[str, Field(min_length=1, max_length=256)]
_SCHEMES = ("hf", "s3", "oci", "pvc", "file")
_URI_PATTERN = (
    rf"hf://{_REPO_PART}(/{_REPO_PART})*/?(@[-A-Za-z0-9_./]+)?|pvc://{OBJECT_NAME_PATTERN}(/.*)?|file:///.*"
    f"|{_S3_URI}|{_OCI_URI}"
)
_IS_URI = matching(
    _URI_PATTERN,
    "must be hf://repo, hf://repo/folder, either with @revision, s3://bucket/folder, oci://registry/name:tag, "
    "pvc://claim/path or file:///path",
)
_STAYS_INSIDE = Rule("must not contain /../", "!(self + '/').contains('/../')", lambda uri: "/../" not in f"{uri}/")

ModelUri = Annotated[str, Field(max_length=512), _IS_URI, _STAYS_INSIDE]
# The API server prices a regex in CEL by the most adapters that there could be, but a schema's `pattern` is free.
AdapterUri = Annotated[
    str,
    Field(max_length=512, json_schema_extra={"pattern": f"^({_URI_PATTERN})$"}),
    replace(_IS_URI, cel=" || ".join(f"self.startsWith('{scheme}://')" for scheme in _SCHEMES)),
    _STAYS_INSIDE,
]


class KvCacheSpec(SchemaObject):
    """The sizes and the data type of one model's KV cache."""

    size: Bytes | None = None
    """Sets the bytes of KV cache that this model gets in each data-parallel replica of a prefill or decode pod. By
    default the cache is sized from the pod's memory."""
    dtype: KvDtype = "auto"
    """Sets the data type of cached keys and values. `auto` is float16 on the CPU, and the model's dtype on CUDA. `fp8`
    holds twice as many tokens as those, and changes answers a little."""
    prefix_size: BytesOrZero | None = None
    """Limits the prefix cache, which is the part of the KV cache that keeps the prefixes of finished requests for
    reuse. 0 turns prefix caching off. On CUDA, or when `size` is set, the default is the whole KV cache. Otherwise it
    is one full context or 8,192 tokens, whichever is more."""
    host_size: BytesOrZero = 0
    """Sets the bytes of host memory, in each data-parallel replica, to which prefixes are offloaded when the prefix
    cache drops them. 0 turns KV cache offloading off."""


class RequestDefaultsSpec(SchemaObject):
    """What one model's requests get where they do not say."""

    sampling: SamplingDefaults = "api"
    """With `checkpoint`, the defaults of `temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty` are those of
    the checkpoint's generation_config.json. With `api` they are OpenAI's."""
    truncate: bool = False
    """Cuts an input that is too long to embed, rerank or classify, instead of refusing it."""
    allow_special_tokens: bool = False
    """Lets the text of a completion's prompt spell special tokens. The messages of a chat never can."""
    vad_filter: bool = True
    """Keeps sound without speech from a model that transcribes. Turn it off for sung lyrics."""
    chat_template_kwargs: dict[str, Any] = {}
    """Gives the chat template these variables, such as `enable_thinking`."""


class AdapterSpec(SchemaObject):
    """An entry of a model's `adapters` names one LoRA adapter."""

    name: ModelName
    """Requests give this name as their model. No other model or adapter of the resource may have it."""
    uri: AdapterUri
    """Says where the folder is that peft has saved, in any of the forms of a model's `uri`."""


class ModelSpec(SchemaObject):
    """An entry of `spec.models` names one checkpoint and says how to serve it."""

    name: ModelName | None = None
    """Requests ask for the model by this name. The default is the URI without its scheme and revision, which for an
    `hf://` model is the repository id."""
    uri: ModelUri
    """Says where the checkpoint is: `hf://repo[/folder][@revision]` on the Hugging Face hub, `s3://bucket/folder` in an
    object store, `oci://registry/name:tag` in a registry, `pvc://claim/path` in a PersistentVolumeClaim, or
    `file:///path` under `quartet serve`. For a model in GGUF, end the path with its `.gguf` file. For a Piper voice,
    name its folder or its `.onnx` file."""
    task: Task | None = None
    """Says what the model is for. By default the task is detected from the checkpoint's config."""
    pinned: bool = False
    """A pinned model always stays in memory, and is never evicted."""
    priority: Annotated[int, Field(ge=INT32_MIN, le=INT32_MAX)] = 0
    """A model with a higher priority is loaded sooner and evicted later."""
    image_detail: ImageDetail = "high"
    """Sets the `detail` of an image whose request does not give one. With `low`, each image is encoded as one tile."""
    max_image_pixels: Count | None = None
    """Larger images are scaled down to this many pixels before the model's own preprocessing. By default there is no
    limit."""
    transcribe_with: ModelName | None = None
    """Names a speech-to-text model of this list, which transcribes `input_audio` so that this model gets it as text."""
    speak_with: ModelName | None = None
    """Names a text-to-speech model of this list, which speaks this model's answers when a request asks for audio."""
    dtype: Dtype = "auto"
    """Sets the data type of the weights. On CUDA, `auto` is the checkpoint's type. On the CPU, `auto` is the narrowest
    type that holds the weights exactly, and sums are always accumulated in float32."""
    quantization: Quantization = "none"
    """`int8` or `int4` quantizes the language model's weights as they are loaded. A checkpoint that is already
    quantized needs neither. The encoders are quantized separately, by `visual.quantization` and
    `audio.quantization`."""
    unquantized_layers: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=64)] = []
    """Lists the layers that are never quantized, such as `lm_head`, `layers.0` or `mlp.*_proj`. An entry matches any
    consecutive dotted parts of a tensor's name, and `*` matches any text."""
    activations: Activations = "auto"
    """Says how far activations may be rounded, for speed. `int8` rounds those that meet a language model's quantized
    weights to 8 bits; on CUDA, only for FP8 weights. `bfloat16` also rounds those that meet bfloat16 weights, in the
    encoders too, if the CPU has such products. `wide` does neither. `auto` is `int8`, unless `dtype` or
    `kvCache.dtype` is `float32`."""
    speculation: Speculation = "none"
    """`promptLookup` turns on speculative decoding with n-gram prompt lookup. Draft tokens are copied from earlier in
    the context, which speeds up answers that repeat their prompt."""
    max_context: Count | None = None
    """Limits the context length, which is the tokens of a prompt and its answer together. The default is the model's
    own limit."""
    kv_cache: KvCacheSpec = KvCacheSpec()
    """Configures the model's KV cache and prefix cache."""
    chat_template: Annotated[str, Field(min_length=1, max_length=65536)] | None = None
    """Replaces the checkpoint's chat template with this Jinja template."""
    defaults: RequestDefaultsSpec = RequestDefaultsSpec()
    """Sets what this model's requests get where they do not say."""
    adapters: Annotated[list[AdapterSpec], Field(max_length=MAX_ADAPTERS)] = []
    """Lists [LoRA adapters](adapters.md) of this model. Changing the list restarts no pod and reloads no model."""
    max_loaded_adapters: Count = MAX_LOADED_ADAPTERS
    """Limits the adapters of this model that each data-parallel replica has in memory, and so in one batch."""

    @property
    def served_name(self) -> str:
        """The name that requests ask for the model by."""
        location = self.uri.partition("://")[2]
        return self.name or location.partition("@")[0]

    @property
    def uris(self) -> dict[str, str]:
        """The URIs of the model and of its adapters, by the names that requests ask for."""
        return {self.served_name: self.uri} | {adapter.name: adapter.uri for adapter in self.adapters}


# The API server runs a list's rules even if an item has failed its own. A model's default name comes from its URI, so
# with a URI of no known scheme the rules on names would fail too, and report a fault that is not there.
_SOME_URI_IS_REFUSED = "self.exists(a, !a.uri.matches('^(hf|s3|oci|pvc|file)://'))"


def _served_name_in_cel(variable: str) -> str:
    """The CEL expression for the `ModelSpec.served_name` of the model in this CEL variable."""
    return f"(has({variable}.name) ? {variable}.name : {variable}.uri.find('//[^@]*').substring(2))"


def _names_another_model(field: str) -> Rule:
    """The rule that a field such as `transcribe_with`, where it is set, names a different model of the same list."""

    def holds(models: list[ModelSpec]) -> bool:
        for model in models:
            named = getattr(model, field)
            other_names = [other.served_name for other in models if other is not model]
            if named is not None and named not in other_names:
                return False
        return True

    alias = to_camel(field)
    return Rule(
        f"{alias} must name another model of this list",
        f"{_SOME_URI_IS_REFUSED} || self.all(a, !has(a.{alias}) || a.{alias} != {_served_name_in_cel('a')}"
        f" && self.exists(b, a.{alias} == {_served_name_in_cel('b')}))",
        holds,
    )


ModelList = Annotated[
    list[ModelSpec],
    Field(min_length=1, max_length=MAX_MODELS),
    Rule(
        "two models have the same name; give each its own",
        f"{_SOME_URI_IS_REFUSED}"
        f" || self.all(a, self.exists_one(b, {_served_name_in_cel('a')} == {_served_name_in_cel('b')}))",
        lambda models: len({model.served_name for model in models}) == len(models),
    ),
    _names_another_model("transcribe_with"),
    _names_another_model("speak_with"),
]
