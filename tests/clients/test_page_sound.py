"""Recorded questions and spoken answers on the page. What it shows is compared with the browser's own devices."""

import io
import re
import wave

import numpy as np
import pytest
from playwright.async_api import expect

from quartet_server.contract.settings import CallerSettings
from tests.clients.browser import answered, ask, button, drop, give_key, has_heard, holds, record
from tests.clients.scripted_page import HEARD, Assistant, visiting
from tests.unit.gateway.scripted import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

LONG_SECONDS = 60  # speech that no test hears to its end


async def is_off(page):
    await expect(page.locator("#microphone")).to_be_hidden()
    assert await page.evaluate("liveTracks()") == 0


async def test_what_was_heard_is_shown_and_is_what_the_model_is_asked(page):
    worker = Assistant()
    pause = worker.pause_at("audio prepared")
    async with visiting(page, worker):
        await record(page, seconds=2)
        await button(page, "Stop and send").click()
        await is_off(page)
        await expect(page.locator(".progress")).to_contain_text("Transcribing")
        pause.set()
        await expect(page.locator(".heard")).to_have_text(f"Heard: {HEARD}")
        await answered(page)
        await expect(page.locator(".timings")).to_contain_text("transcription · speech")
        await ask(page, "Sure?")
        await answered(page, 2)

    assert f"user\n{HEARD}<|end|>" in worker.prompts[-1]
    (recording,) = worker.recordings
    with wave.open(io.BytesIO(recording)) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2")
        assert len(samples) >= 2 * sound.getframerate()
    assert np.abs(samples).max() > 1000


async def test_a_key_that_may_not_use_the_transcriber_sends_the_sound_itself(page, tmp_path):
    (tmp_path / "team").write_text("right")
    worker = Assistant()
    callers = [CallerSettings(name="team", models=["org/chat"])]
    async with visiting(page, worker, api_key_folder=str(tmp_path), callers=callers):
        await give_key(page, "right")
        await expect(button(page, "Record")).to_be_enabled()
        await drop(page, b"sound", "question.mp3", "audio/mpeg")
        await button(page, "Send").click()
        await answered(page)
        await expect(page.locator(".heard")).to_be_hidden()
    assert HEARD in worker.prompts[-1]


async def test_a_recording_with_no_speech_asks_nothing(page):
    worker = Assistant()
    worker.heard = ""
    async with visiting(page, worker):
        await record(page)
        await button(page, "Stop and send").click()
        await expect(page.locator("#problem")).to_have_text("No speech was heard in the recording.")
        assert await page.locator("#messages li, #attachments li").count() == 0
    assert worker.prompts == []


async def test_a_double_click_opens_the_microphone_once_and_discard_closes_it(page):
    async with visiting(page, Assistant()):
        await button(page, "Record").dblclick()
        await has_heard(page, 1)
        assert await page.evaluate("tracks.length") == 1
        await button(page, "Discard").click()
        await is_off(page)
        assert await page.locator("#messages li, #attachments li").count() == 0


async def test_a_recording_can_be_ended_after_a_text_model_is_chosen_and_is_not_lost(page):
    async with visiting(page, Assistant()):
        await record(page)
        await page.select_option("#model", "text")
        await expect(page.locator("#microphone-state")).to_have_text("Microphone on")
        await button(page, "Stop and send").click()
        await is_off(page)
        await expect(page.locator("#problem")).to_contain_text('Model "text" takes no recordings.')
        await expect(button(page, "Record")).to_be_disabled()
        await page.select_option("#model", "org/chat")
        await button(page, "Send").click()
        await expect(page.locator(".heard")).to_contain_text(HEARD)


async def test_a_microphone_that_is_allowed_after_the_user_gave_up_is_closed_at_once(page):
    async with visiting(page, Assistant()):
        await page.evaluate("""() => {
            const allowed = new Promise((allow) => window.allow = allow);
            window.permission = { then: (go) => { window.isAsking = true; allowed.then(go); } };
        }""")
        await button(page, "Record").click()
        await holds(page, "window.isAsking")
        await expect(page.locator("#microphone-state")).to_have_text("Waiting for the microphone…")
        await button(page, "Discard").click()
        await page.evaluate("allow()")
        await holds(page, "tracks.length")
        await is_off(page)


async def test_a_microphone_that_is_refused_or_unplugged_is_shown_off_with_the_cause(page):
    async with visiting(page, Assistant()):
        await record(page)
        await page.evaluate("tracks[0].stop(); tracks[0].dispatchEvent(new Event('ended'))")
        await is_off(page)
        await expect(page.locator("#problem")).to_contain_text("unplugged")
        await expect(page.locator("#attachments audio")).to_have_count(1)

        await page.evaluate("() => { openMicrophone = () => Promise.reject(new DOMException('', 'NotAllowedError')); }")
        await button(page, "Record").click()
        await expect(page.locator("#problem")).to_contain_text("does not let this page use the microphone")
        await is_off(page)


async def test_new_chat_ends_a_recording_and_a_transcription(page):
    worker = Assistant()
    worker.pause_at("audio prepared")
    async with visiting(page, worker):
        await record(page)
        await button(page, "New chat").click()
        await is_off(page)
        await drop(page, b"sound", "old.mp3", "audio/mpeg")
        await button(page, "Send").click()
        await until(lambda: worker.open["encode"])
        await button(page, "New chat").click()
        await until(lambda: not worker.open["encode"])
        assert await page.locator("#messages li, #attachments li").count() == 0


async def test_speech_can_be_stopped_while_the_text_goes_on_and_stays_stopped(page):
    worker = Assistant("This is the first sentence. And this is the second one.", sentence_seconds=LONG_SECONDS)
    pause = worker.pause_at(worker.moment_after("And this is"))
    async with visiting(page, worker):
        await ask(page, "Hello")
        await holds(page, "playing.size")
        await button(page, "Stop speaking").click()
        pause.set()
        await answered(page)
        await expect(button(page, f"Hear again ({2 * LONG_SECONDS}.0 s)")).to_be_visible()
        assert await page.evaluate("playing.size") == 0


async def test_every_way_of_moving_on_silences_an_answer_that_has_been_written(page):
    async with visiting(page, Assistant(sentence_seconds=LONG_SECONDS)):
        await ask(page, "Hello")
        await answered(page)
        await button(page, "Stop").click()
        assert await page.evaluate("playing.size") == 0
        for silence in (
            lambda: page.keyboard.press("Escape"),
            lambda: page.uncheck("#aloud"),
            lambda: button(page, "Record").click(),
            lambda: button(page, "New chat").click(),
        ):
            await button(page, re.compile("Hear again")).click()
            assert await page.evaluate("playing.size") > 0
            await silence()
            assert await page.evaluate("playing.size") == 0
