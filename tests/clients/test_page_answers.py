"""Questions and answers on the page: marks, thoughts, progress, scrolling, Stop and New chat."""

import re

import pytest
from playwright.async_api import expect

from quartet_server.wire import messages as wire
from tests.clients.browser import answered, ask, button, drop, next_frames
from tests.clients.scripted_page import Assistant, visiting
from tests.unit.gateway.agents.scripted_agent import thought
from tests.unit.gateway.scripted import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

HTML = '<img src=x onerror="document.title=1"><b>cat</b>&amp;'
GAP_BELOW = "log => log.scrollHeight - log.clientHeight - log.scrollTop"


async def test_html_from_a_user_a_file_or_a_model_shows_as_text(page):
    async with visiting(page, Assistant(thought(HTML) + HTML)):
        await drop(page, b"text", HTML, "text/plain")
        await expect(page.locator("#problem")).to_have_text(f'"{HTML}" is not a photo, a recording or a video.')
        await ask(page, "<i>hi</i>")
        await answered(page)
        assert await page.locator(".text, .thought").all_text_contents() == ["<i>hi</i>", HTML, HTML]
        assert await page.locator("#messages :is(img, b), .text *").count() == 0


async def test_a_refused_question_comes_back_with_the_cause_and_spoils_no_later_one(page):
    worker = Assistant(context=100)
    async with visiting(page, worker):
        await ask(page, "x" * 200)
        await expect(page.locator("#problem")).to_contain_text("holds 100")
        await expect(page.locator("#text")).to_have_value("x" * 200)
        await ask(page, "Short")
        await answered(page)
        await expect(page.locator("#problem")).to_be_hidden()
        assert "xx" not in worker.prompts[-1]


async def test_a_long_answer_comes_whole_and_one_that_is_cut_is_marked(page):
    story = "x" * 700
    async with visiting(page, Assistant(story, context=1000)):
        await page.uncheck("#aloud")
        await ask(page, "A story")
        await answered(page)
        await expect(page.locator(".assistant .text")).to_have_text(story)
        await expect(page.locator(".mark")).to_be_hidden()
        await ask(page, "Another")
        await expect(page.locator(".mark").last).to_contain_text("Cut off")


async def test_a_stopped_answer_is_marked_and_kept_and_its_work_ends(page):
    worker = Assistant("Once upon a time")
    worker.pause_at(worker.moment_after("Once upon"))
    async with visiting(page, worker):
        await ask(page, "A story")
        await expect(page.locator(".assistant .text")).to_have_text("Once upon")
        await button(page, "Stop").click()
        await expect(page.locator(".mark")).to_have_text("Stopped.")
        await until(lambda: not worker.open["generate"])
        worker.cues.clear()
        await ask(page, "Go on")
        await answered(page, 2)
        assert "assistant\nOnce upon<|end|>" in worker.prompts[-1]


async def test_an_answer_that_fails_is_marked_with_the_cause(page):
    worker = Assistant("Once upon a time")
    worker.cues[worker.moment_after("Once upon")] = wire.Failure(400, HTML)
    async with visiting(page, worker):
        await page.uncheck("#aloud")
        await ask(page, "A story")
        await expect(page.locator(".mark")).to_have_text(f"Broken off. {HTML}")
        await expect(page.locator(".assistant .text")).to_have_text("Once upon")


async def test_progress_and_thoughts_are_shown_and_thoughts_are_not_sent_back(page):
    worker = Assistant(thought("Let me see") + "A red circle")
    moments = ("image encoded", worker.moment_after("Let me"), worker.moment_after("A red"))
    pauses = [worker.pause_at(moment) for moment in moments]
    async with visiting(page, worker):
        await page.uncheck("#aloud")
        await drop(page)
        await ask(page, "What is it?")
        for pause, shown in zip(pauses, ("Reading the photo", "Thinking", "Writing"), strict=True):
            await expect(page.locator(".progress")).to_contain_text(shown)
            pause.set()
        await answered(page)
        await expect(page.locator(".progress")).to_have_count(0)
        await expect(page.locator(".thought")).to_have_text("Let me see")
        await expect(page.locator(".assistant .text")).to_have_text("A red circle")
        await ask(page, "Sure?")
        await answered(page, 2)
        assert "Let me see" not in worker.prompts[-1]


