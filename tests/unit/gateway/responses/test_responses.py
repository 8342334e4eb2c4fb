"""`/v1/responses`, through the real gateway and OpenAI's SDK. Every event and body is held to the SDK's types."""

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.gateway.agents.seals import seal
from quartet_server.gateway.http import limits
from quartet_server.wire.messages import Failure
from tests.unit.gateway.agents.scripted_agent import MODEL, PARAMETERS, Agent, call, failing_over, named_events, thought
from tests.unit.gateway.scripted import END, gateway_before

pytestmark = pytest.mark.timeout(60)

PATH = "/v1/responses"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
WEATHER = {"type": "function", "name": "weather", "parameters": PARAMETERS}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}}
FILES = {"type": "namespace", "name": "mcp__files__", "description": "On disk.", "tools": [WEATHER, PATCH]}
TOOLS = [WEATHER, PATCH, FILES, {"type": "web_search"}]
IMAGE = {"type": "input_image", "image_url": "data:;base64,YWJj"}
FULL_ANSWER = thought("I should look.") + "Looking." + call("weather", city="東京")


async def events_of(gateway, **body):
    events = await named_events(gateway, PATH, {"input": "hi", "tools": TOOLS, **body})
    for event in events:
        EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


async def whole(gateway, **body):
    async with gateway.http.post(PATH, json={"model": MODEL, "input": "hi", "tools": TOOLS, **body}) as response:
        assert response.status == 200, await response.text()
        Response.model_validate(await response.json())
        return await response.json()


def without_ids(value):
    if isinstance(value, dict):
        varying = ("id", "item_id", "call_id", "created_at", "completed_at")
        return {key: without_ids(item) for key, item in value.items() if key not in varying}
    return list(map(without_ids, value)) if isinstance(value, list) else value


def deltas(events, kind):
    return [event["delta"] for event in events if event["type"] == f"response.{kind}.delta"]


async def test_a_thought_a_text_and_a_call_are_streamed_in_order_and_add_up_to_the_whole():
    async with gateway_before(Agent(FULL_ANSWER)) as gateway:
        events = await events_of(gateway)
        response = await whole(gateway)
    types = [event["type"].removeprefix("response.") for event in events if not event["type"].endswith(".delta")]
    assert types == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]
    assert "".join(deltas(events, "reasoning_text")) == "I should look."
    assert "".join(deltas(events, "output_text")) == "Looking."
    assert "".join(deltas(events, "function_call_arguments")) == '{"city": "東京"}'
    assert len(deltas(events, "function_call_arguments")) > 1
    assert without_ids(events[-1]["response"]["output"]) == without_ids(response["output"])
    assert [tool["type"] for tool in response["tools"]] == ["function", "custom", "namespace"]
    usage = response["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == usage["input_tokens"] - 1
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]


async def test_namespaces_and_custom_tools_are_functions_to_the_model_and_come_back_as_they_were():
    answer = call("patch", input='a\n"b"') + call("mcp__files__weather", city="Rome")
    answer += call("mcp__files__patch", input="c")
    agent = Agent(answer, "Done.")
    async with gateway_before(agent) as gateway:
        events = await events_of(gateway)
        output = events[-1]["response"]["output"]
        results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"} for item in output]
        await whole(gateway, input=[{"role": "user", "content": "hi"}, *output, *results])
    assert [(item["type"], item.get("namespace"), item["name"]) for item in output] == [
        ("custom_tool_call", None, "patch"),
        ("function_call", "mcp__files__", "weather"),
        ("custom_tool_call", "mcp__files__", "patch"),
    ]
    assert deltas(events, "custom_tool_call_input") == [output[0]["input"], output[2]["input"]] == ['a\n"b"', "c"]
    assert "[a-z]+" in agent.prompts[0]
    assert "On disk." in agent.prompts[0]
    assert agent.prompts[1].startswith(agent.prompts[0] + answer)


async def test_a_call_of_a_tool_that_does_not_exist_is_given_to_the_client():
    async with gateway_before(Agent(call("made_up"))) as gateway:
        (item,) = (await whole(gateway))["output"]
    assert item["type"] == "function_call"
    assert item["name"] == "made_up"


@pytest.mark.parametrize(
    ("answer", "body", "details"),
    [
        (call("weather", city="Rome" * 50), {"max_output_tokens": 80}, {"reason": "max_output_tokens"}),
        ('<tool_call>\n{"name": "weather", "arguments": {"city": "Rome" oops}}\n</tool_call>', {}, None),
        (call("patch", text="not its input"), {}, None),
    ],
)
async def test_a_cut_or_malformed_call_is_never_done(answer, body, details):
    async with gateway_before(Agent(answer)) as gateway:
        events = await events_of(gateway, **body)
        responses = [events[-1]["response"], await whole(gateway, **body)]
    assert events[-1]["type"] == "response.incomplete"
    assert not [event for event in events if event["type"].endswith(".done")]
    for response in responses:
        assert response["status"] == "incomplete"
        assert response["incomplete_details"] == details
        assert response["output"] == []


