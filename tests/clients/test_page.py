"""The page, in headless Chromium. Its microphone hears examples/question.mp3."""

import base64
import os
import re
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from quartet_server.media.audio import decode_audio
from scripts.demo import drawing
from tests.support.deployment import eventually
from tests.support.prompts import RATE, wav
from tests.unit.gateway.scripted import TOKENIZER, Worker, gateway_before
from tests.unit.operator.specs import REPOSITORY

DROP = """bytes => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo"));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""

expect.set_options(timeout=120_000)


@pytest.fixture
async def page(tmp_path):
    question = decode_audio((REPOSITORY / "examples/question.mp3").read_bytes(), RATE, 60).samples
    heard = tmp_path / "question.wav"
    heard.write_bytes(base64.b64decode(wav(0.9 * question)))
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream", "--disable-background-networking"]
    chromium = shutil.which("chromium")
    assert chromium, "These tests need chromium on PATH."
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=chromium, args=[*flags, f"--use-file-for-fake-audio-capture={heard}%noloop"]
        )
        page = await browser.new_page(viewport={"width": 1180, "height": 660})
        page.faults = []
        page.hosts = set()
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and page.faults.append(message.text))
        page.on("request", lambda request: request.url.startswith("http") and page.hosts.add(request.url.split("/")[2]))
        yield page
        assert page.faults == []
        assert len(page.hosts) == 1


async def test_a_dropped_photo_and_a_spoken_question_get_a_spoken_answer(split, page):
    await page.goto(split.url)
    await page.select_option("#model", "chat")
    await page.evaluate(DROP, list(drawing()))
    await expect(page.locator("#attachments img")).to_be_visible()
    await page.click("#record")
    await expect(page.locator("#record")).to_have_text("Stop and send")
    await page.wait_for_timeout(2500)  # the question's length
    await page.click("#record")

    await page.get_by_role("button", name="Hear again").click(timeout=120_000)
    await expect(page.locator(".assistant .text")).to_contain_text(re.compile("red|circle", re.IGNORECASE))
    stages = await page.locator(".timings .track").evaluate_all("tracks => tracks.map(track => track.dataset.stage)")
    assert set(stages) == {"visual", "audio", "prefill", "decode", "speech"}
    if file := os.environ.get("QUARTET_SCREENSHOT"):
        await page.wait_for_timeout(1500)
        await page.screenshot(path=file)


async def test_models_are_seen_to_come_and_go(split, page):
    await page.goto(split.url)
    await expect(page.locator(".pod strong")).to_have_text(["visual", "audio", "prefill", "decode"])
    eventually(split.idle)
    voice = page.locator(".pod .row", has_text="voice")
    for action, shown in (("evict", "evicted"), ("load", "MiB")):
        assert split.order("audio", action, "voice")["done"]
        await expect(voice).to_contain_text(shown)


async def test_html_in_an_answer_or_a_question_shows_as_text(page):
    worker = Worker()
    html = '<img src=x onerror="document.title=1"><b>cat</b>&amp;'
    worker.answer = TOKENIZER.encode(html).ids
    async with gateway_before(worker) as gateway:
        await page.goto(gateway.url)
        await page.fill("#text", "<i>hi</i>")
        await page.click("#send")
        await expect(page.locator(".timings")).to_be_visible()
        assert await page.locator("#messages .text").all_text_contents() == ["<i>hi</i>", html]
        assert await page.locator("#messages .text *").count() == 0

        too_long = "x" * 200
        await page.fill("#text", too_long)
        await page.press("#text", "Enter")
        await expect(page.locator("#problem")).to_contain_text("holds 100")
        await expect(page.locator("#text")).to_have_value(too_long)
        await page.close()
