"""A tab of headless Chromium, for the tests of the page. One browser serves all the tests of a file."""

import pytest_asyncio

from tests.clients.browser import DESKTOP, PHONE, chromium, watched_tab


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser(tmp_path_factory):
    async with chromium(tmp_path_factory.mktemp("microphone")) as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    async with watched_tab(browser, viewport=DESKTOP) as page:
        yield page


@pytest_asyncio.fixture(loop_scope="module")
async def phone(browser):
    async with watched_tab(browser, viewport=PHONE, is_mobile=True, has_touch=True) as page:
        yield page
