"""Turns, answers and interruptions, at the real gateway."""

import asyncio
import base64
import json

import numpy as np
import pytest
from msgspec.structs import replace

from quartet_server.contract.settings import GatewayModel
from quartet_server.wire.messages import Failure
from tests.support.deployment import samples
from tests.unit.gateway.agents.scripted_agent import MODEL, PARAMETERS, call, thought
from tests.unit.gateway.realtime.calls import (
    SPOKEN_MS_PER_CHARACTER,
    Talker,
    calling,
    connect,
    said,
    silence,
    talking_gateway,
    tone,
    words_in,
)
from tests.unit.gateway.scripted import Worker, until

pytestmark = pytest.mark.timeout(60)

ANSWER = "Well, the cat sat on the mat. It slept there."
TRANSCRIPT = "conversation.item.input_audio_transcription.completed"
WITH_TRANSCRIPTS = {"input": {"transcription": {"model": "gpt-4o-mini-transcribe"}}}
TOOL = {"type": "function", "name": "weather", "parameters": PARAMETERS}


async def test_a_spoken_turn_gets_a_spoken_answer_in_the_protocols_order():
    worker = Talker(ANSWER, "Yes.")
    async with calling(worker) as session:
        await session.update(instructions="Be brief.", audio=WITH_TRANSCRIPTS)
        await session.play(silence(1), tone("cat"), silence(0.6), piece=961)
        response = await session.response()
        kinds = list(dict.fromkeys(event["type"] for event in session.events[2:]))
        assert kinds == [
            "input_audio_buffer.speech_started",
            "input_audio_buffer.speech_stopped",
            "input_audio_buffer.committed",
            "conversation.item.added",
            "conversation.item.done",
            "conversation.item.input_audio_transcription.delta",
            TRANSCRIPT,
            "response.created",
            "response.output_item.added",
            "response.content_part.added",
            "response.output_audio_transcript.delta",
            "response.output_audio.delta",
            "response.output_audio.done",
            "response.output_audio_transcript.done",
            "response.content_part.done",
            "response.output_item.done",
            "response.done",
        ]
        assert session.events[2]["audio_start_ms"] == pytest.approx(700, abs=35)
        assert session.events[3]["audio_end_ms"] == pytest.approx(1900, abs=50)
        assert session.of_type(TRANSCRIPT)[0]["transcript"] == "cat"
        assert said(response) == ANSWER
        assert worker.spoken == ["Well,", "the cat sat on the mat.", "It slept there."]
        assert len(session.sound) == 48 * SPOKEN_MS_PER_CHARACTER * sum(map(len, worker.spoken))

        await session.play(tone("mat"), silence(0.6))
        second = await session.response()
        assert worker.prompts[1].startswith(f"{worker.prompts[0]}{ANSWER}<|end|>")
        assert "Be brief." in worker.prompts[0]
        assert second["usage"]["input_token_details"]["cached_tokens"] >= response["usage"]["input_tokens"]
        page = (await session.gateway.get("/metrics")).text
    charged = samples(page, "quartet_gateway_caller_tokens_total", kind="completion")
    assert charged == [response["usage"]["output_tokens"] + second["usage"]["output_tokens"]]


async def test_the_answer_is_made_during_the_pause_and_told_only_when_the_turn_has_ended():
    worker = Talker(ANSWER)
    async with calling(worker) as session:
        await session.play(tone("cat"), silence(0.25))
        await until(lambda: worker.spoken)
        await session.settle()
        assert [event["type"] for event in session.events[1:-1]] == ["input_audio_buffer.speech_started"]
        assert worker.spoken[0] == "Well,"
        await session.play(silence(0.4))
        assert said(await session.response()) == ANSWER
        assert len(worker.generations) == len(worker.seen["encode"]) == 1


async def test_work_is_thrown_away_and_not_charged_if_the_speaker_goes_on():
    worker = Talker(ANSWER)
    worker.cues["token 9"] = hold = asyncio.Event()
    async with calling(worker) as session:
        await session.play(tone("cat"), silence(0.25))
        await until(lambda: worker.reached["token 9"])
        await session.play(tone("mat"))
        await until(lambda: not worker.open["generate"])
        hold.set()
        await session.play(silence(0.6))
        response = await session.response()
        assert "cat mat<|end|>" in worker.prompts[-1]
        assert len(session.of_type("response.created")) == 1
        page = (await session.gateway.get("/metrics")).text
    assert samples(page, "quartet_gateway_realtime_pauses_total", outcome="dropped") == [1]
    assert samples(page, "quartet_gateway_caller_tokens_total", kind="prompt") == [response["usage"]["input_tokens"]]


@pytest.mark.parametrize("change", ["instructions", "item"])
async def test_what_changes_during_the_pause_reaches_the_answer(change):
    worker = Talker(ANSWER)
    async with calling(worker) as session:
        await session.play(tone("cat"), silence(0.25))
        await until(lambda: worker.spoken)
        await (session.update(instructions="News") if change == "instructions" else session.write("News"))
        await session.play(silence(0.4))
        await session.response()
    assert "News" in worker.prompts[-1]


