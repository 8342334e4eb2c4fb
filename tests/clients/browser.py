"""Headless Chromium whose microphone hears examples/question.mp3, and what a user does on the page."""

import base64
import re
import shutil
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import numpy as np
from playwright.async_api import async_playwright, expect

from quartet_server.media.audio import decode_audio
from scripts.demo import QUESTION, drawing
from tests.support.prompts import RATE, wav

DESKTOP = {"width": 1180, "height": 660}
PHONE = {"width": 360, "height": 640}
PATIENCE_MILLISECONDS = 120_000  # it only keeps a broken test from hanging

# These record what the page does with the microphone and the loudspeaker, apart from what it shows of them.
SPIES = """
window.tracks = [];
const openMicrophone = navigator.mediaDevices?.getUserMedia.bind(navigator.mediaDevices);
if (openMicrophone) navigator.mediaDevices.getUserMedia = async (constraints) => {
    await window.permission;
    const stream = await (window.openMicrophone ?? openMicrophone)(constraints);
    tracks.push(...stream.getTracks());
    return stream;
};
window.liveTracks = () => tracks.filter((track) => track.readyState === "live").length;

window.playing = new Set();
const spans = [];
const { start, stop } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (time) {
    if (time !== undefined) { // the tests' own sounds are started without a time
        playing.add(this);
        spans.push({ context: this.context, time, duration: this.buffer.duration });
    }
    this.addEventListener("ended", () => playing.delete(this));
    start.call(this, time);
};
AudioBufferSourceNode.prototype.stop = function () {
    window.heardWhenStopped ??= heardSeconds();
    playing.delete(this);
    stop.call(this);
};
window.heardSeconds = () => spans
    .map(({ context, time, duration }) => Math.min(duration, Math.max(0, context.currentTime - time)))
    .reduce((sum, seconds) => sum + seconds, 0);
"""
DROP = """([bytes, name, type]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name, { type }));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
CONTROLS = ":is(header, footer, #banners) :is(button, select, textarea, input, [role=alert]):visible"

expect.set_options(timeout=PATIENCE_MILLISECONDS)


def spoken_question():
    """Returns "What is in this picture?" as a WAV file in base64. Like a person, it waits a moment before it begins."""
    samples = decode_audio(QUESTION.read_bytes(), RATE, 60).samples
    return wav(np.pad(0.9 * samples, (RATE // 2, 0)))


@asynccontextmanager
async def chromium(folder):
    """Runs a browser whose microphone says the question once each time that it is opened, and is then silent."""
    recording = folder / "question.wav"
    recording.write_bytes(base64.b64decode(spoken_question()))
    executable = shutil.which("chromium")
    assert executable, "This needs chromium on PATH."
    flags = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={recording}%noloop",
    ]
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=executable, args=flags)


@asynccontextmanager
async def watched_tab(browser, **options):
    """Yields a tab, and fails if a script in it throws, breaks the page's policy, or calls a second host."""
    faults = []
    hosts = set()
    async with await browser.new_context(**options) as context:
        context.set_default_timeout(PATIENCE_MILLISECONDS)
        await context.add_init_script(SPIES)
        page = await context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        yield page
    assert faults == []
    assert len(hosts - {""}) == 1


def button(page, name):
    return page.get_by_role("button", name=name, exact=isinstance(name, str))


async def holds(page, condition):
    """Waits until a JavaScript expression is true in the page."""
    await page.wait_for_function(f"() => {condition}", polling=20)


async def next_frames(page):
    """Waits until the page has been laid out, and has reacted to its new size."""
    await page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


async def give_key(page, key):
    await page.get_by_label("API key").fill(key)
    await page.keyboard.press("Enter")


async def drop(page, content=None, name="photo", media_type=""):
    await page.evaluate(DROP, [list(content or drawing()), name, media_type])


async def ask(page, text):
    await page.fill("#text", text)
    await button(page, "Send").click()


async def answered(page, count=1):
    """Waits until this many answers have ended."""
    await expect(page.locator(".assistant [aria-busy=false]")).to_have_count(count)


async def record(page, seconds=1):
    """Starts a recording, and waits until it holds this many seconds of sound."""
    await button(page, "Record").click()
    await has_heard(page, seconds)


async def has_heard(page, seconds):
    await expect(page.locator("#microphone-state")).to_have_text("Microphone on")
    await expect(page.locator("#microphone-time")).not_to_have_text(re.compile(f"^0:0[0-{seconds - 1}]$"))


async def fits_a_phone(phone):
    """Checks that every control and notice is wholly on the screen, and that nothing scrolls sideways."""
    for control in await phone.locator(CONTROLS).all():
        await expect(control).to_be_in_viewport(ratio=0.99)
    widths = await phone.locator("html, #log, #panel").evaluate_all("nodes => nodes.map((node) => node.scrollWidth)")
    assert max(widths) <= PHONE["width"]
    assert (await phone.locator("#text").bounding_box())["width"] >= 320
    assert (await phone.locator("main").bounding_box())["height"] >= 150
