"""From a conversation to the calls that the stages get, and to the answer's events."""

import asyncio
from contextlib import aclosing

import openai
import pytest

from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import GatewayModel
from quartet_server.gateway.app import dispatching
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.pipelines.chat import answer_chat
from quartet_server.gateway.pipelines.events import Finish, TextDelta, ToolCallDelta, Usage
from quartet_server.gateway.text.conversation import (
    ChatMessage,
    Conversation,
    FieldNames,
    GenerationOptions,
    Image,
    Recording,
    Text,
    ToolDefinition,
    ToolOptions,
)
from quartet_server.wire.client import WorkerClient
from quartet_server.wire.messages import Card, Failure, MediaRef, Sampling
from tests.support.tools import TEMPLATES
from tests.unit.gateway.client_calls import ask, audio, image, said
from tests.unit.gateway.scripted import ANSWER, END, TOKENIZER, Worker, gateway_before, settings_for, until

pytestmark = pytest.mark.timeout(60)

# Another API's names, to show that the pipeline has none of its own.
FIELD_NAMES = FieldNames(
    messages="input", tools="functions", tool_choice="choice", response_schema="format", speech="voice"
)


def conversation_of(*parts, **fields):
    return Conversation("org/chat", [ChatMessage("user", parts)], GenerationOptions(Sampling()), FIELD_NAMES, **fields)


async def events_of(worker, context, conversation):
    """Runs the pipeline with no HTTP server in front of it. Returns the one choice's events, and the usage."""
    async with (
        worker.serving(),
        WorkerClient("token") as client,
        dispatching(settings_for([worker]), client) as dispatcher,
    ):
        answer = await answer_chat(dispatcher, context, conversation)
        async with aclosing(answer.events()) as updates:
            *batches, usage = [update async for update in updates]
        await until(lambda: not worker.open.total())
    return [event for batch in batches for event in batch.events], usage


async def test_a_conversation_and_a_context_give_typed_events_without_http(worker):
    context = RequestContext.begin("mine", DEFAULT_LIMITS.model_copy(update={"image_pixels": 77}))
    conversation = conversation_of(Image(b"ab"), Recording(b"what"), Text(" now"))
    (*deltas, finish), usage = await events_of(worker, context, conversation)

    prompt = TOKENIZER.encode("<image><image>what now").ids
    assert all(isinstance(delta, TextDelta) for delta in deltas)
    assert "".join(delta.text for delta in deltas) == ANSWER
    assert finish == Finish("stop")
    assert usage == Usage(prompt_tokens=len(prompt), completion_tokens=len(worker.answer) + 1, cached_tokens=0)
    assert worker.seen["generate"][-1].generation.prompt == prompt
    assert [call.pixel_limit for call in worker.seen["encode"] if call.kind == "image"] == [77]
    assert {step.stage for step in context.timeline.steps} == set(Role)
    assert worker.request_ids["generate"] == {"mine"}


async def test_a_tool_call_is_an_event_of_its_own(worker):
    worker.cards["org/chat"] = Card("f", "chat", 2000, TOKENIZER.to_str(), TEMPLATES["hermes"])
    worker.answer = TOKENIZER.encode('<tool_call>{"name": "get_time", "arguments": {}}</tool_call>').ids
    conversation = conversation_of(Text("hi"), tools=ToolOptions([ToolDefinition("get_time")]))
    events, _ = await events_of(worker, RequestContext.begin("mine", DEFAULT_LIMITS), conversation)

    assert [(event.name, event.arguments) for event in events if isinstance(event, ToolCallDelta)] == [
        ("get_time", "{}")
    ]
    assert not any(event.text for event in events if isinstance(event, TextDelta))
    assert events[-1] == Finish("tool_calls")


@pytest.mark.parametrize(
    ("conversation", "param"),
    [
        (conversation_of(Text("x" * 200)), "input"),
        (conversation_of(Text("hi"), tools=ToolOptions([ToolDefinition("get_time")])), "functions"),
        (conversation_of(Text("hi"), response_schema={"type": "nothing"}), "format"),
    ],
)
async def test_an_error_names_the_field_as_the_dialect_does(worker, conversation, param):
    with pytest.raises(ExceptionGroup) as caught:  # from the task group that follows the pods
        await events_of(worker, RequestContext.begin("mine", DEFAULT_LIMITS), conversation)
    assert [error.param for error in caught.value.exceptions] == [param]