async def test_progress_says_when_the_model_is_being_loaded(page):
    worker = Assistant()
    worker.pause_at("token 1")
    async with visiting(page, worker):
        await ask(page, "Hello")
        await expect(page.locator(".progress")).to_contain_text("Reading the question")
        worker.models["org/chat"].state = "reloading"
        await expect(page.locator(".progress")).to_contain_text("Loading org/chat")


async def test_the_view_follows_an_answer_only_while_the_reader_is_at_its_end(page):
    lines = "x\n" * 60
    worker = Assistant(f"{lines}one {lines}two {lines}three")
    first = worker.pause_at(worker.moment_after("one"))
    second = worker.pause_at(worker.moment_after("two"))
    async with visiting(page, worker):
        log = page.locator("#log")

        async def shows(word):
            await expect(page.locator(".assistant .text")).to_contain_text(word)
            await next_frames(page)

        await page.uncheck("#aloud")
        await ask(page, "A story")
        await shows("one")
        assert await log.evaluate(GAP_BELOW) <= 1

        await log.evaluate("log => log.scrollTop = 200")
        first.set()
        await shows("two")
        assert await log.evaluate("log => log.scrollTop") == 200

        await button(page, "Go to the end").click()
        second.set()
        await answered(page)
        await shows("three")
        assert await log.evaluate(GAP_BELOW) <= 1


@pytest.mark.parametrize("moment", ["image prepared", "token 1", "token 4"])
async def test_new_chat_at_any_moment_leaves_nothing_of_the_old_one(page, moment):
    worker = Assistant("An old answer")
    worker.pause_at(moment)
    async with visiting(page, worker):
        await drop(page)
        await ask(page, "An old question")
        await until(lambda: worker.reached[moment])
        await button(page, "New chat").click()
        await until(lambda: not any(worker.open.values()))
        await expect(page.locator("#text")).to_have_value("")
        assert await page.locator("#messages li, #attachments li").count() == 0

        worker.cues.clear()
        await ask(page, "Hello")
        await answered(page)
        assert worker.prompts[-1] == "<|start|>user\nHello<|end|>\n<|start|>assistant\n"


async def test_stop_before_the_first_token_loses_neither_the_question_nor_the_next(page):
    worker = Assistant()
    worker.pause_at("token 1")
    async with visiting(page, worker):
        await drop(page)
        await ask(page, "First")
        await page.fill("#text", "Second")
        await page.press("#text", "Enter")
        await expect(page.locator("#problem")).to_have_text("Wait for the answer, or stop it.")
        await button(page, "Stop").click()
        await expect(page.locator("#problem")).to_be_hidden()
        await expect(page.locator("#text")).to_have_value("First\nSecond")
        await expect(page.locator("#attachments img")).to_have_count(1)
        await expect(page.locator("#messages li")).to_have_count(0)

        await button(page, "New chat").click()
        await expect(page.locator("#text")).to_have_value("Second")
        await expect(page.locator("#attachments img")).to_have_count(0)


async def test_a_double_click_on_send_asks_once_and_stops_nothing(page):
    worker = Assistant()
    pause = worker.pause_at("token 1")
    async with visiting(page, worker):
        await page.fill("#text", "Hello")
        await button(page, "Send").dblclick()
        pause.set()
        await answered(page)
        await expect(page.locator(".text")).to_have_text(["Hello", "A cat."])
        await expect(page.locator("#problem")).to_be_hidden()


async def test_a_model_that_takes_no_photos_is_given_none_and_the_page_says_so(page):
    worker = Assistant()
    async with visiting(page, worker):
        await drop(page)
        await page.select_option("#model", "text")
        await ask(page, "What is it?")
        await expect(page.locator("#problem")).to_contain_text('Model "text" takes no photos.')
        await page.select_option("#model", "org/chat")
        await button(page, "Send").click()
        await answered(page)

        await page.select_option("#model", "text")
        await ask(page, "Sure?")
        await answered(page, 2)
        await expect(page.locator("#problem")).to_have_text(re.compile("is not given this chat's photos"))
        assert ["<image>" in prompt for prompt in worker.prompts] == [True, False]
