"""A model's `defaults` apply to the requests that do not say, and to no others."""

import json
from contextlib import asynccontextmanager

import openai
import pytest
from msgspec.structs import replace

from quartet_server.contract.report import ModelReport
from quartet_server.contract.settings import GatewayModel, RequestDefaults
from quartet_server.wire.messages import Card, ScoringCard
from tests.unit.gateway.client_calls import ask
from tests.unit.gateway.scripted import CARDS, TOKENIZER, Worker, gateway_before

pytestmark = pytest.mark.timeout(60)

RECOMMENDED = {"temperature": 0.6, "top_k": 20}
TEMPLATE = "{{ enable_thinking }} {{ mood }}"


@asynccontextmanager
async def serving(**defaults):
    worker = Worker()
    worker.cards["org/chat"] = replace(CARDS["org/chat"], recommended_sampling=RECOMMENDED, chat_template=TEMPLATE)
    worker.cards["embed"] = Card("f", "embed", 4, TOKENIZER.to_str(), scoring=ScoringCard())
    worker.models["embed"] = ModelReport(state="ready", fingerprint="f", home="prefill")
    models = [GatewayModel(name=name, defaults=RequestDefaults(**defaults)) for name in ("org/chat", "embed")]
    async with gateway_before(worker, models=models) as gateway:
        yield gateway, worker


async def sent(gateway, worker, path="/v1/chat/completions", **fields):
    body = fields if fields.keys() & {"prompt", "input"} else {"messages": [{"role": "user", "content": "a"}], **fields}
    async with gateway.http.post(path, json={"model": "org/chat", **body}) as response:
        assert response.status == 200, await response.text()
    return worker.seen["generate"][-1].generation


async def notes(gateway):
    return json.loads((await gateway.get("/status")).text)["models"]["org/chat"].get("notes")


async def test_the_apis_sampling_stays_and_the_status_names_the_checkpoints():
    async with serving() as (gateway, worker):
        sampling = (await sent(gateway, worker)).sampling
        (note,) = await notes(gateway)
    assert (sampling.temperature, sampling.top_k) == (1, 0)
    assert "recommends temperature 0.6, top_k 20" in note


async def test_the_checkpoints_sampling_fills_in_what_a_request_leaves_out():
    cases = [
        ({}, (0.6, 20)),
        ({"temperature": None}, (0.6, 20)),
        ({"temperature": 1}, (1, 20)),
        ({"top_k": 0, "prompt": "a", "path": "/v1/completions"}, (0.6, 0)),
        ({"top_p": 0}, (0, 20)),
        ({"top_k": 3, "input": "a", "path": "/v1/responses"}, (0.6, 3)),
        ({"temperature": 0.1, "max_tokens": 5, "path": "/v1/messages"}, (0.1, 20)),
    ]
    async with serving(sampling="checkpoint") as (gateway, worker):
        for fields, expected in cases:
            sampling = (await sent(gateway, worker, **fields)).sampling
            assert (sampling.temperature, sampling.top_k) == expected, fields
        assert await notes(gateway) is None


async def test_a_request_overrides_the_templates_variables_one_by_one():
    cases = [
        ({}, "False calm"),
        ({"chat_template_kwargs": {"mood": "glad"}}, "False glad"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "True calm"),
        ({"reasoning_effort": "high"}, "True calm"),
    ]
    async with serving(chat_template_kwargs={"enable_thinking": False, "mood": "calm"}) as (gateway, worker):
        for fields, expected in cases:
            assert TOKENIZER.decode((await sent(gateway, worker, **fields)).prompt) == expected


async def test_a_variable_that_is_the_gateways_own_fails_the_model():
    async with serving(chat_template_kwargs={"messages": []}) as (gateway, _):
        with pytest.raises(openai.InternalServerError, match="chatTemplateKwargs cannot set `messages`"):
            await ask(gateway)


async def test_special_tokens_are_allowed_unless_the_request_says_no():
    async with serving(allow_special_tokens=True) as (gateway, worker):
        allowed = await sent(gateway, worker, "/v1/completions", prompt="<|start|>")
        refused = await sent(gateway, worker, "/v1/completions", prompt="<|start|>", allow_special_tokens=False)
    assert allowed.prompt == [TOKENIZER.token_to_id("<|start|>")]
    assert len(refused.prompt) > 1


async def test_inputs_are_truncated_unless_the_request_says_no():
    async with serving(truncate=True) as (gateway, _):
        reply = await gateway.client.embeddings.create(model="embed", input="the cat " * 9)
        assert reply.usage.prompt_tokens == 4
        with pytest.raises(openai.BadRequestError, match="truncate"):
            await gateway.client.embeddings.create(model="embed", input="the cat " * 9, extra_body={"truncate": False})
