"""The JSON bodies of requests. Each is read as the gateway would for every route. No file is fetched."""

from collections.abc import Iterator

from fuzz.documents import JSON
from fuzz.refusals import may_be_refused
from fuzz.targets import Target
from quartet_server.contract.settings import RequestDefaults
from quartet_server.gateway.anthropic import content
from quartet_server.gateway.anthropic.request import MessagesRequest
from quartet_server.gateway.http.body import measure_json, take_json
from quartet_server.gateway.openai.chat_messages import links_in
from quartet_server.gateway.openai.chat_request import ChatRequest
from quartet_server.gateway.openai.completion_route import CompletionRequest
from quartet_server.gateway.openai.encode_route import EncodeRequest
from quartet_server.gateway.openai.score_requests import ClassifyRequest, EmbeddingRequest, RerankRequest
from quartet_server.gateway.openai.speech_request import SpeechRequest
from quartet_server.gateway.openai.tokenize_routes import DetokenizeRequest, TokenizeRequest
from quartet_server.gateway.responses import items
from quartet_server.gateway.responses.request import ResponsesRequest
from quartet_server.gateway.text.schema_depth import reference_depth


def check(data: bytes) -> None:
    with may_be_refused():
        body = bytearray(data)
        measure_json(body)
        values = take_json(body)
        scoring = (EmbeddingRequest, RerankRequest, ClassifyRequest)
        for schema in (*scoring, EncodeRequest, SpeechRequest, TokenizeRequest, DetokenizeRequest):
            with may_be_refused():
                schema.parse(values)
        with may_be_refused():
            CompletionRequest.parse(values).to_completion(RequestDefaults())
        with may_be_refused():
            responses = ResponsesRequest.parse(values)
            if not items.links_in(responses.input):
                responses.to_conversation()
        with may_be_refused():
            messages = MessagesRequest.parse(values)
            if not list(content.links_in(messages.messages)):
                messages.to_conversation()
        chat = ChatRequest.parse(values)
        if not links_in(part for message in chat.messages for part in message.content):
            reference_depth(chat.to_conversation().response_schema or {})


def seeds() -> Iterator[bytes]:
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw==", "detail": "low"}}
    recording = {"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}}
    link = {"type": "audio_url", "audio_url": {"url": "http://localhost:8000/a.wav"}}
    schema = {"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a/anyOf/1"}, {"type": "null"}]}}, "$ref": "#/$defs/a"}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    question = {"role": "user", "content": [{"type": "text", "text": "Hi"}, image, recording]}
    calling = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "4"}]
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1, "logit_bias": {"7": -1}, "stop": ["a"], "n": 2}
    namespace = {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}
    call_item = {"type": "custom_tool_call", "call_id": "1", "name": "f", "namespace": "n", "input": "a"}
    output_item = {"type": "custom_tool_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "4"}]}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "4"}]}
    bodies: list[dict[str, object]] = [
        {"messages": [question], "logprobs": True, "top_logprobs": 2, "max_tokens": 9, **sampling},
        {"messages": calling, "tools": [tool], "tool_choice": tool, "stream": True, "stream_options": {}},
        {"messages": calling, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"messages": calling, "modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}},
        {"input": [{"role": "user", "content": "Hi"}, call_item, output_item], "tools": [namespace], "reasoning": {}},
        {"messages": [use, result], "system": "Hi", "tools": [{"name": "f", "input_schema": schema}], "max_tokens": 9},
        {"prompt": [[1, 2], "Hi"], "logprobs": 1, **sampling},
        {"content": [image, recording, link]},
        {"input": ["Hi"], "dimensions": 8, "encoding_format": "base64", "truncate": True},
        {"query": "Hi", "documents": ["a", {"text": "b"}], "top_n": 1},
        {"input": "Hi", "labels": ["a", "b"], "hypothesis_template": "About {}."},
        {"input": "Hi", "voice": {"id": "alloy"}, "speed": 1.5, "response_format": "wav"},
    ]
    yield from (JSON.encode({"model": "m", **body}) for body in bodies)
    yield '{"model": "m", "prompt": "é"}'.encode("utf-16")


TARGET = Target(check, seeds, JSON)
