"""Old and new pods serve together during a rollout, so the messages between them must keep their names on the wire."""

import json
from pathlib import Path

import msgspec
import pytest

from quartet_server.wire import messages

RELEASED = json.loads(Path(__file__).with_name("released_messages.json").read_text())
"""The layout of every message in release fd18eaa. Change it only together with `WIRE_VERSION`."""
ADDED_FIELDS = {
    (messages.Generation, "adapter"),
    (messages.Read, "resumed"),
    (messages.ScoringCard, "width"),
    (messages.ScoringCard, "prompts"),
    (messages.ScoringCard, "forms"),
    (messages.ScoringCard, "activation"),
    (messages.Score, "route"),
    (messages.Score, "prompt_tokens"),
    (messages.Prefill, "takes_offer"),
    (messages.Pull, "takes_offer"),
    (messages.MediaRef, "two_way"),
    (messages.Encode, "video"),
    (messages.Encode, "cache_salt"),
    (messages.Card, "video_token"),
    (messages.Card, "video_template"),
    (messages.Card, "response_template"),
    (messages.Card, "recommended_sampling"),
    (messages.Generation, "stop_tokens"),
    (messages.Generation, "min_tokens"),
    (messages.Generation, "cache_salt"),
    (messages.Generation, "prompt_logprobs"),
    (messages.Tokens, "prompt_logprobs"),
    (messages.Tokens, "ticks"),
    (messages.Encode, "vad_filter"),
    (messages.TranscriptionOptions, "aligned_ticks"),
    (messages.TranscriptionCard, "aligns"),
}
"""A pod of the release passes over these and never sends them, so each must have a default."""


def layout(message_type):
    """A message's tag and its fields' names as they are encoded, with those of the messages inside it.

    The name of a class with no tag is not encoded, so it is left out and is free to change.
    """

    def structs_in(info):
        if isinstance(info, msgspec.inspect.StructType):
            return [info]
        inner = [getattr(info, name, None) for name in ("item_type", "value_type")]
        inner += [*getattr(info, "types", ()), *getattr(info, "item_types", ())]
        return [struct for part in inner if part for struct in structs_in(part)]

    def describe(info):
        released = [field for field in info.fields if field.required or (info.cls, field.name) not in ADDED_FIELDS]
        fields = {field.encode_name: [describe(struct) for struct in structs_in(field.type)] for field in released}
        return {"tag": info.tag, "tag_field": info.tag_field, "array_like": info.array_like, "fields": fields}

    return describe(msgspec.inspect.type_info(message_type))


def layouts():
    """Each request's layout by its path, and each reply's by its tag."""
    requests = {request.PATH: layout(request) for request in messages.Request.__args__}
    replies = {reply.__struct_config__.tag: layout(reply) for reply in messages.Reply.__args__}
    return requests | replies


def test_the_paths_and_tags_are_those_of_the_release():
    only_on_request = {"Isolated", "KvOffer", "EmbeddingOffer"}  # a pod of the release never asks for these
    assert layouts().keys() - only_on_request == RELEASED.keys()


@pytest.mark.parametrize("message", RELEASED)
def test_a_message_has_the_field_names_of_the_release(message):
    assert layouts()[message] == RELEASED[message]
