"""The page on a phone that is 360 pixels wide, and with only a keyboard."""

import pytest
from playwright.async_api import expect

from quartet_server.contract.report import ModelReport
from quartet_server.contract.settings import GatewayModel
from tests.clients.browser import answered, ask, button, drop, fits_a_phone, has_heard, record
from tests.clients.scripted_page import HEARD, MODELS, Assistant, is_ready, visiting

pytestmark = pytest.mark.asyncio(loop_scope="module")

UNNAMED = """() => [...document.querySelectorAll("button, input, select, textarea, meter, img, audio")]
    .filter((node) => node.checkVisibility())
    .filter((node) => !(node.ariaLabel || node.alt || node.labels?.length || /\\w/.test(node.textContent)))
    .map((node) => node.outerHTML)"""


async def test_everything_fits_a_phone_and_a_question_can_be_asked_by_voice(phone, tmp_path):
    (tmp_path / "team").write_text("right")
    long_name = "a-model-with-a-long-name" * 3
    worker = Assistant("unbroken" * 20)
    worker.models[long_name] = ModelReport(state="failed", error="unbroken" * 20)
    models = [*MODELS, GatewayModel(name=long_name)]
    async with visiting(phone, worker, models=models, api_key_folder=str(tmp_path)) as link:
        await expect(phone.locator("#key")).to_be_visible()
        await fits_a_phone(phone)
        await phone.fill("#key", "right")
        await button(phone, "Use key").tap()
        await is_ready(phone)

        await drop(phone)
        await record(phone)
        await fits_a_phone(phone)
        await button(phone, "Stop and send").tap()
        await answered(phone)
        await expect(phone.locator(".heard")).to_contain_text(HEARD)
        await fits_a_phone(phone)

        await button(phone, "Pods").tap()
        await expect(phone.locator(".pod").first).to_be_in_viewport()
        await fits_a_phone(phone)

        link.cut()
        await ask(phone, "Hello")
        await expect(phone.locator("#connection")).to_be_in_viewport(ratio=1)
        await expect(phone.locator("#problem")).to_be_in_viewport(ratio=1)
        await expect(phone.locator("#log")).to_be_visible()
        await fits_a_phone(phone)


async def test_the_keyboard_reaches_every_control_and_the_focus_is_never_dropped(page):
    worker = Assistant("Once upon a time")
    worker.pause_at(worker.moment_after("Once"))
    async with visiting(page, worker):
        keyboard = page.keyboard
        for control in ("model", "aloud", "clear", "log", "text", "attach", "record"):
            await keyboard.press("Tab")
            await expect(page.locator(f"#{control}")).to_be_focused()

        await keyboard.press("Enter")
        await expect(button(page, "Stop and send")).to_be_focused()
        await keyboard.press("Escape")
        await expect(button(page, "Record")).to_be_focused()
        assert await page.evaluate("liveTracks()") == 0

        await keyboard.press("Enter")
        await has_heard(page, 1)
        await drop(page)
        assert await page.evaluate(UNNAMED) == []
        await keyboard.press("Enter")
        await expect(page.locator(".assistant .text")).to_have_text("Once")
        for control in ("call", "stop"):
            await keyboard.press("Tab")
            await expect(page.locator(f"#{control}")).to_be_focused()
        await keyboard.press("Space")
        await expect(page.locator(".mark")).to_have_text("Stopped.")
        await expect(page.locator("#stop")).to_be_focused()
        assert await page.evaluate(UNNAMED) == []
