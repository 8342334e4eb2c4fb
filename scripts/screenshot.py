"""Takes the README's picture of the page, with the models of examples/voice.yaml: `python -m scripts.screenshot`."""

import argparse
import asyncio
import re
import tempfile
from pathlib import Path

import yaml

from scripts.demo import EXAMPLES
from tests.clients.browser import DESKTOP, PHONE, answered, button, chromium, drop, next_frames, record, watched_tab
from tests.support.deployment import eventually, serve

PICTURE = EXAMPLES.parent / "docs/images/page.png"
QUESTION_SECONDS = 3


async def photograph(url: str, folder: Path, picture: Path, viewport: dict[str, int]) -> None:
    """Asks aloud about a drawing, and takes a picture once the answer has been spoken."""
    async with chromium(folder) as browser, watched_tab(browser, viewport=viewport) as page:
        await page.goto(url)
        await page.select_option("#model", "chat")
        await drop(page)
        await record(page, QUESTION_SECONDS)
        await button(page, "Stop and send").click()
        await answered(page)
        await button(page, re.compile("Hear again")).wait_for()
        for _ in range(2):  # the panel is drawn once an answer of /status has been read
            await page.wait_for_event("response", lambda response: response.url.endswith("/status"))
        await page.evaluate("document.activeElement.blur()")
        await next_frames(page)
        await page.screenshot(path=picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, default=PICTURE)
    parser.add_argument("--phone", action="store_true", help="use a window that is 360 pixels wide")
    arguments = parser.parse_args()
    spec = yaml.safe_load((EXAMPLES / "voice.yaml").read_text())["spec"]
    with tempfile.TemporaryDirectory() as folder, serve(Path(folder), spec) as deployment:
        eventually(deployment.healthy, seconds=300)
        asyncio.run(photograph(deployment.url, Path(folder), arguments.picture, PHONE if arguments.phone else DESKTOP))


if __name__ == "__main__":
    main()
