"""`/v1/messages`, through the real gateway and Anthropic's SDK. Every event and body is held to the SDK's types."""

import io
from contextlib import asynccontextmanager

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.gateway.http import limits
from quartet_server.wire.messages import Failure
from tests.unit.gateway.agents.scripted_agent import MODEL, PARAMETERS, Agent, call, failing_over, named_events, thought
from tests.unit.gateway.scripted import gateway_before

pytestmark = pytest.mark.timeout(60)

PATH = "/v1/messages"
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
WEATHER = {"name": "weather", "input_schema": PARAMETERS}
QUESTION = {"role": "user", "content": "hi"}
BODY = {"model": MODEL, "max_tokens": 500, "messages": [QUESTION], "tools": [WEATHER]}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "YWJj"}}
FULL_ANSWER = thought("I should look.") + "Looking." + call("weather", city="東京")


@asynccontextmanager
async def serving(agent):
    async with (
        gateway_before(agent) as gateway,
        anthropic.AsyncAnthropic(base_url=gateway.url, api_key="-", max_retries=0) as client,
    ):
        yield gateway, client


async def events_of(gateway, **body):
    events = await named_events(gateway, PATH, BODY | body)
    for event in events:
        EVENT.validate_python(event)
        for key in ("message", "content_block"):
            event.get(key, {}).pop("id", None)
    return events


async def whole(gateway, **body):
    async with gateway.http.post(f"{PATH}?beta=true", json=BODY | body) as response:
        assert response.status == 200, await response.text()
        return Message.model_validate(await response.json())


def content_of(message):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]


async def test_a_thought_a_text_and_a_call_are_streamed_in_order_and_add_up_to_the_whole():
    agent = Agent(FULL_ANSWER)
    async with serving(agent) as (gateway, client):
        events = await events_of(gateway)
        message = await whole(gateway)
        async with client.messages.stream(**BODY) as stream:
            streamed = await stream.get_final_message()
    blocks = ["content_block_start", "content_block_stop"] * 3
    types = [event["type"] for event in events if event["type"] != "content_block_delta"]
    assert types == ["message_start", *blocks, "message_delta", "message_stop"]
    assert sum("partial_json" in event.get("delta", {}) for event in events) > 1
    thinking, text, use = message.content
    assert thinking.thinking == "I should look."
    assert thinking.signature
    assert text.text == "Looking."
    assert use.input == {"city": "東京"}
    assert content_of(streamed) == content_of(message)
    assert streamed.stop_reason == message.stop_reason == "tool_use"
    assert streamed.usage == message.usage
    assert message.usage.input_tokens == 1
    assert message.usage.cache_read_input_tokens == len(agent.generations[0].prompt) - 1


@pytest.mark.parametrize(
    ("body", "text", "reason", "sequence"),
    [
        ({}, "one; two", "end_turn", None),
        ({"max_tokens": 1}, "on", "max_tokens", None),
        ({"stop_sequences": ["x", "; "]}, "one", "stop_sequence", "; "),
    ],
)
async def test_a_message_says_why_it_stopped(body, text, reason, sequence):
    async with gateway_before(Agent("one; two")) as gateway:
        message = await whole(gateway, **body)
    assert message.content[0].text == text
    assert message.stop_reason == reason
    assert message.stop_sequence == sequence


@pytest.mark.parametrize(
    ("answer", "body"),
    [
        (call("weather", city="Rome" * 50), {"max_tokens": 80}),
        ('<tool_call>\n{"name": "weather", "arguments": {"city": "Rome" oops}}\n</tool_call>', {}),
    ],
)
async def test_a_cut_or_malformed_call_is_never_stopped_as_a_whole_one_is(answer, body):
    async with serving(Agent(answer)) as (gateway, client):
        events = await events_of(gateway, **body)
        message = await whole(gateway, **body)
        async with client.messages.stream(**BODY | body) as stream:
            streamed = await stream.get_final_message()
    assert "content_block_stop" not in [event["type"] for event in events]
    assert streamed.stop_reason == message.stop_reason == "max_tokens"
    assert message.content == []


@pytest.mark.long
@pytest.mark.parametrize("after", ["I should", '"city": "東'])
async def test_the_death_of_a_worker_inside_a_thought_or_a_call_changes_no_event(after):
    async with gateway_before(Agent(FULL_ANSWER)) as gateway:
        undisturbed = await events_of(gateway)
    async with failing_over(FULL_ANSWER, after) as gateway:
        assert await events_of(gateway) == undisturbed