async def test_the_choices_of_a_prompt_share_one_encoding_until_all_have_begun(gateway, worker):
    worker.cues["token 3"] = go = asyncio.Event()
    asking = ask(gateway, image(), n=3)
    await until(lambda: worker.reached["token 3"] == 3 and not worker.open["encode"])
    go.set()
    assert [choice.message.content for choice in (await asking).choices] == [ANSWER] * 3
    assert len(worker.seen["encode"]) == 1
    assert worker.leases_at_generate == [1, 1, 1]
    assert len({call.generation.sampling.seed for call in worker.seen["generate"]}) == 3


async def test_each_stage_is_sent_its_part():
    workers = [Worker(stage) for stage in Role]
    visual, audio_worker, prefill, decode = workers
    async with gateway_before(*workers) as gateway:
        assert await said(ask(gateway, image(b"ab"), audio(b"what now"), image(b"c", detail="high"))) == ANSWER
    assert {(call.data, call.detail) for call in visual.seen["encode"]} == {(b"ab", "low"), (b"c", "high")}
    *windows, chat = decode.seen["generate"]
    assert {(call.prefill_pod, *call.generation.media) for call in windows} == {
        (None, MediaRef(word, 1, pod=audio_worker.address)) for word in ("what", "now")
    }
    assert chat.prefill_pod == prefill.address
    assert [(ref.pod, ref.key) for ref in chat.generation.media] == [(visual.address, key) for key in ("6162", "63")]
    assert chat.generation.prompt == TOKENIZER.encode("<image><image>what now<image>").ids
    assert chat.generation.max_tokens == 100 - len(chat.generation.prompt)


async def test_media_is_encoded_at_once_and_held_until_the_first_token(gateway, worker):
    worker.cues = {moment: asyncio.Event() for moment in ("image prepared", "audio prepared", "token 1", "token 3")}
    asking = ask(gateway, image(), image(), audio(b""))
    await until(lambda: worker.open["encode"] == 3)
    worker.cues["image prepared"].set()
    worker.cues["audio prepared"].set()
    await until(lambda: worker.reached["token 1"] and worker.open["encode"] < 3)
    assert worker.open["encode"] == 2
    assert worker.seen["generate"][0].prefill_pod is None
    worker.cues["token 1"].set()
    await until(lambda: not worker.open["encode"])
    worker.cues["token 3"].set()
    assert await said(asking) == ANSWER


async def test_a_prompt_that_is_too_long_does_not_wait_for_its_images(gateway, worker):
    worker.cues["image encoded"] = asyncio.Event()
    with pytest.raises(openai.BadRequestError, match=r"has 120 tokens.* holds 100"):
        await ask(gateway, image(b"x" * 120), stream=True)
    await until(lambda: not worker.open.total())


async def test_one_bad_item_ends_the_work_on_the_others(gateway, worker):
    worker.cues = {"audio encoded": asyncio.Event(), "image prepared": Failure(400, "It is a PDF.", "invalid_image")}
    with pytest.raises(openai.BadRequestError, match="It is a PDF") as caught:
        await ask(gateway, audio(), image(), stream=True)
    assert caught.value.code == "invalid_image"
    await until(lambda: not worker.open.total())


async def test_a_chat_template_in_the_settings_replaces_the_models(worker):
    async with gateway_before(worker, models=[GatewayModel(name="org/chat", chat_template="<|end|>")]) as gateway:
        assert (await ask(gateway, extra_body={"return_token_ids": True})).prompt_token_ids == [END]


@pytest.mark.parametrize("transcriber", [None, "org/chat"])
async def test_audio_needs_a_transcription_model(worker, transcriber):
    async with gateway_before(worker, models=[GatewayModel(name="org/chat", transcribe_with=transcriber)]) as gateway:
        with pytest.raises(openai.BadRequestError, match="transcribeWith"):
            await ask(gateway, audio())
