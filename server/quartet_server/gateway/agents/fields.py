"""The fields and the limits that the bodies of both dialects have."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec
from pydantic import Field, PlainValidator, WithJsonSchema

from quartet_server.contract.limits import Limits
from quartet_server.gateway.http.fetch import Link, web_url
from quartet_server.gateway.http.inline_files import from_data_url
from quartet_server.gateway.http.validation import Integer, RequestSchema, Seed
from quartet_server.gateway.sampling import unsaid_options, usable_temperature
from quartet_server.wire.messages import Sampling

MAX_PARTS = 4096

ToolName = Annotated[str, Field(pattern=r"^[-\w.:]{1,128}$")]
AS_STRING = WithJsonSchema({"type": "string"})


def _file_or_link(value: object) -> bytes | Link:
    if not isinstance(value, str):
        raise ValueError("input should be a string")
    is_remote = value[:24].lstrip().lower().startswith(("http://", "https://"))
    return Link(web_url(value)) if is_remote else from_data_url(value)


FileOrLink = Annotated[bytes | Link, PlainValidator(_file_or_link), AS_STRING]


def file_of(source: bytes | Link) -> bytes:
    """Returns a file's bytes. A remote one must have been fetched."""
    return source.data if isinstance(source, Link) else source


class OpenSchema(RequestSchema):
    """The base of these dialects' objects. Their clients add fields every month, so unknown ones are passed over."""

    PASSES_OVER_UNKNOWN = True


class AgentRequest(OpenSchema):
    """The base of their bodies."""

    model: str
    stream: bool = False
    seed: Seed
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: Integer = Field(default=0, ge=-1, lt=2**31)

    @property
    def unsaid_sampling(self) -> frozenset[str]:
        return unsaid_options(self.model_fields_set, self.top_p)

    @property
    def sampling(self) -> Sampling:
        only_the_likeliest = self.top_p == 0
        return Sampling(
            seed=self.seed,
            temperature=0.0 if only_the_likeliest else usable_temperature(self.temperature),
            top_p=self.top_p or 1.0,
            top_k=max(self.top_k, 0),
        )

    @classmethod
    def check_parts(cls, name: str, count: int, parts: list[Any], image_type: str, limits: Limits) -> None:
        """Takes parts that have not been validated, since that makes a kilobyte of each and decodes its file."""
        if count > MAX_PARTS:
            raise cls.wrong(name, f"there are {count} parts in all, and the limit is {MAX_PARTS}")
        images = sum(isinstance(part, dict) and part.get("type") == image_type for part in parts)
        if images > limits.media_items:
            raise cls.wrong(name, f"there are {images} images, and the limit is {limits.media_items}")

    @classmethod
    def check_schemas(cls, fields: Mapping[str, object], limits: Limits) -> None:
        """Takes the fields that hold tools and schemas, before they are validated."""
        sizes = {name: len(msgspec.json.encode(value)) for name, value in fields.items()}
        total_size = sum(sizes.values())
        if total_size > limits.schema_bytes:
            largest = max(sizes, key=lambda name: sizes[name])
            raise cls.wrong(largest, f"the schemas take {total_size} bytes, and the limit is {limits.schema_bytes}")


def nested_in(objects: Iterable[object], *keys: str) -> list[Any]:
    """Returns the items of the lists that these unvalidated objects have under any of the keys."""
    values = (item.get(key) for item in objects if isinstance(item, dict) for key in keys)
    return [inner for value in values if isinstance(value, list) for inner in value]


def part_count(objects: Iterable[object], *keys: str) -> int:
    """Counts the parts of unvalidated messages. As in a chat, one that has no list of parts counts as one."""
    return sum(len(nested_in([item], *keys)) or 1 for item in objects)


def as_parts(value: object, text_type: str) -> object:
    """Lets a string stand for a list of one text."""
    if not isinstance(value, str | list):
        raise ValueError("input should be a string or a list")
    return [{"type": text_type, "text": value}] if isinstance(value, str) else value
