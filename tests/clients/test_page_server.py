"""What the page says of the server: that it wants a key, that it is lost or frozen, and how its pods are."""

import re

import pytest
from playwright.async_api import expect

from quartet_server.contract.report import AdapterReport, DeviceReport, FollowerReport, ModelReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import AliasTarget, GatewayModel
from tests.clients.browser import answered, ask, button, give_key
from tests.clients.scripted_page import MODELS, Assistant, is_ready, visiting

pytestmark = pytest.mark.asyncio(loop_scope="module")

MIB = 2**20


async def test_a_key_is_asked_for_and_a_wrong_one_is_said_to_be_refused(page, tmp_path):
    (tmp_path / "team").write_text("right")
    async with visiting(page, Assistant(), api_key_folder=str(tmp_path)):
        message = page.locator("#key-message")
        for wrong in ("wrong", "鍵"):
            await page.reload()
            await expect(message).to_have_text("This server needs an API key.")
            await expect(page.get_by_label("API key")).to_be_focused()
            await give_key(page, wrong)
            await expect(message).to_contain_text("That key was refused.")
        assert "Authorization" not in await page.inner_text("body")

        await give_key(page, " right ")
        await expect(message).to_be_hidden()
        await page.reload()
        await is_ready(page)
        await ask(page, "Hello")
        await answered(page)

        await button(page, "Forget key").click()
        await expect(message).to_have_text("This server needs an API key.")


async def test_a_key_that_is_revoked_is_asked_for_again_and_the_chat_goes_on(page, tmp_path):
    (tmp_path / "team").write_text("old")
    worker = Assistant()
    async with visiting(page, worker, api_key_folder=str(tmp_path)):
        await give_key(page, "old")
        await is_ready(page)
        await ask(page, "First")
        await answered(page)

        (tmp_path / "team").write_text("new")
        await expect(page.locator("#key-message")).to_contain_text("That key was refused.")
        await give_key(page, "new")
        await ask(page, "Second")
        await answered(page, 2)
        assert "First" in worker.prompts[-1]


async def test_a_lost_server_is_retried_and_every_word_of_that_is_cleared(page):
    async with visiting(page, Assistant()) as link:
        link.cut()
        await expect(page.locator("#connection")).to_have_text("The server cannot be reached. Trying again…")
        await expect(page.locator("#panel-summary")).to_contain_text("may no longer be true")
        await ask(page, "Hello")
        await expect(page.locator("#problem")).to_have_text("The server could not be reached.")
        await expect(page.locator("#text")).to_have_value("Hello")

        link.restore()
        await expect(page.locator("#connection")).to_be_hidden()
        await expect(page.locator("#problem")).to_be_hidden()
        await button(page, "Send").click()
        await answered(page)