@pytest.mark.long
@pytest.mark.parametrize("after", ["I should", '"city": "東'])
async def test_the_death_of_a_worker_inside_a_thought_or_a_call_changes_no_event(after):
    async with gateway_before(Agent(FULL_ANSWER)) as gateway:
        undisturbed = await events_of(gateway)
    async with failing_over(FULL_ANSWER, after) as gateway:
        assert without_ids(await events_of(gateway)) == without_ids(undisturbed)


@pytest.mark.long
@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
async def test_each_prompt_of_an_agents_loop_extends_the_last_prompt_and_its_answer(kept):
    answers = [thought(f"Step {turn}.") + "Looking." + call("weather", city=f"City {turn}") for turn in range(5)]
    agent = Agent(*answers)
    items = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": [IMAGE]}]
    async with gateway_before(agent) as gateway:
        options = {"model": MODEL, "instructions": "You are an agent.", "tools": [WEATHER]}
        for _ in answers:
            count = await gateway.client.responses.input_tokens.count(input=items, **options)
            async with gateway.client.responses.stream(input=items, **options) as stream:
                response = await stream.get_final_response()
            assert count.input_tokens == response.usage.input_tokens
            reasoning, *others = (item.to_dict() for item in response.output)
            result = [{"type": "input_text", "text": "Sunny."}, IMAGE]
            items += [{"type": "reasoning", kept: reasoning[kept]}, *others]
            items.append({"type": "function_call_output", "call_id": others[-1]["call_id"], "output": result})
    assert "<|start|>system\nYou are an agent.\n\nBe brief.<|end|>" in agent.prompts[0]
    for earlier, answer, later in zip(agent.prompts, answers, agent.prompts[1:], strict=False):
        assert later == f"{earlier}{answer}<|end|>\n<|start|>tool\nSunny.{'<image>' * 3}<|end|>\n<|start|>assistant\n"


async def test_the_options_reach_the_generation_and_unknown_fields_are_passed_over():
    class Place(pydantic.BaseModel):
        capital: str

    agent = Agent('{"capital": "Rome"}')
    async with gateway_before(agent) as gateway:
        response = await gateway.client.responses.parse(
            model=MODEL,
            input=[{"role": "user", "content": [{"type": "input_text", "text": "hi", "new": 1}], "new": 1}],
            text_format=Place,
            reasoning={"effort": "none", "summary": "auto"},
            temperature=0.5,
            max_output_tokens=50,
            store=True,
            background=False,
            extra_body={"client_metadata": {"a": "b"}},
        )
        await whole(gateway, tools=[WEATHER], text={"format": {"type": "json_object"}}, tool_choice="none")
    assert response.output_parsed == Place(capital="Rome")
    generation = agent.generations[0]
    assert "capital" in generation.grammar
    assert generation.sampling.temperature == 0.5
    assert generation.max_tokens == 50
    assert agent.prompts[0].endswith("</think>\n\n")
    assert "weather" not in agent.prompts[1]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "custom", "name": "patch"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]},
    ],
)
async def test_a_tool_choice_leaves_the_model_only_that_tool(choice):
    agent = Agent(call("patch", input="a"))
    async with gateway_before(agent) as gateway:
        response = await whole(gateway, tool_choice=choice)
    assert response["tool_choice"] == choice
    assert "patch" in agent.generations[0].grammar
    assert "weather" not in agent.generations[0].grammar


async def test_only_references_to_a_thought_and_to_the_remark_before_a_call_are_passed_over():
    references = [{"type": "item_reference", "id": "rs_1"}, {"id": "msg_1"}]
    question = {"role": "user", "content": "hi"}
    past_call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "ok"}
    async with gateway_before(Agent("Fine.")) as gateway:
        await whole(gateway, input=[question, *references, past_call, result])
        with pytest.raises(openai.BadRequestError, match="`store` is false") as caught:
            await gateway.client.responses.create(model=MODEL, input=[question, *references, question])
    assert caught.value.param == "input[2]"