@pytest.mark.long
@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_each_prompt_of_an_agents_loop_extends_the_last_prompt_and_its_answer(display):
    """The loop is as Claude Code's: its billing header changes, and it puts system messages among the others."""
    answers = [thought(f"Step {turn}.") + "Looking." + call("weather", city=f"City {turn}") for turn in range(5)]
    agent = Agent(*answers)
    messages = [QUESTION]
    async with serving(agent) as (_, client):
        for turn in range(len(answers)):
            system = [f"x-anthropic-billing-header: cc_version=2; cch={turn};", "You are an agent.", "Be brief."]
            options = {
                "model": MODEL,
                "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system],
                "messages": messages,
                "tools": [WEATHER],
                "thinking": {"type": "adaptive", "display": display},
            }
            count = await client.messages.count_tokens(**options)
            async with client.messages.stream(max_tokens=500, **options) as stream:
                message = await stream.get_final_message()
            assert count.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens
            assert message.content[0].thinking == ("" if display == "omitted" else f"Step {turn}.")
            result = {"type": "tool_result", "tool_use_id": message.content[-1].id}
            result["content"] = [{"type": "text", "text": "Sunny."}, IMAGE]
            messages.append({"role": "assistant", "content": message.content})
            messages += [{"role": "user", "content": [result]}, {"role": "system", "content": "Go on."}]
    assert "<|start|>system\nYou are an agent.\n\nBe brief.<|end|>" in agent.prompts[0]
    added = (
        f"<|end|>\n<|start|>tool\nSunny.{'<image>' * 3}<|end|>\n<|start|>system\nGo on.<|end|>\n<|start|>assistant\n"
    )
    for earlier, answer, later in zip(agent.prompts, answers, agent.prompts[1:], strict=False):
        assert later == earlier + answer + added


@pytest.mark.long
async def test_the_sdks_tool_runner_goes_on_without_the_stored_thread_that_it_asks_for():
    @anthropic.beta_async_tool
    async def weather(city: str) -> str:
        """Gets the weather."""
        return f"Sunny in {city}."

    agent = Agent(call("weather", city="Rome"), "It is sunny.")
    async with serving(agent) as (_, client):
        message = await client.beta.messages.tool_runner(**BODY | {"tools": [weather]}).until_done()
    assert message.content[0].text == "It is sunny."
    assert agent.prompts[1].startswith(agent.prompts[0])
    assert "Sunny in Rome." in agent.prompts[1]


async def test_a_failed_result_a_document_and_a_prefill_reach_the_prompt():
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "It rains."}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "No such city.", "is_error": True}
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    messages = [QUESTION, {"role": "assistant", "content": [use]}, {"role": "user", "content": [document, result]}]
    agent = Agent(" rainy.")
    async with gateway_before(agent) as gateway:
        message = await whole(gateway, messages=[*messages, {"role": "assistant", "content": "It is"}])
    assert message.content[0].text == " rainy."
    assert agent.prompts[0].endswith(
        "<|start|>tool\nThe tool failed.\n\nNo such city.<|end|>\n"
        "<|start|>user\nNotes\n\nIt rains.<|end|>\n<|start|>assistant\nIt is"
    )


async def test_the_options_reach_the_generation_and_unknown_fields_are_passed_over():
    agent = Agent(call("weather", city="Rome") * 2)
    other = {**WEATHER, "name": "other", "defer_loading": True}
    async with gateway_before(agent) as gateway:
        forced = await whole(gateway, tools=[WEATHER, other], tool_choice={"type": "tool", "name": "weather"})
        single = await whole(gateway, tool_choice={"type": "auto", "disable_parallel_tool_use": True}, top_k=5)
        both = await whole(gateway, thinking={"type": "disabled"}, context_management={"edits": [{"type": "new"}]})
        output_config = {"format": {"type": "json_schema", "schema": {"const": "capital"}}}
        await whole(gateway, tool_choice={"type": "none"}, output_config=output_config)
    assert [len(message.content) for message in (forced, single, both)] == [1, 1, 2]
    assert "weather" in agent.generations[0].grammar
    assert "other" not in agent.generations[0].grammar
    assert agent.generations[1].sampling.top_k == 5
    assert agent.prompts[2].endswith("</think>\n\n")
    assert "capital" in agent.generations[3].grammar
    assert "weather" not in agent.prompts[3]


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