async def test_a_proxy_with_no_server_behind_it_counts_as_a_lost_server(page):
    async with visiting(page, Assistant()):
        await page.route("**/status", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
        await expect(page.locator("#connection")).to_contain_text("cannot be reached")


async def test_a_frozen_server_is_noticed_and_its_answer_goes_on_when_it_thaws(page):
    async with visiting(page, Assistant()) as link:
        link.freeze()
        await ask(page, "Hello")
        await expect(page.locator("#connection")).to_have_text("The server is not answering. Trying again…")
        await expect(page.locator(".progress")).to_contain_text("Waiting for the server")
        link.restore()
        await expect(page.locator("#connection")).to_be_hidden()
        await expect(page.locator(".assistant .text")).to_have_text("A cat.")


async def test_an_answer_that_the_server_breaks_off_is_marked(page):
    worker = Assistant("Once upon a time")
    worker.pause_at(worker.moment_after("Once"))
    async with visiting(page, worker) as link:
        await ask(page, "A story")
        await expect(page.locator(".assistant .text")).to_have_text("Once")
        link.cut()
        await expect(page.locator(".mark")).to_have_text("Broken off. The connection to the server was lost.")


def model(state="ready", **fields):
    return ModelReport(state=state, fingerprint="f", parts=[Role.DECODE], **fields)


def device(name, used_mib, node=0):
    return DeviceReport(device=name, used_bytes=int(used_mib * MIB), budget_bytes=4096 * MIB, node=node)


async def test_a_pods_rows_add_up_and_each_state_is_explained_in_plain_sight(page):
    worker = Assistant()
    worker.reported = {"devices": [device("cpu", 2000.4)]}
    worker.models |= {
        "org/chat": model(weight_bytes=int(1100.6 * MIB), releasable_bytes=200 * MIB, running=2),
        "speech": model(weight_bytes=int(66.6 * MIB)),
        "text": model("evicted", loads=0),
        "voice": model("evicted", loads=1),
        "coming": ModelReport(state="loading", downloaded=0.25),
        "broken": ModelReport(state="failed", error="<b>No</b> such repository."),
    }
    async with visiting(page, worker):
        card = page.locator(".pod", has_text=worker.address)
        await expect(card.locator(".device > *")).to_have_text(["RAM in use", "2,000 of 4,096 MiB"])
        sizes = await card.locator(".part > :last-child").all_inner_texts()
        assert [size for size in sizes if size] == ["1,301 MiB", "67 MiB", "632 MiB"]

        def remarks(name):
            return card.locator(f".part:has(:text-is('{name}')) + .remarks")

        await expect(remarks("org/chat")).to_have_text("2 running.")
        await expect(remarks("text")).to_contain_text("Not loaded yet")
        await expect(remarks("voice")).to_contain_text("Unloaded")
        await expect(remarks("coming")).to_have_text("Downloading, 25%.")
        cause = remarks("broken").get_by_text("<b>No</b> such repository.")
        await expect(cause).to_be_visible()

        await cause.select_text()
        worker.reported = {"devices": [device("cpu", 2100)]}
        await expect(card.locator(".device")).to_contain_text("2,100")
        assert await page.evaluate("String(getSelection()).trim()") == "<b>No</b> such repository."


async def test_the_panel_names_a_groups_pods_and_gpus_and_a_pod_that_does_not_answer(page):
    leader = Assistant()
    devices = [device("cpu", 500), device("cpu", 400, node=1), device("cuda:0", 900), device("cuda:0", 1000, node=1)]
    leader.reported = {"devices": devices}
    leader.models["org/chat"] = model(weight_bytes=800 * MIB)
    follower = Assistant()
    identity = FollowerReport(pod_index=1, version="1")
    follower.reported = {"devices": [device("cpu", 400)], "stages": [], "models": {}, "follower": identity}
    silent = Assistant()
    silent.alive = False
    async with visiting(page, leader, follower, silent):
        leading, following, absent = (page.locator(".pod", has_text=pod.address) for pod in (leader, follower, silent))
        labels = ["RAM of pod 0", "RAM of pod 1", "GPU 0 of pod 0", "GPU 0 of pod 1"]
        await expect(leading.locator(".device > :first-child")).to_have_text(labels)
        await expect(leading.locator(".part > :last-child")).to_have_text(["800 MiB", "200 MiB"])
        await expect(following.get_by_role("heading")).to_have_text("decode follower")
        await expect(following).to_contain_text("Pod 1 of a group.")
        await expect(absent).to_contain_text("gets no report")


async def test_the_menu_offers_chat_models_adapters_and_aliases_by_kind(page):
    worker = Assistant()
    adapters = {"legal": AdapterReport(state="ready", fingerprint="a")}
    worker.models["text"] = model(adapters=adapters)
    models = [*(entry for entry in MODELS if entry.name != "text"), GatewayModel(name="text", adapters=["legal"])]
    aliases = {"best": [AliasTarget(model="legal", weight=3), AliasTarget(model="text", weight=1)]}
    async with visiting(page, worker, models=models, aliases=aliases):
        for group, names in (("Models", ["org/chat", "text"]), ("Adapters", ["legal"]), ("Aliases", ["best"])):
            await expect(page.locator(f"optgroup[label={group}] option")).to_have_text(names)
        await expect(page.locator(".pod", has_text="Alias best")).to_contain_text(re.compile("legal75%text25%"))
        await expect(page.locator(".pod", has_text=worker.address)).to_contain_text("Adapter legal: loads when asked")