async def test_speaking_over_an_answer_stops_it_everywhere_and_the_history_keeps_what_was_heard():
    worker = Talker(ANSWER + " And then it woke.", "Yes.")
    worker.cues["read 3"] = worker.cues[worker.moment_after("And then")] = hold = asyncio.Event()
    async with calling(worker) as session:
        await session.play(tone("cat"), silence(0.6))
        await until(lambda: worker.open["read"] and worker.reached["read 3"])
        await session.play(tone("mat"))
        response = await session.response()
        assert response["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
        await until(lambda: not worker.open["generate"] and not worker.open["read"])
        assert len(said(response)) < len("Well, the cat sat on the mat.")  # as far as it can have been played by now

        item_id = response["output"][0]["id"]
        await session.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=1500)
        await session.send("conversation.item.retrieve", item_id=item_id)
        assert (await session.until("conversation.item.retrieved"))["item"]["content"][0][
            "transcript"
        ] == "Well, the cat"
        hold.set()
        await session.play(silence(0.6))
        assert said(await session.response()) == "Yes."
    assert "assistant\nWell, the cat<|end|>" in worker.prompts[-1]


async def test_a_turn_that_is_not_to_interrupt_is_answered_next():
    worker = Talker(ANSWER, "Yes.")
    worker.cues["read 2"] = hold = asyncio.Event()
    async with calling(worker) as session:
        await session.update(audio={"input": {"turn_detection": {"type": "semantic_vad", "interrupt_response": False}}})
        await session.play(tone("cat"), silence(0.7))
        await session.until("response.output_audio.delta")
        await session.play(tone("mat"), silence(0.7))
        await session.until("input_audio_buffer.committed")
        hold.set()
        assert [said(await session.response()) for _ in range(2)] == [ANSWER, "Yes."]


async def test_a_sound_without_words_gets_no_answer():
    worker = Talker(ANSWER)
    async with calling(worker) as session:
        await session.update(audio=WITH_TRANSCRIPTS)
        await session.play(tone(""), silence(0.6))
        assert (await session.until(TRANSCRIPT))["transcript"] == ""
        await session.play(tone("cat"), silence(0.6))
        await session.response()
        assert len(session.of_type("response.created")) == 1
    assert worker.prompts[0].count("user") == 1


async def test_a_function_is_called_after_what_is_said_and_its_output_is_shown():
    worker = Talker(thought("Hmm.") + "One moment." + call("weather", city="Paris"), "It rains.")
    async with calling(worker) as session:
        await session.update(tools=[TOOL], include=["response.reasoning_text"])
        response = await session.ask("Weather?", metadata={"client_event_id": "one"})
        assert session.of_type("response.created")[0]["response"]["metadata"] == {"client_event_id": "one"}
        assert "".join(event["delta"] for event in session.of_type("response.reasoning_text.delta")) == "Hmm."
        message, called = response["output"]
        assert message["content"][0]["transcript"] == "One moment."
        assert (called["name"], json.loads(called["arguments"])) == ("weather", {"city": "Paris"})
        output = {"type": "function_call_output", "call_id": called["call_id"], "output": "rain"}
        await session.send("conversation.item.create", item=output)
        await session.send("response.create")
        assert said(await session.response()) == "It rains."
    assert worker.spoken == ["One moment.", "It rains."]
    assert worker.prompts[1].startswith(worker.prompts[0] + worker.answers[0].partition("{")[0])
    assert "tool\nrain" in worker.prompts[1]


def companded(law, sound):
    """G.711's continuous curves, which its tables approximate, for positive and negative 16-bit samples."""
    level = np.abs(sound) / 32768
    if law == "pcmu":
        return np.round(127 * np.log1p(255 * level) / np.log(256)).astype(np.uint8) ^ np.where(sound < 0, 0x7F, 0xFF)
    curve = np.where(level < 1 / 87.6, 87.6 * level, 1 + np.log(87.6 * level + 1e-9)) / (1 + np.log(87.6))
    return np.round(127 * curve).astype(np.uint8) ^ np.where(sound < 0, 0x55, 0xD5)


@pytest.mark.parametrize("law", ["pcmu", "pcma"])
async def test_a_telephone_commits_its_own_turns_in_its_own_coding(law):
    worker = Talker("Yes.")
    coding = {"type": f"audio/{law}"}
    async with calling(worker) as session:
        await session.update(audio={"input": {"format": coding, "turn_detection": None}, "output": {"format": coding}})
        sound = np.frombuffer(tone("cat", rate=8000), "<i2").astype(float)
        await session.play(companded(law, sound).astype(np.uint8).tobytes(), piece=160)
        await session.send("input_audio_buffer.commit")
        await session.send("response.create")
        await session.response()
    assert "user\ncat<|end|>" in worker.prompts[0]
    assert len(session.sound) == pytest.approx(8 * SPOKEN_MS_PER_CHARACTER * len("Yes."), abs=16)
    quarter = int(companded(law, np.array([8192.0]))[0]) ^ (0xFF if law == "pcmu" else 0xD5)
    assert session.sound[1000] ^ (0xFF if law == "pcmu" else 0xD5) == pytest.approx(quarter, abs=2)


