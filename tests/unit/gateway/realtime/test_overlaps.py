"""Turns, noises and events that come while a response is under way."""

import asyncio
import time

from quartet_server.gateway.pipelines import spoken_answers
from quartet_server.wire.messages import Failure, Tokens
from tests.unit.gateway.agents.scripted_agent import PARAMETERS, call
from tests.unit.gateway.realtime import calls
from tests.unit.gateway.realtime.calls import Talker, calling, said, silence, tone
from tests.unit.gateway.scripted import until

ANSWER = "Well, the cat sat on the mat."
COUGH = tone("") + silence(0.6)
PATIENT = {"input": {"turn_detection": {"interrupt_response": False}}}
IMAGE = [{"type": "input_image", "image_url": "data:;base64,AAAA"}]


def held_at(worker, *moments):
    hold = asyncio.Event()
    worker.cues.update(dict.fromkeys(moments, hold))
    return hold


async def test_an_answer_that_a_cough_interrupts_before_its_first_word_begins_again():
    worker = Talker(ANSWER)
    hold = held_at(worker, "token 1")
    async with calling(worker) as session:
        await session.play(tone("cat"), silence(0.6))
        await session.until("response.created")
        await session.play(COUGH, COUGH)
        assert (await session.response())["status"] == "cancelled"
        await session.settle()
        hold.set()
        while (response := await session.response())["status"] == "cancelled":
            pass
        assert said(response) == ANSWER


async def test_a_turn_that_waits_is_answered_after_the_answer_before_it_although_a_cough_follows():
    worker = Talker(ANSWER, "Yes.")
    hold = held_at(worker, "token 1")
    async with calling(worker) as session:
        await session.update(audio=PATIENT)
        await session.play(tone("cat"), silence(0.6))
        await session.until("response.created")
        await session.play(tone("mat"), silence(0.6), COUGH)
        await session.settle()
        hold.set()
        assert [said(await session.response()) for _ in range(2)] == [ANSWER, "Yes."]
    assert f"{ANSWER}<|end|>\n<|start|>user\nmat" in worker.prompts[-1]


async def test_a_turn_that_waits_is_not_answered_before_a_calls_output():
    worker = Talker("One moment, please. " + call("weather", city="Paris"), "Yes.")
    hold = held_at(worker, "token 1")
    async with calling(worker) as session:
        await session.update(tools=[{"type": "function", "name": "weather", "parameters": PARAMETERS}], audio=PATIENT)
        await session.play(tone("cat"), silence(0.6))
        await session.until("response.created")
        await session.play(tone("mat"), silence(0.6))
        await session.settle()
        hold.set()
        call_id = (await session.response())["output"][-1]["call_id"]
        await session.send(
            "conversation.item.create", item={"type": "function_call_output", "call_id": call_id, "output": "Sunny."}
        )
        await session.send("response.create")
        assert said(await session.response()) == "Yes."
    assert "Sunny." in worker.prompts[1]


async def test_a_response_can_be_asked_for_while_a_noise_is_being_transcribed():
    worker = Talker(ANSWER)
    hold = held_at(worker, "audio prepared")
    async with calling(worker) as session:
        await session.play(COUGH)
        await session.until("conversation.item.done")
        await session.write("Hello?")
        await session.send("response.create")
        await session.until("response.created")
        hold.set()
        assert said(await session.response()) == ANSWER


async def test_a_bad_image_that_comes_during_a_response_fails_only_the_next():
    worker = Talker(ANSWER)
    worker.cues["image prepared"] = Failure(400, "The image is damaged.", "invalid_image")
    hold = held_at(worker, "token 1")
    async with calling(worker) as session:
        await session.write("Hello.")
        await session.send("response.create")
        await session.until("response.created")
        await session.write("", content=IMAGE)
        await session.settle()
        hold.set()
        await session.response()
        assert [(await session.ask("Well?"))["status"] for _ in range(2)] == ["failed", "completed"]


async def test_a_draft_that_is_thrown_away_takes_no_image_out():
    worker = Talker(ANSWER)
    worker.cues["image prepared"] = Failure(400, "The image is damaged.", "invalid_image")
    async with calling(worker) as session:
        await session.write("", content=IMAGE)
        await session.play(tone("cat"), silence(0.25))
        await until(lambda: worker.reached["image prepared"] and not worker.open["encode"])
        await session.play(tone("mat"), silence(0.6))
        assert (await session.response())["status_details"]["error"]["code"] == "invalid_image"


async def test_a_response_that_cannot_fit_makes_the_model_forget_nothing():
    worker = Talker(ANSWER, context=600)
    async with calling(worker) as session:
        await session.update(output_modalities=["text"])
        await session.ask("My name is Ann.")
        assert (await session.ask("Why?", conversation="none", instructions="Why? " * 1000))["status"] == "failed"
        await session.write("Why? " * 1000, id="long")
        await session.send("response.create")
        assert (await session.response())["status"] == "failed"
        await session.send("conversation.item.delete", item_id="long")
        await session.ask("What is my name?")
    assert "Ann" in worker.prompts[-1]


async def test_a_sentence_is_not_made_long_before_it_would_be_played(monkeypatch):
    monkeypatch.setattr(spoken_answers, "LEAD_SECONDS", 3)
    worker = Talker("The cat sat on the mat. The end.")
    monkeypatch.setattr(calls, "SPOKEN_MS_PER_CHARACTER", 2000)
    async with calling(worker) as session:
        await session.write("Hello.")
        await session.send("response.create")
        await session.until("response.output_audio.delta")
        await until(lambda: not worker.open["generate"])
        await session.settle()
        await session.send("response.cancel")
        assert (await session.response())["status"] == "cancelled"
    assert worker.spoken == ["The cat sat on the mat."]


async def test_a_slow_voice_begins_a_long_sentence_early_enough(monkeypatch):
    class SlowTalker(Talker):
        def _read(self, request):
            time.sleep(0.8)
            yield "read", Tokens([], sound=bytes(4 * 45 * calls.RATE))

    monkeypatch.setattr(spoken_answers, "LEAD_SECONDS", 3)
    worker = SlowTalker(f"Sit. The{' cat' * 60}.")
    async with calling(worker) as session:
        await session.write("Hello.")
        await session.send("response.create")
        await session.until("response.output_audio.delta")
        await until(lambda: len(worker.spoken) == 2)  # which gives up before the first sentence has been played
