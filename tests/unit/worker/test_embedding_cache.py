import asyncio

import pytest

from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Embedding, MediaRef, Prepared
from quartet_server.worker.embedding_cache import ENTRY_BYTES, EmbeddingCache

SIZE = ENTRY_BYTES + 1000


class Files:
    def __init__(self, entries, most_held=10 * SIZE):
        self.cache = EmbeddingCache(entries * SIZE, most_held)
        self.encoded, self.abandoned, self.go = [], [], asyncio.Event()
        self.go.set()

    def hold(self, key, **options):
        async def encode(entry):
            self.encoded.append(key)
            if key == "bad":
                raise ServingError(400, "Not a picture.")
            entry.prepared.set_result(Prepared([MediaRef(f"{key}-0", 1)]))
            try:
                await self.go.wait()
            except asyncio.CancelledError:
                self.abandoned.append(key)
                raise
            entry.embeddings[f"{key}-0"] = Embedding(key.encode() * 1000)

        return self.cache.hold("model", key, encode, **options)

    async def use(self, key, **options):
        with self.hold(key, **options) as entry:
            (ref,) = (await entry.description()).media
            await entry.done()
            return self.cache.get(ref.key).tensors[:1].decode()


async def test_the_least_recently_used_file_makes_room():
    files = Files(2)
    assert [await files.use(key) for key in "abacab"] == list("abacab")
    assert (files.encoded, files.cache.hits) == (list("abcb"), 2)
    assert (files.cache.held, files.cache.idle) == (0, 2 * SIZE)


async def test_a_file_in_flight_twice_is_encoded_once_and_survives_its_first_caller():
    files = Files(0)
    files.go.clear()
    first, second = (asyncio.ensure_future(files.use("a")) for _ in range(2))
    await asyncio.sleep(0.01)
    first.cancel()
    await asyncio.wait([first])
    files.go.set()
    assert (await second, files.encoded, files.cache.get("a-0")) == ("a", ["a"], None)


async def test_work_that_nobody_waits_for_is_cancelled_and_not_kept():
    files = Files(2)
    files.go.clear()
    with files.hold("a") as entry:
        await entry.description()
    files.go.set()
    assert (await files.use("a"), files.encoded, files.abandoned) == ("a", ["a", "a"], ["a"])


async def test_a_failure_reaches_every_caller_and_is_not_kept():
    files = Files(2)
    errors = await asyncio.gather(files.use("bad"), files.use("bad"), return_exceptions=True)
    assert ([error.status for error in errors], files.cache.idle) == ([400, 400], 0)


async def test_what_must_not_be_cached_is_dropped():
    files = Files(2)
    await files.use("a", keep=False)
    assert (files.cache.idle, files.cache.get("a-0")) == (0, None)


async def test_held_embeddings_are_never_dropped_and_past_their_bound_new_files_are_refused():
    files = Files(0, most_held=SIZE - 1)
    with files.hold("a") as entry:
        await entry.done()
        assert await files.use("a") == "a"
        with pytest.raises(ServingError, match="memory is full"):
            await files.use("b")
    assert await files.use("b") == "b"