async def test_items_are_placed_deleted_and_answered_out_of_band():
    worker = Talker(ANSWER)
    async with calling(worker) as session:
        await session.update(output_modalities=["text"])
        await session.write("second", id="b")
        await session.write("gone", id="c")
        sound = base64.b64encode(tone("cat")).decode()
        content = [{"type": "input_image", "image_url": "data:;base64,AAAA"}, {"type": "input_audio", "audio": sound}]
        item = {"type": "message", "role": "user", "content": content}
        await session.send("conversation.item.create", item=item, previous_item_id="root")
        await session.send("conversation.item.delete", item_id="c")
        await session.send("response.create", response={"conversation": "none", "max_output_tokens": 2})
        aside = await session.response()
        assert aside["status_details"] == {"type": "incomplete", "reason": "max_output_tokens"}
        await session.send("response.create", response={"input": [{"type": "item_reference", "id": "b"}]})
        assert said(await session.response()) == ANSWER
    assert worker.prompts[0] == f"<|start|>user\n{'<image>' * 3}cat\n\nsecond<|end|>\n<|start|>assistant\n"
    assert worker.prompts[1] == "<|start|>user\nsecond<|end|>\n<|start|>assistant\n"
    assert not worker.spoken


@pytest.mark.parametrize("query", ["intent=transcription", "model=speech"])
async def test_a_transcription_session_only_transcribes_and_in_order(query):
    worker = Talker(ANSWER)
    async with calling(worker, query) as session:
        assert session.events[0]["session"]["type"] == "transcription"
        words = ["cat", "mat", "dog"] * 3
        await session.play(*(tone(word) + silence(0.6) for word in words), piece=1 << 20)
        assert [(await session.until(TRANSCRIPT))["transcript"] for _ in words] == words
        await session.send("response.create")
        assert (await session.until("error"))["error"]["code"] == "unsupported_operation"
    assert not worker.generations


async def test_a_model_that_hears_by_itself_is_given_the_sound():
    worker = Talker("Yes.")
    worker.cards[MODEL] = replace(worker.cards[MODEL], image_token=None, audio_token="<image>")
    worker._encode = lambda request: Worker._encode(worker, replace(request, kind="image", data=b"ab"))
    async with calling(worker, models=[GatewayModel(name=MODEL), GatewayModel(name="speech")]) as session:
        await session.play(tone("cat"), silence(0.6))
        assert said(await session.response()) == "Yes."
    assert [request.model for request in worker.seen["encode"]] == [MODEL]
    assert words_in(worker.seen["encode"][0].data) == "cat"


async def test_a_long_conversation_forgets_its_oldest_turns_and_goes_on():
    worker = Talker(ANSWER, context=400)
    async with calling(worker) as session:
        await session.update(instructions="Be brief.", output_modalities=["text"])
        for number in range(12):
            response = await session.ask(f"Question {number}." + " Why?" * 40 * (number == 8))
            assert said(response) == ANSWER
    assert all("Be brief." in prompt for prompt in worker.prompts)
    assert "Question 0." not in worker.prompts[-1]
    assert "Question 10." in worker.prompts[-1]


@pytest.mark.parametrize("moment", ["audio encoded", "transcript token 2", "token 12", "read 2"])
async def test_a_turn_loses_no_word_when_its_worker_dies(moment):
    first, second = Talker(ANSWER), Talker(ANSWER)
    second.models["speech"].running = 50
    first.cues[moment] = "die"
    async with talking_gateway(first, second) as gateway, connect(gateway) as session:
        await gateway.sees(first, second)
        await session.play(tone("cat"), silence(0.6), piece=1 << 20)
        assert said(await session.response()) == ANSWER
    assert not first.alive
    assert all("user\ncat<|end|>" in prompt for prompt in first.prompts + second.prompts)
    assert len(session.sound) == 48 * SPOKEN_MS_PER_CHARACTER * (len(ANSWER) - 2)


async def test_an_image_that_cannot_be_read_fails_one_answer_and_no_later_one():
    worker = Talker(ANSWER)
    worker.cues["image prepared"] = Failure(400, "The image is damaged.", "invalid_image")
    async with calling(worker) as session:
        await session.write("", content=[{"type": "input_image", "image_url": "data:;base64,AAAA"}])
        assert (await session.ask("What?"))["status_details"]["error"]["code"] == "invalid_image"
        assert said(await session.ask("Hello?")) == ANSWER
