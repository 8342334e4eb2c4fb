"""Requests for models that are loading, asleep, failed or short of a stage."""

import json

import openai
import pytest
from msgspec.structs import replace

from quartet_server.contract.report import ModelReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import GatewayModel
from tests.unit.gateway.client_calls import ask, image, said, transcribe
from tests.unit.gateway.scripted import ANSWER, CARDS, MODELS, TOKENIZER, Worker, gateway_before, until

pytestmark = pytest.mark.timeout(60)


async def test_a_request_is_held_while_its_model_loads(worker):
    ready = worker.models
    worker.models = dict.fromkeys(worker.models, ModelReport(state="loading"))
    async with gateway_before(worker) as gateway:
        asking = ask(gateway)
        await gateway.shows("/metrics", "held_requests 1.0")
        assert (await gateway.get("/readyz")).status == 503
        worker.models = ready
        assert await said(asking) == ANSWER
        assert (await gateway.get("/readyz")).status == 200


async def test_a_stage_with_no_pod_refuses_at_the_deadline_and_only_those_who_need_it():
    async with gateway_before(Worker(Role.PREFILL, Role.DECODE), hold_seconds=0.05) as gateway:
        await gateway.shows("/v1/models/org/chat", "task")
        assert await said(ask(gateway)) == ANSWER
        with pytest.raises(openai.InternalServerError, match="No pod runs the visual stage"):
            await ask(gateway, image())


@pytest.mark.parametrize("cause", ["No such repository", "Line 1 of its chatTemplate"])
async def test_a_failed_model_gives_its_cause_and_the_others_serve(worker, cause):
    models = [GatewayModel(name="org/chat", chat_template="{% if %}"), MODELS[1]]
    if cause == "No such repository":
        worker.models["org/chat"] = ModelReport(state="failed", error=cause)
    async with gateway_before(worker, models=models) as gateway:
        with pytest.raises(openai.InternalServerError, match=cause) as caught:
            await ask(gateway)
        assert caught.value.status_code == 503
        assert caught.value.code == "model_failed"
        assert (await transcribe(gateway)).text == "hello"
        status = json.loads((await gateway.get("/status")).text)
    assert status["ready"] is True
    assert status["models"]["org/chat"]["state"] == "failed"
    assert cause in status["models"]["org/chat"]["error"]


async def test_a_sleeping_deployment_is_ready_and_says_which_stages_a_request_wants():
    worker = Worker()
    worker.alive = False
    async with gateway_before(worker, sleepers=list(Role)) as gateway:
        await gateway.shows("/readyz", "ok")
        await gateway.shows("/status", '"org/chat":{"state":"asleep","error":null}')
        await gateway.shows("/status", '"wanted":[]')
        asking = ask(gateway, image())
        await gateway.shows("/status", '"wanted":["visual","prefill","decode"]')
        worker.alive = True
        assert await said(asking) == ANSWER


def offer_card(worker, digest, **changes):
    """Gives the worker another card of the same weights."""
    worker.cards["org/chat"] = replace(CARDS["org/chat"], **changes)
    worker.models["org/chat"] = ModelReport(state="ready", fingerprint="f", card_digest=digest)


async def test_a_new_context_and_template_are_followed_under_one_fingerprint(worker):
    offer_card(worker, "old")
    async with gateway_before(worker) as gateway:
        await gateway.shows("/v1/models/org/chat", ":100")
        offer_card(worker, "new", context=777, chat_template="the cat")
        await gateway.shows("/v1/models/org/chat", ":777")
        assert await said(ask(gateway)) == ANSWER
    assert TOKENIZER.decode(worker.seen["generate"][-1].generation.prompt) == "the cat"
    assert worker.seen["card"].count(worker.seen["card"][-1]) == 2


async def test_while_two_contexts_are_served_the_shorter_holds():
    old = Worker()
    new = Worker()
    offer_card(new, "new", context=777)
    new.alive = False
    async with gateway_before(old, new) as gateway:
        await gateway.shows("/v1/models/org/chat", ":100")
        new.alive = True
        await until(lambda: new.reached["card"] and not new.open["card"])
        assert await said(ask(gateway)) == ANSWER
        assert ":100" in (await gateway.get("/v1/models/org/chat")).text
        old.alive = False
        await gateway.shows("/v1/models/org/chat", ":777")
