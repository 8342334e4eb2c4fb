"""The page before real models in four pods. The other test_page files use a scripted worker."""

import base64

import pytest
from playwright.async_api import expect

from scripts.demo import drawing
from tests.clients.browser import answered, button, drop, record
from tests.support.deployment import eventually

pytestmark = [pytest.mark.long, pytest.mark.asyncio(loop_scope="module")]


async def open_with_a_drawing(page, url):
    await page.goto(url)
    await page.select_option("#model", "chat")
    await drop(page)


def answer_to(deployment, question):
    """Asks without the page. A small model's answer turns on a comma, and no two recordings are heard quite alike."""
    image = {"url": f"data:image/png;base64,{base64.b64encode(drawing()).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
    messages = [{"role": "user", "content": content}]
    reply = deployment.client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=3)
    return reply.choices[0].message.content.strip()


async def is_heard_and_answered(page, deployment):
    heard = page.locator(".heard q").first
    await expect(heard).to_contain_text("picture", ignore_case=True)
    expected = answer_to(deployment, await heard.text_content())
    await expect(page.locator(".assistant .text").first).to_contain_text(expected)
    await expect(page.locator(".assistant button").first).to_be_visible()


async def test_a_dropped_photo_and_a_spoken_question_get_a_spoken_answer(split, page):
    await open_with_a_drawing(page, split.url)
    await record(page, seconds=3)
    await button(page, "Stop and send").click()
    await is_heard_and_answered(page, split)
    await answered(page)
    stages = await page.locator(".timings .track").evaluate_all("tracks => tracks.map(track => track.dataset.stage)")
    assert set(stages) == {"transcription", "visual", "prefill", "decode", "speech"}


async def test_a_call_hears_a_question_about_a_photo_and_answers_aloud(split, phone):
    await open_with_a_drawing(phone, split.url)
    await button(phone, "Call").tap()
    await is_heard_and_answered(phone, split)


async def test_models_are_seen_to_come_and_go(split, page):
    await page.goto(split.url)
    await expect(page.locator(".pod h3")).to_have_text(["visual", "audio", "prefill", "decode"])
    eventually(split.idle)
    voice = page.locator(".part", has_text="voice")
    assert split.order("audio", "evict", "voice")["done"]
    await expect(voice.locator("+ .remarks")).to_contain_text("Unloaded")
    assert split.order("audio", "load", "voice")["done"]
    await expect(voice).to_contain_text("MiB")
