"""The bodies of `POST /v1/embeddings`, `/v1/rerank` and `/v1/classify`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from quartet_server.contract.limits import MAX_SCORE_INPUTS
from quartet_server.gateway.http.validation import Integer, RequestSchema, Truncation
from quartet_server.gateway.pipelines.scoring_prompts import PromptChoice

MAX_LABELS = 256
MAX_PROMPT_CHARACTERS = 10_000


def _as_texts(value: object) -> object:
    """Allows one text in place of a list, and explains why token ids are not taken."""
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, int) or (isinstance(first, list) and first and isinstance(first[0], int)):
        raise ValueError(
            "token ids are not taken, since they may be another model's. Send text; "
            "in LangChain, set check_embedding_ctx_length=False"
        )
    return [value] if isinstance(value, str) else value


Texts = Annotated[
    list[str],
    Field(min_length=1, max_length=MAX_SCORE_INPUTS, fail_fast=True),
    BeforeValidator(_as_texts, json_schema_input_type=str | list[str]),
]


class ScoreRequest(RequestSchema):
    """The fields that the three routes share."""

    HARMLESS = frozenset({"user", "disable_prompt_cache", "cache_salt"})

    model: str
    truncate: bool = False
    truncate_prompt_tokens: Truncation | None = None

    def truncates(self, by_default: bool) -> bool:
        return self.flag("truncate", by_default) or self.truncate_prompt_tokens is not None

    @property
    def shared_texts(self) -> list[str]:
        """What goes with each of the texts to score."""
        return []

    @property
    def prompt_choice(self) -> PromptChoice:
        return PromptChoice()


class _PromptedRequest(ScoreRequest):
    """A request that may pick one of the model's prompts, or bring its own."""

    prompt_name: str | None = None
    prompt: str | None = Field(default=None, max_length=MAX_PROMPT_CHARACTERS)

    @property
    def prompt_choice(self) -> PromptChoice:
        return PromptChoice(None, self.prompt_name, self.prompt)

    def check(self) -> None:
        if self.prompt is not None and self.prompt_name is not None:
            raise self.wrong("prompt", "cannot be given together with `prompt_name`")


class EmbeddingRequest(_PromptedRequest):
    """Texts to embed."""

    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(default=None, ge=1)
    input_type: str | None = None

    @property
    def shared_texts(self) -> list[str]:
        return [self.prompt] if self.prompt else []

    @property
    def prompt_choice(self) -> PromptChoice:
        return PromptChoice(self.input_type, self.prompt_name, self.prompt)


class RerankRequest(_PromptedRequest):
    """Documents to rank by their relevance to a query."""

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"rank_fields": (["text"],), "max_chunks_per_doc": (1,)}

    query: str
    documents: Texts
    top_n: Integer | None = Field(default=None, ge=1)
    return_documents: bool = True
    raw_scores: bool = False
    max_tokens_per_doc: Integer | None = Field(default=None, ge=1, lt=2**31)

    def truncates(self, by_default: bool) -> bool:
        return super().truncates(by_default) or self.max_tokens_per_doc is not None

    @property
    def shared_texts(self) -> list[str]:
        return [(self.prompt or "") + self.query]

    @field_validator("documents", mode="before")
    @classmethod
    def _allow_objects(cls, value: object) -> object:
        if not isinstance(value, list):
            return value
        return [item["text"] if isinstance(item, dict) and item.keys() == {"text"} else item for item in value]


class CohereRerankRequest(RerankRequest):
    """The body of `POST /v2/rerank`, which has Cohere's defaults."""

    HARMLESS = RerankRequest.HARMLESS | {"priority"}

    truncate: bool = True
    return_documents: bool = False

    def truncates(self, by_default: bool) -> bool:
        return super().truncates(by_default=True)


class ClassifyRequest(ScoreRequest):
    """Texts to classify, by the model's own labels or by the caller's."""

    input: Texts
    labels: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field(
        [], max_length=MAX_LABELS, fail_fast=True
    )
    multi_label: bool | None = None
    hypothesis_template: Annotated[str, Field(max_length=1000)] | None = None

    @property
    def shared_texts(self) -> list[str]:
        return [(self.hypothesis_template or "") + label for label in self.labels]

    @field_validator("labels")
    @classmethod
    def _refuse_repeats(cls, labels: list[str]) -> list[str]:
        if len(set(labels)) < len(labels):
            raise ValueError("a label is given twice")
        return labels

    @field_validator("hypothesis_template")
    @classmethod
    def _need_a_place(cls, template: str) -> str:
        if template.count("{}") != 1:
            raise ValueError("it needs one {} for the label")
        return template
