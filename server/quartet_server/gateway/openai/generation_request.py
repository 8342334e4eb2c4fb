"""The fields that chat and completion requests share."""

from typing import Annotated

from pydantic import Field, field_validator

from quartet_server.contract.limits import Limits
from quartet_server.gateway.http.validation import Integer, RequestSchema, Seed, TokenId, Truncation
from quartet_server.gateway.sampling import unsaid_options, usable_temperature
from quartet_server.gateway.text.conversation import GenerationOptions
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Sampling

MAX_STOPS = 32
MAX_STOP_LENGTH = 1000
MAX_STOP_TOKENS = 256
MAX_BIASES = 4096
MAX_SALT_LENGTH = 1000

Stops = list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]]


class StreamOptions(RequestSchema):
    """A request's `stream_options`."""

    HARMLESS = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class GenerationRequest(RequestSchema):
    """The base of the chat and completion bodies."""

    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Integer = Field(default=1, ge=1)
    stop: Stops = Field([], max_length=MAX_STOPS, fail_fast=True)
    stop_token_ids: list[TokenId] = Field([], max_length=MAX_STOP_TOKENS, fail_fast=True)
    min_tokens: Integer = Field(default=0, ge=0, lt=2**31)
    truncate_prompt_tokens: Truncation | None = None
    seed: Seed
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: Integer = Field(default=0, ge=-1, lt=2**31)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_BIASES)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    disable_prompt_cache: bool = False
    cache_salt: str = Field(default="", max_length=MAX_SALT_LENGTH)
    return_token_ids: bool = False
    return_timings: bool = False

    @field_validator("stop", mode="before", json_schema_input_type=str | Stops)
    @classmethod
    def _allow_one_stop(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("logit_bias")
    @classmethod
    def _need_ids(cls, biases: dict[str, float]) -> dict[str, float]:
        if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in biases):
            raise ValueError('its keys must be token ids, such as "1234"')
        return biases

    def check_min_tokens(self, max_tokens: int | None) -> None:
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise self.wrong("min_tokens", f"it is above the {max_tokens} tokens that the answer may have")

    def check_choices(self, limits: Limits, prompts: int = 1) -> None:
        """Refuses a request for too many answers in all."""
        count = self.n * prompts
        if count > limits.choices:
            message = f"`n`: the request asks for {count} answers, and the limit is {limits.choices}."
            raise ServingError(400, message, code="invalid_value", param="n")

    def generation_options(self, max_tokens: int | None, top_logprobs: int | None) -> GenerationOptions:
        """Converts the shared fields. The arguments are the two options that the routes spell differently."""
        return GenerationOptions(
            sampling=self.sampling,
            unsaid=unsaid_options(self.model_fields_set, self.top_p),
            choices=self.n,
            max_tokens=max_tokens,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            top_logprobs=top_logprobs,
            use_cache=not self.disable_prompt_cache,
            streamed=self.stream,
            keep_special_tokens=not self.skip_special_tokens,
            stop_tokens=self.stop_token_ids,
            min_tokens=self.min_tokens,
            cache_salt=self.cache_salt,
            prompt_tokens="what fits" if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens,
        )

    @property
    def sampling(self) -> Sampling:
        only_the_likeliest = self.top_p == 0
        return Sampling(
            seed=self.seed,
            temperature=0.0 if only_the_likeliest else usable_temperature(self.temperature),
            top_p=self.top_p or 1.0,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
        )
