"""Fetching one GGUF model from a repository of several."""

import dataclasses

import pytest

from quartet_server.contract.settings import HubSource
from quartet_server.models.opening import open_checkpoint
from quartet_server.storage import gguf_format
from quartet_server.storage.download import Download
from tests.support.engine import save_tiny, tiny_config
from tests.support.gguf_files import save_gguf
from tests.unit.storage.test_download import REPO, THREAD, failure, fetch, hub, mirror  # noqa: F401

# ruff: noqa: F811

FIRST = "Q8/model-00001-of-00002.gguf"
SECOND = "Q8/model-00002-of-00002.gguf"


@pytest.fixture(autouse=True)
def published(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_format, "_FIRST_READ_BYTES", 1000)
    (tmp_path / "repo/Q8").mkdir(parents=True)
    save_gguf(tmp_path / "repo/Q8/model.gguf", "llama", split_tensors=12, hidden_size=64)
    mirror.publish(REPO, tmp_path / "repo", **{"config.json": b"{}", "other.gguf": b"GGUF"})


async def test_a_model_is_judged_by_its_headers_and_then_only_its_files_are_fetched(mirror, hub, tmp_path):
    download = Download(HubSource(repo=REPO, path=FIRST), hub, lambda _: None)
    path = await THREAD.run(download.fetch_small_files())
    checkpoint = open_checkpoint(path)
    assert checkpoint.config.hidden_size == 64
    assert not checkpoint.is_fetched("")
    assert sum(mirror.bytes_sent().values()) < 20_000
    await THREAD.run(download.fetch_weights({str(checkpoint.location): ["model."]}))
    await THREAD.run(download.finish())
    assert set(mirror.bytes_sent()) == {FIRST, SECOND}
    assert open_checkpoint(path).fingerprint() == open_checkpoint(tmp_path / "repo" / FIRST).fingerprint()
    assert await fetch(dataclasses.replace(hub, offline=True), path=FIRST) == path


async def test_a_checkpoint_is_judged_though_a_gguf_file_of_its_repository_was_fetched(mirror, hub, tmp_path):
    save_tiny(tmp_path / "both", tiny_config("llama"))
    save_gguf(tmp_path / "both/model.gguf", "llama", hidden_size=64)
    mirror.publish(REPO, tmp_path / "both")
    await fetch(hub, path="model.gguf")
    folder = await THREAD.run(Download(HubSource(repo=REPO), hub, lambda _: None).fetch_small_files())
    assert not open_checkpoint(folder).is_fetched("")


async def test_a_mirror_without_ranges_sends_the_files_whole(mirror, hub):
    mirror.serves_ranges = False
    assert open_checkpoint(await fetch(hub, prefixes=(), path=FIRST)).is_fetched("")


@pytest.mark.parametrize(
    ("path", "words"),
    [("", "End the uri with one file"), ("absent.gguf", "has no absent.gguf"), ("other.gguf", "other.gguf is damaged")],
)
async def test_a_uri_that_names_no_model_is_refused(hub, path, words):
    assert words in (await failure(hub, path=path)).message
