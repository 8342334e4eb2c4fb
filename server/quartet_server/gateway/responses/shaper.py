"""An answer's blocks as the output items of a response, and as the events that build those up."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from quartet_server.gateway.agents.blocks import Block, Change, Closed, Grew, Opened
from quartet_server.gateway.agents.seals import seal
from quartet_server.gateway.agents.sending import BlockShaper, Json
from quartet_server.gateway.http.responses import ErrorBody
from quartet_server.gateway.pipelines.events import Finish, Usage
from quartet_server.gateway.responses.request import ResponsesRequest
from quartet_server.gateway.responses.tools import CustomTool, HostedTool, custom_input
from quartet_server.wire.errors import ServingError

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_TEXT_TYPES = {"thought": "reasoning_text", "text": "output_text"}


class ResponseShaper(BlockShaper):
    """A broken call gets no `done` event and no place in `output`, since clients run a call whatever its `status`."""

    def __init__(self, request: ResponsesRequest, error_body: ErrorBody) -> None:
        self._error_body = error_body
        self._tools = {tool.definition.name: tool for tool in request.offered}
        self._response = _new_response(request)
        self._output: list[Json] = []
        self._item: Json = {}
        """The open item, as it was announced."""
        self._output_index = -1
        self._sequence_numbers = itertools.count()
        self._lacks_an_input = False
        """The model called a custom tool without giving it its text."""

    def begin(self, prompt_tokens: int) -> Iterator[Json]:
        yield self._event("response.created", response=self._response)
        yield self._event("response.in_progress", response=self._response)

    def change(self, change: Change) -> Iterator[Json]:
        block = change.block
        match change:
            case Opened():
                self._output_index += 1
                self._item = self._new_item(block)
                yield self._event("response.output_item.added", output_index=self._output_index, item=self._item)
                if block.kind != "call":
                    yield self._item_event("content_part.added", content_index=0, part=_part(block, ""))
            case Grew() if block.kind != "call":
                yield self._text_event(block, "delta", delta=change.text)
            case Grew() if self._item["type"] == "function_call":
                yield self._item_event("function_call_arguments.delta", delta=change.text)
            case Closed() if block.kind != "call":
                yield from self._close_text(block, "incomplete" if change.is_cut else "completed")
            case Closed():
                yield from self._close_call(block.content)

    def end(self, finish: Finish, has_broken_call: bool, usage: Usage) -> Iterator[Json]:
        ending: Json
        if finish.reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        elif has_broken_call or self._lacks_an_input:
            ending = {"status": "incomplete"}  # the API has no reason that fits
        else:
            ending = {"status": "completed", "completed_at": int(time.time())}
        self._response = {**self._response, **ending, "output": self._output, "usage": _usage(usage)}
        yield self._event(f"response.{ending['status']}", response=self._response)

    def fail(self, error: ServingError) -> Iterator[Json]:
        """OpenAI's SDKs raise at an event that has an `error`, and Codex reads only `response.failed`."""
        body: Any = self._error_body(error)
        yield self._event("error", code=error.code, message=error.message, param=error.param, **body)
        if error.status == 429:
            code = "rate_limit_exceeded"
        else:
            code = "server_error" if error.status >= 500 else "invalid_prompt"
        failure = {"status": "failed", "error": {"code": code, "message": error.message}, "output": self._output}
        yield self._event("response.failed", response=self._response | failure)

    def whole(self) -> Json:
        return self._response

    def _new_item(self, block: Block) -> Json:
        item: Json
        if block.kind == "thought":
            item = {"type": "reasoning", "summary": [], "content": []}
        elif block.kind == "text":
            item = {"type": "message", "role": "assistant", "content": []}
        else:
            offered = self._tools.get(block.name)  # the client is given a made-up tool too, and can tell the model so
            item = {"call_id": block.call_id, "name": offered.tool.name if offered else block.name}
            if offered and offered.namespace:
                item["namespace"] = offered.namespace
            if offered and isinstance(offered.tool, CustomTool):
                item |= {"type": "custom_tool_call", "input": ""}
            else:
                item |= {"type": "function_call", "arguments": ""}
        return {"id": f"{_ID_PREFIXES[item['type']]}_{uuid.uuid4().hex}", **item, "status": "in_progress"}

    def _close_text(self, block: Block, status: str) -> Iterator[Json]:
        text = block.content
        part = _part(block, text)
        yield self._text_event(block, "done", text=text)
        yield self._item_event("content_part.done", content_index=0, part=part)
        sealed = {"encrypted_content": seal(text)} if block.kind == "thought" else {}
        yield self._done(content=[part], status=status, **sealed)

    def _close_call(self, arguments: str) -> Iterator[Json]:
        if self._item["type"] == "function_call":
            yield self._item_event("function_call_arguments.done", name=self._item["name"], arguments=arguments)
            yield self._done(arguments=arguments, status="completed")
            return
        text = custom_input(arguments)
        if text is None:
            self._lacks_an_input = True
            return
        yield self._item_event("custom_tool_call_input.delta", delta=text)
        yield self._item_event("custom_tool_call_input.done", input=text)
        yield self._done(input=text, status="completed")

    def _done(self, **fields: object) -> Json:
        self._output.append(self._item | fields)
        return self._event("response.output_item.done", output_index=self._output_index, item=self._output[-1])

    def _text_event(self, block: Block, step: str, **fields: object) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._item_event(f"{_TEXT_TYPES[block.kind]}.{step}", content_index=0, **fields)

    def _item_event(self, name: str, /, **fields: object) -> Json:
        return self._event(f"response.{name}", item_id=self._item["id"], output_index=self._output_index, **fields)

    def _event(self, event_type: str, **fields: object) -> Json:
        return {"type": event_type, "sequence_number": next(self._sequence_numbers), **fields}


def _new_response(request: ResponsesRequest) -> Json:
    """A response repeats its request's settings, as they were applied."""
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": request.model,
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "instructions": request.instructions,
        "max_output_tokens": request.max_output_tokens,
        "metadata": request.metadata,
        "parallel_tool_calls": request.parallel_tool_calls,
        "previous_response_id": None,
        "store": False,
        "temperature": request.temperature,
        "text": {"format": request.text.format.echo()},
        "tool_choice": request.tool_choice.echo(),
        "tools": [tool.model_dump() for tool in request.tools if not isinstance(tool, HostedTool)],
        "top_p": request.top_p,
        "truncation": "disabled",
    }


def _part(block: Block, text: str) -> Json:
    part: Json = {"type": _TEXT_TYPES[block.kind], "text": text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