BROKEN_IMAGE = {"type": "image", "source": {"type": "base64", "data": "?"}}
REFUSALS = [
    ({"max_tokens": None}, "`max_tokens` is required"),
    ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "not stored"),
    ({"container": "container_1"}, "nothing is stored"),
    ({"mcp_servers": [{"name": "files"}]}, "`mcp_servers` is not supported"),
    (user(), "none has any content"),
    (user({"type": "image", "source": {"type": "file", "file_id": "file_1"}}), "files are not stored"),
    (user({"type": "document", "source": {"type": "base64", "data": "YWJj"}}), "must be plain text"),
    (user({"type": "server_tool_use"}), "`messages[0].content[0]`: a block's type must be"),
    (user({"type": "tool_use", "id": "1", "name": "weather"}), 'the role "assistant"'),
    (user(BROKEN_IMAGE), "`messages[0].content[0].source.data`: the file is not valid base64"),
    (user({"type": "tool_result", "content": [BROKEN_IMAGE] * 33}), "33 images"),
    (user(BROKEN_IMAGE, {"type": "tool_result", "content": [BROKEN_IMAGE] * 4096}), "4097 parts"),
    (user({"type": "text", "text": "word " * 100}), "prompt is too long"),
    ({"tools": [{**WEATHER, "description": "x" * DEFAULT_LIMITS.schema_bytes}]}, "the schemas take"),
    ({"tools": [{**WEATHER, "name": 'a"b'}]}, "`tools[0].name`"),
    ({"tools": [WEATHER, WEATHER]}, "same name"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "built-in tools"),
    ({"tool_choice": {"type": "tool", "name": "other"}}, "not in `tools`"),
    ({"stop_sequences": ["a"] * 33}, "`stop_sequences`"),
]


async def test_what_cannot_be_served_is_refused_by_name_before_a_worker_is_asked():
    agent = Agent("Fine.", context=200)
    async with serving(agent) as (_, client):
        for body, words in REFUSALS:
            with pytest.raises(anthropic.BadRequestError) as caught:
                await client.messages.create(**BODY, stream=True, extra_body=body)
            assert words in ErrorResponse.model_validate(caught.value.body).error.message
    assert not agent.seen["generate"]


async def test_every_error_has_anthropics_shape_and_a_key_may_be_in_either_header(monkeypatch):
    monkeypatch.setenv("QUARTET_API_KEY", "right")
    key = {"x-api-key": "right"}

    async def outcome(method, path, headers, **options):
        async with gateway.http.request(method, path, headers=headers, **options) as response:
            body = await response.json()
        assert body["type"] == ("message" if response.status == 200 else "error")
        return response.status, body.get("error", {}).get("type")

    async with gateway_before(Agent("Fine.")) as gateway:
        for headers in (key, {"authorization": "Bearer right"}, {"authorization": "Bearer other", **key}):
            assert await outcome("POST", PATH, headers, json=BODY) == (200, None)
        for headers in ({}, {"x-api-key": ""}, {"x-api-key": "wrong"}, {"x-api-key": "token"}):
            assert await outcome("POST", f"{PATH}/count_tokens", headers, json=BODY) == (401, "authentication_error")
        assert await outcome("POST", PATH, key, data="{") == (400, "invalid_request_error")
        assert await outcome("POST", PATH, key, json=BODY | {"model": "made-up"}) == (404, "not_found_error")
        assert await outcome("POST", f"{PATH}/batches", key) == (404, "not_found_error")
        assert await outcome("GET", PATH, key) == (405, "invalid_request_error")
        too_large = io.BytesIO(bytes(DEFAULT_LIMITS.body_bytes + 1))
        assert await outcome("POST", PATH, key, data=too_large) == (413, "request_too_large")
        monkeypatch.setattr(limits, "MAX_OPEN_REQUESTS", 0)
        assert await outcome("POST", PATH, key, json=BODY) == (429, "rate_limit_error")


async def test_a_stream_that_fails_raises_in_the_sdk():
    agent = Agent("It is sunny.")
    agent.cues["token 3"] = Failure(400, "It went wrong.")
    async with serving(agent) as (_, client):
        stream = await client.messages.create(**BODY, stream=True)
        with pytest.raises(anthropic.APIStatusError) as caught:
            async for _ in stream:
                pass
    assert ErrorResponse.model_validate(caught.value.body).error.message == "It went wrong."
