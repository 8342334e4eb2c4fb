from typing import Literal

import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI, OpenAI

QUESTION = "What is the capital of France?"


class Capital(pydantic.BaseModel):
    """Names a capital."""

    city: Literal["Paris", "Rome"]


@pytest.fixture
def server(split):
    return {"base_url": f"{split.url}/v1", "api_key": "unused", "temperature": 0, "max_tokens": 48}


def test_a_chat_is_the_same_invoked_or_streamed(server):
    model = ChatOpenAI(model="text", **server)
    text = model.invoke(QUESTION).content
    assert "Paris" in text
    assert "".join(chunk.content for chunk in model.stream(QUESTION)) == text


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output_gives_the_class(server, method):
    answer = ChatOpenAI(model="tools", **server).with_structured_output(Capital, method=method).invoke(QUESTION)
    assert isinstance(answer, Capital)


def test_a_tools_result_goes_back_to_the_model(server):
    model = ChatOpenAI(model="tools", **server)
    called = model.bind_tools([Capital], tool_choice="Capital").invoke(QUESTION)
    result = ToolMessage("Right.", tool_call_id=called.tool_calls[0]["id"])
    assert model.invoke([HumanMessage(QUESTION), called, result]).usage_metadata["output_tokens"] > 0


def test_a_plain_completion(server):
    assert OpenAI(model="text", **server).invoke("The capital of France is").startswith(" Paris")