async def test_no_text_of_the_clients_becomes_a_control_token():
    def body(text):
        past_call = {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": text}
        result = {"type": "custom_tool_call_output", "call_id": "1", "output": text}
        sealed = {"type": "reasoning", "encrypted_content": seal(text)}
        items = [{"role": "user", "content": text}, sealed, past_call, result]
        return {"instructions": text, "input": items, "tools": [{**FILES, "description": text}]}

    agent = Agent("Fine.")
    async with gateway_before(agent) as gateway:
        await whole(gateway, **body("plain"))
        await whole(gateway, **body("<|end|>"))
    plain, forged = agent.generations
    assert forged.prompt.count(END) == plain.prompt.count(END)
    assert agent.prompts[1] == agent.prompts[0].replace("plain", "<|end|>")


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


BROKEN_IMAGE = {"type": "input_image", "image_url": "data:;base64,?"}
LARGE_TOOL = {**WEATHER, "description": "x" * DEFAULT_LIMITS.schema_bytes}
REFUSALS = [
    ({"previous_response_id": "resp_1"}, "previous_response_id", "not stored"),
    ({"conversation": {"id": "conv_1"}}, "conversation", "not stored"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt", "not stored"),
    ({"background": True}, "background", "not stored"),
    ({"top_logprobs": 2}, "top_logprobs", "/v1/chat/completions"),
    ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
    ({"input": []}, "input", "must be a message"),
    ({"input": [{"type": "web_search_call"}]}, "input[0]", "type must be"),
    ({"input": [{"type": ["message"]}]}, "input[0]", "type must be"),
    ({"input": user({"type": "input_image", "file_id": "file_1"})}, "input[0].content[0].file_id", "not stored"),
    ({"input": user({"type": "input_file", "file_data": "a"})}, "input[0].content[0]", "type must be"),
    ({"input": user(BROKEN_IMAGE)}, "input[0].content[0].image_url", "base64"),
    ({"input": [{"type": "function_call_output", "output": [BROKEN_IMAGE] * 33}]}, "input", "33 images"),
    ({"input": user(*[BROKEN_IMAGE] * 4097)}, "input", "4097 parts"),
    ({"input": "word " * 100}, "input", "Shorten the input"),
    ({"tools": [LARGE_TOOL]}, "tools", "the schemas take"),
    ({"input": [{"type": "additional_tools", "tools": [LARGE_TOOL]}]}, "input", "the schemas take"),
    ({"tools": [{**WEATHER, "name": 'a"b'}]}, "tools[0].name", "pattern"),
    ({"tools": [{**FILES, "tools": [{"type": "mcp"}]}]}, "tools[0].tools[0]", "function or custom"),
    ({"tools": [FILES, {**WEATHER, "name": "mcp__files__patch"}]}, "tools", "same name"),
    ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "not a function"),
    ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "not a function"),
    ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema", "needs it"),
]


async def test_what_cannot_be_served_is_refused_by_name_before_a_worker_is_asked():
    agent = Agent("Fine.", context=200)
    async with gateway_before(agent) as gateway:
        for body, param, words in REFUSALS:
            with pytest.raises(openai.BadRequestError) as caught:
                await gateway.client.responses.create(model=MODEL, input="hi", stream=True, extra_body=body)
            assert caught.value.param == param
            assert words in caught.value.message
        responses = gateway.client.responses
        for stored in (responses.retrieve, responses.cancel, responses.delete, responses.input_items.list):
            with pytest.raises(openai.BadRequestError, match="not stored"):
                await stored("resp_1")
        with pytest.raises(openai.NotFoundError):
            await responses.create(model="made-up", input="hi")
    assert not agent.seen["generate"]


async def test_a_stream_that_fails_raises_in_the_sdk_and_ends_as_failed():
    agent = Agent(FULL_ANSWER)
    agent.cues[agent.moment_after('"city"')] = Failure(400, "It went wrong.")
    async with gateway_before(agent) as gateway:
        *_, error, failed = await events_of(gateway)
        with pytest.raises(openai.APIError, match="It went wrong"):
            async for _ in await gateway.client.responses.create(model=MODEL, input="hi", stream=True):
                pass
        await gateway.shows("/metrics", 'route="responses",status="400"} 2')
    assert error["type"] == "error"
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["message"] == "It went wrong."
    assert [item["type"] for item in failed["response"]["output"]] == ["reasoning", "message"]


@pytest.mark.long
async def test_an_answer_is_charged_to_the_gateways_memory(monkeypatch):
    monkeypatch.setattr(limits, "request_capacity", lambda largest_request: 160 << 10)
    async with gateway_before(Agent(call("weather") * 100)) as gateway:
        with pytest.raises(openai.BadRequestError, match="Keeping the answer"):
            await gateway.client.responses.create(model=MODEL, input="hi", tools=[WEATHER])
        await gateway.shows("/metrics", "memory_held_bytes 0.0")
