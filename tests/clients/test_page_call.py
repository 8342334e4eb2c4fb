"""The page's hands-free call, on the gateway's real /v1/realtime and its voice detector."""

import json

import pytest
from playwright.async_api import expect

from quartet_server.contract.limits import Limits
from quartet_server.wire import messages as wire
from tests.clients.browser import answered, ask, button, drop, fits_a_phone, give_key, holds, spoken_question
from tests.clients.scripted_page import HEARD, Assistant, is_ready, visiting
from tests.unit.gateway.agents.scripted_agent import thought
from tests.unit.gateway.scripted import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

# The browser's own fake microphone speaks only when it is opened. This one is silent until `say()` is called.
MICROPHONE_ON_CUE = """async (base64) => {
    const context = new AudioContext();
    const file = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
    const buffer = await context.decodeAudioData(file.buffer);
    let microphone;
    window.openMicrophone = () => {
        microphone = context.createMediaStreamDestination();
        const silence = new ConstantSourceNode(context, { offset: 0 });
        silence.connect(microphone);
        silence.start();
        return microphone.stream;
    };
    window.say = () => {
        const source = new AudioBufferSourceNode(context, { buffer });
        source.connect(microphone);
        source.start();
    };
}"""
LONG_ANSWER = "One " + "two three four five " * 5 + "unheard."


def events_sent(page):
    """Returns a list that fills with the events that the page sends."""
    events = []
    page.on("websocket", lambda socket: socket.on("framesent", lambda text: events.append(json.loads(text))))
    return events


async def call_in_silence(page):
    await page.evaluate(MICROPHONE_ON_CUE, spoken_question())
    await button(page, "Call").click()
    await expect(page.locator("#microphone-state")).to_have_text("Microphone on")


async def has_ended(page):
    await expect(page.locator("#microphone")).to_be_hidden()
    assert await page.evaluate("liveTracks()") == 0


async def test_a_call_on_a_phone_goes_on_from_the_chat_and_the_chat_goes_on_from_it(phone):
    worker = Assistant("Hello there.", thought("It is round") + "A red circle.", "Yes.")
    async with visiting(phone, worker):
        await ask(phone, "Hello")
        await answered(phone)
        await drop(phone)
        await button(phone, "Call").tap()
        await expect(phone.locator(".user:has(img) .heard")).to_have_text(f"Heard: {HEARD}")
        await answered(phone, 2)
        await expect(phone.locator(".thought").last).to_have_text("It is round")
        await expect(phone.locator(".assistant .text").last).to_have_text("A red circle.")
        await expect(phone.locator(".assistant button").last).to_contain_text("Hear again")
        await fits_a_phone(phone)
        assert "Hello there." in worker.prompts[-1]
        assert "<image>" in worker.prompts[-1]

        await button(phone, "Hang up").tap()
        await has_ended(phone)
        await ask(phone, "Sure?")
        await answered(phone, 3)
        assert f"user\n<image>{HEARD}<|end|>\n<|start|>assistant\nA red circle.<|end|>" in worker.prompts[-1]


async def test_speaking_over_an_answer_silences_it_and_only_what_was_played_is_remembered(page):
    worker = Assistant(LONG_ANSWER, sentence_seconds=120)
    sent = events_sent(page)
    async with visiting(page, worker):
        await call_in_silence(page)
        await ask(page, "Count")
        await answered(page)
        worker.answers = ["Yes."]
        worker.sentence_seconds = 0.1
        await holds(page, "heardSeconds() > 1")
        await page.evaluate("say()")
        await expect(page.locator(".mark").first).to_have_text("Interrupted.")
        await expect(page.locator(".unsaid").first).to_contain_text("unheard.")
        await expect(page.locator(".assistant .text").last).to_have_text("Yes.")
        await holds(page, "playing.size === 0")
        played_seconds = await page.evaluate("heardWhenStopped")

    (truncation,) = (event for event in sent if event["type"] == "conversation.item.truncate")
    assert truncation["audio_end_ms"] == pytest.approx(1000 * played_seconds, abs=500)  # the loudspeaker's delay
    assert "unheard" not in worker.prompts[-1]


async def test_stop_ends_an_answer_but_not_the_call_and_mute_sends_only_silence(page):
    worker = Assistant("This is the first sentence. And this is the second one.", sentence_seconds=60)
    worker.pause_at(worker.moment_after("And this is"))
    sent = events_sent(page)
    async with visiting(page, worker):
        await call_in_silence(page)
        await ask(page, "Hello")
        await holds(page, "playing.size")
        await button(page, "Stop").click()
        await expect(page.locator(".mark")).to_have_text("Stopped.")
        await until(lambda: not worker.open["generate"])
        assert await page.evaluate("playing.size") == 0
        await expect(page.locator("#problem")).to_be_hidden()

        await button(page, "Mute").click()
        await expect(page.locator("#microphone-state")).to_have_text("Microphone muted")
        await page.evaluate("say()")
        sent.clear()
        await until(lambda: len(sent) >= 25)
        assert {letter for event in sent for letter in event.get("audio", "")} == {"A"}

        await button(page, "New chat").click()
        await has_ended(page)
        await expect(page.locator("#messages li")).to_have_count(0)


@pytest.mark.parametrize("key", ["plain-key", "a key/with=+?>>>~"])
async def test_a_call_carries_any_key_and_answers_in_text_when_speech_is_off(page, tmp_path, key):
    (tmp_path / "team").write_text(key)
    worker = Assistant("x" * 200, context=100)
    async with visiting(page, worker, api_key_folder=str(tmp_path)):
        await give_key(page, key)
        await is_ready(page)
        await page.uncheck("#aloud")
        await call_in_silence(page)
        await ask(page, "Hello")
        await expect(page.locator(".assistant .text")).to_contain_text("xxx")
        await expect(page.locator(".mark")).to_contain_text("Cut off")
    assert worker.seen["read"] == []


async def test_a_photo_that_fails_in_a_call_is_said_to_and_spoils_no_later_question(page):
    worker = Assistant()
    worker.cues["image prepared"] = wire.Failure(400, "The image cannot be read.", "invalid_image")
    async with visiting(page, worker):
        await call_in_silence(page)
        await drop(page)
        await ask(page, "What is it?")
        await expect(page.locator(".mark")).to_contain_text("The image cannot be read.")
        await button(page, "Hang up").click()
        await ask(page, "Hello")
        await expect(page.locator(".assistant .text").last).to_have_text("A cat.")


async def test_a_call_that_the_server_ends_shows_its_reason(page):
    async with visiting(page, Assistant(), limits=Limits(session_seconds=1)):
        await button(page, "Call").click()
        await expect(page.locator("#problem")).to_contain_text("The call has ended. The session has reached its limit")
        await has_ended(page)


async def test_a_call_that_loses_its_server_or_cannot_reach_it_leaves_the_microphone_off(page):
    async with visiting(page, Assistant()) as link:
        await call_in_silence(page)
        link.cut()
        await expect(page.locator("#problem")).to_contain_text("its connection was lost")
        await has_ended(page)

        await button(page, "Call").click()
        await expect(page.locator("#problem")).to_contain_text("The call could not be started.")
        await has_ended(page)

        link.restore()
        await expect(page.locator("#problem")).to_be_hidden()
        await call_in_silence(page)
