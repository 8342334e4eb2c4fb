"""Both dialects' events, for any list of a pipeline's events, against the SDKs' types and accumulators."""

import json

import msgspec
import pydantic
import pytest
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given, settings
from hypothesis import strategies as st
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent

from quartet_server.gateway.agents.blocks import BlockReader
from quartet_server.gateway.anthropic.shaper import MessageShaper
from quartet_server.gateway.openai.routes import error_body
from quartet_server.gateway.pipelines.events import (
    ArgumentsDelta,
    CallStart,
    Finish,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    Usage,
)
from quartet_server.gateway.responses.request import ResponsesRequest
from quartet_server.gateway.responses.shaper import ResponseShaper

RESPONSES_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
MESSAGES_EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
_WORDS = st.text('a日🙂"}\n', min_size=1, max_size=5).filter(str.strip)


@st.composite
def answers(draw):
    """Returns a thought, a text, the arguments of the whole calls, whether one more broke, and their events."""
    thought = draw(st.just("") | _WORDS)
    text = draw(st.just("") | _WORDS)
    calls = draw(st.lists(st.dictionaries(_WORDS, _WORDS, max_size=2), max_size=3))
    breaks = draw(st.booleans())
    events = [*map(ReasoningDelta, thought), *(TextDelta(character, [], []) for character in text)]
    for number, arguments in enumerate(map(json.dumps, calls)):
        if draw(st.booleans()):
            events += [CallStart(str(number), "f"), *map(ArgumentsDelta, arguments)]
        events.append(ToolCallDelta(str(number), "f", arguments))
    if breaks:
        events += [CallStart("broken", "f"), ArgumentsDelta('{"a": "b"}')]
    return thought, text, calls, breaks, [*events, Finish("tool_calls" if calls else "stop")]


def shaped(shaper, events):
    """Returns the stream's events and the whole body, as a client parses them."""
    reader = BlockReader()
    stream = list(shaper.begin(9))
    for event in events:
        stream += [piece for change in reader.push(event) for piece in shaper.change(change)]
    stream += shaper.end(reader.finish, reader.has_broken_call, Usage(9, 5, 4, 2))
    return json.loads(msgspec.json.encode([stream, shaper.whole()], enc_hook=list))


@pytest.mark.long
@settings(max_examples=40)
@given(answers())
def test_a_response_holds_what_was_written(answer):
    thought, text, calls, breaks, events = answer
    request = ResponsesRequest.parse({"model": "m", "input": "hi", "tools": [{"type": "function", "name": "f"}]})
    stream, body = shaped(ResponseShaper(request, error_body), events)
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in stream:
        state.handle_event(RESPONSES_EVENT.validate_python(event))
    response = Response.model_validate(body)
    assert [event["item"] for event in stream if event["type"] == "response.output_item.done"] == body["output"]
    assert "".join(item.content[0].text for item in response.output if item.type == "reasoning") == thought
    assert response.output_text == text
    assert [json.loads(item.arguments) for item in response.output if item.type == "function_call"] == calls
    assert response.status == ("incomplete" if breaks else "completed")


@pytest.mark.long
@settings(max_examples=40)
@given(answers())
def test_a_message_holds_what_was_written(answer):
    thought, text, calls, breaks, events = answer
    stream, body = shaped(MessageShaper("m", shows_thoughts=True), events)
    streamed = None
    buffers = {}
    for event in map(MESSAGES_EVENT.validate_python, stream):
        streamed = accumulate_event(event=event, current_snapshot=streamed, json_bufs=buffers)
    message = Message.model_validate(body)
    assert [block.to_dict() for block in streamed.content[: -1 if breaks else None]] == body["content"]
    assert "".join(block.thinking for block in message.content if block.type == "thinking") == thought
    assert "".join(block.text for block in message.content if block.type == "text") == text
    assert [block.input for block in message.content if block.type == "tool_use"] == calls
    assert message.stop_reason == ("max_tokens" if breaks else "tool_use" if calls else "end_turn")
