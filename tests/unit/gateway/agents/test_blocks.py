"""From a choice's events to its blocks."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.gateway.agents.blocks import BlockReader, Closed, Grew, Opened
from quartet_server.gateway.pipelines.events import (
    ArgumentsDelta,
    CallStart,
    Finish,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)

ARGUMENTS = '{"a": {"b": "} 日本"}, "c": {} }'


def text(value):
    return TextDelta(value, [], [])


def read(*events):
    """Returns each block as its kind, what it gave out, and whether it closed. Also tells whether a call broke."""
    reader = BlockReader()
    blocks = []
    for change in (change for event in events for change in reader.push(event)):
        match change:
            case Opened():
                blocks.append([change.block.kind, "", False])
            case Grew():
                blocks[-1][1] += change.text
            case Closed():
                assert change.block.content == blocks[-1][1]
                blocks[-1][2] = True
    return [tuple(block) for block in blocks], reader.has_broken_call


def test_blocks_keep_their_order_and_white_space_alone_makes_none():
    blocks, broke = read(
        *(text(""), ReasoningDelta("h"), text(""), ReasoningDelta("m"), text("\n"), text("so"), text(" ")),
        *(ToolCallDelta("1", "f", "{}"), text("\n"), ToolCallDelta("2", "f", ARGUMENTS), text("\n")),
        Finish("tool_calls"),
    )
    assert blocks == [("thought", "hm", True), ("text", "\nso ", True), ("call", "{}", True), ("call", ARGUMENTS, True)]
    assert not broke


@given(st.sets(st.integers(1, len(ARGUMENTS) - 1)))
def test_arguments_are_given_out_as_they_come_but_parse_only_once_the_call_is_whole(cuts):
    edges = [0, *sorted(cuts), len(ARGUMENTS)]
    written = [CallStart("1", "f"), *(ArgumentsDelta(ARGUMENTS[a:b]) for a, b in pairwise(edges))]
    assert read(*written, ToolCallDelta("1", "f", ARGUMENTS), Finish("tool_calls")) == (
        [("call", ARGUMENTS, True)],
        False,
    )

    ((_, given_out, closed),), broke = read(*written, Finish("stop"))
    assert broke
    assert not closed
    assert given_out.startswith('{"a": {"b": "} 日本"}, "c":')
    with pytest.raises(json.JSONDecodeError):
        json.loads(given_out)


def test_a_call_that_breaks_before_its_arguments_is_not_announced():
    """Clients take empty arguments for an empty object."""
    assert read(CallStart("1", "f"), Finish("length")) == ([], True)


@pytest.mark.parametrize(
    ("valid", "rest"),
    [('{"a": "one', '\ntwo"}'), ('{"a": [true, -1.5e3, "\\u00e9"]', " oops}"), ('{"a":', " none}"), ('{"a": 1', "} x")],
)
def test_arguments_stop_where_they_can_no_longer_become_json(valid, rest):
    written = map(ArgumentsDelta, valid + rest)
    assert read(CallStart("1", "f"), *written, Finish("stop")) == ([("call", valid, False)], True)
