"""An encoder stage's cache of embeddings, with an encoder that only records what it is asked for."""

import asyncio

import pytest

from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Embedding, MediaRef, Prepared
from quartet_server.worker.embedding_cache import ENTRY_BYTES, EmbeddingCache

SIZE = ENTRY_BYTES + 1000
"""What one encoded file takes."""


class Files:
    """A cache that keeps this many idle files, and its encoder. A file's key is one letter, or "bad"."""

    def __init__(self, idle_files, most_held=10 * SIZE):
        self.cache = EmbeddingCache(idle_files * SIZE, most_held)
        self.encoded = []
        self.abandoned = []
        self.may_finish = asyncio.Event()
        self.may_finish.set()

    def hold(self, key, **options):
        async def encode(file):
            self.encoded.append(key)
            if key == "bad":
                raise ServingError(400, "Not a picture.")
            file.prepared.set_result(Prepared([MediaRef(f"{key}-0", 1)]))
            try:
                await self.may_finish.wait()
            except asyncio.CancelledError:
                self.abandoned.append(key)
                raise
            file.embeddings[f"{key}-0"] = Embedding(key.encode() * 1000)

        return self.cache.hold("model", key, encode, **options)

    async def use(self, key, **options):
        """Has a file encoded, and returns the first letter of its embedding, which should be its key."""
        with self.hold(key, **options) as file:
            (media,) = (await file.wait_until_prepared()).media
            await file.wait_until_encoded()
            return self.cache.get(media.key).tensors[:1].decode()


async def test_the_least_recently_used_file_makes_room():
    files = Files(2)
    assert [await files.use(key) for key in "abacab"] == list("abacab")
    assert files.encoded == list("abcb")
    assert files.cache.hits == 2
    assert files.cache.held_bytes == 0
    assert files.cache.idle_bytes == 2 * SIZE


async def test_a_file_in_flight_twice_is_encoded_once_and_survives_its_first_caller():
    files = Files(0)
    files.may_finish.clear()
    first = asyncio.ensure_future(files.use("a"))
    second = asyncio.ensure_future(files.use("a"))
    await asyncio.sleep(0.01)
    first.cancel()
    await asyncio.wait([first])
    files.may_finish.set()
    assert await second == "a"
    assert files.encoded == ["a"]
    assert files.cache.get("a-0") is None


async def test_work_that_nobody_waits_for_is_cancelled_and_not_kept():
    files = Files(2)
    files.may_finish.clear()
    with files.hold("a") as file:
        await file.wait_until_prepared()
    files.may_finish.set()
    assert await files.use("a") == "a"
    assert files.encoded == ["a", "a"]
    assert files.abandoned == ["a"]


async def test_a_failure_reaches_every_caller_and_is_not_kept():
    files = Files(2)
    errors = await asyncio.gather(files.use("bad"), files.use("bad"), return_exceptions=True)
    assert [error.status for error in errors] == [400, 400]
    assert files.cache.idle_bytes == 0


async def test_what_must_not_be_cached_is_dropped():
    files = Files(2)
    await files.use("a", keep=False)
    assert files.cache.idle_bytes == 0
    assert files.cache.get("a-0") is None


async def test_held_embeddings_are_never_dropped_and_past_their_bound_new_files_are_refused():
    files = Files(0, most_held=SIZE - 1)
    with files.hold("a") as file:
        await file.wait_until_encoded()
        assert await files.use("a") == "a"
        with pytest.raises(ServingError, match="memory is full"):
            await files.use("b")
    assert await files.use("b") == "b"


async def test_a_file_is_fresh_until_a_moment_after_it_is_encoded_however_long_it_is_held(monkeypatch):
    monkeypatch.setattr("quartet_server.worker.embedding_cache.FRESH_SECONDS", 0)
    files = Files(idle_files=1)
    files.may_finish.clear()
    with files.hold("a") as file:
        await asyncio.sleep(0.01)
        assert files.cache.is_fresh("a-0")
        files.may_finish.set()
        await file.wait_until_encoded()
        await asyncio.sleep(0.01)
        assert not files.cache.is_fresh("a-0")
