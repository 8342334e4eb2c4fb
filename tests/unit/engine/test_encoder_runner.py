"""The encoder runner, with its real threads, over an encoder whose answers can be worked out by hand."""

import random
import threading
import time
from collections import defaultdict

import pytest
import torch

from quartet_server.engine.encoder import EmbeddingTiles, EncoderInputs
from quartet_server.engine.encoder_runner import EncoderRunner
from quartet_server.engine.kvcache.transfer import unpack_embedding
from quartet_server.engine.oom import StepOutOfMemoryError
from quartet_server.media.pool import LEAST_ROOM_BYTES, DecodingPool
from quartet_server.media.preparation import SMALL_FILE_BYTES, Cost, Preparation
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode
from quartet_server.wire.rank_messages import StartEncode
from tests.support.deployment import eventually


class DoublingEncoder:
    """Takes each digit of a file as a tile, and doubles it.

    `b"12,3"` is two units: one of the tiles 1 and 2, and one of the tile 3. A file with a `?` waits for `unblock`.
    """

    def __init__(self):
        self.passes = []
        self.unblock = threading.Event()
        self.during_a_pass = lambda: None
        self.peak_bytes = 0
        self.blocked = []

    def plan(self, request, most_bytes, keep_going):
        cost = Cost(self.peak_bytes, small=len(request.data) <= SMALL_FILE_BYTES)
        return Preparation(cost, lambda keep_going: self._prepare(request, keep_going))

    def _prepare(self, request, keep_going):
        if request.data == b"bad":
            raise ServingError(400, "Not a picture.")
        if b"?" in request.data:
            self.blocked.append(request.data[:1])
            while not self.unblock.wait(0.01):
                keep_going()
        units = []
        for digits in filter(None, request.data.decode().strip("? ").split(",")):
            tiles = [{"digit": torch.tensor([[float(digit)]])} for digit in digits]
            units.append(EmbeddingTiles(tiles, len(tiles)))
        return EncoderInputs(units)

    def encode(self, tiles):
        self.passes.append(sorted(tile["digit"].item() for tile in tiles))
        self.during_a_pass()
        return [2 * tile["digit"] for tile in tiles]


class Harness:
    """A runner and its events. Requests are numbered from 0, in the order of their files."""

    def __init__(self, *files, max_batch, pool=None):
        self.encoder = DoublingEncoder()
        self.events = defaultdict(list)
        self.pool = pool or DecodingPool()
        self.runner = EncoderRunner(self.encoder, max_batch, wake=lambda: None, emit=self._emit, pool=self.pool)
        self._next_id = 0
        self.submit(*files)

    def _emit(self, request_id, event):
        self.events[request_id].append(event)

    def submit(self, *files, claimant="", kind="image"):
        for data in files:
            request = Encode("m", "f", kind, data)
            self.runner.submit(StartEncode(self._next_id, request, f"key{self._next_id}", claimant))
            self._next_id += 1

    def wait_for_threads(self):
        deadline = time.monotonic() + 60
        while self.runner.busy_seconds():
            assert time.monotonic() < deadline
            time.sleep(0.001)

    def finish(self):
        self.wait_for_threads()
        while self.runner.step():
            self.wait_for_threads()

    def embeddings(self, request_id):
        return [unpack_embedding(event, 1).flatten().tolist() for event in self.events[request_id][1:]]


def test_tiles_of_several_requests_share_a_pass_and_go_back_to_their_own():
    harness = Harness(b"12,3", b"bad", b"", b"456", max_batch=4)
    harness.finish()
    assert harness.encoder.passes == [[1, 2, 3, 4], [5, 6]]
    assert [(ref.key, ref.rows) for ref in harness.events[0][0].media] == [("key0-0", 2), ("key0-1", 1)]
    assert harness.embeddings(0) == [[2, 4], [6]]
    assert harness.embeddings(3) == [[8, 10, 12]]
    assert [event.status for event in harness.events[1]] == [400]
    assert [event.media for event in harness.events[2]] == [[]]


def test_the_rest_of_a_cancelled_request_is_skipped():
    harness = Harness(b"12345", max_batch=2)
    harness.wait_for_threads()
    harness.runner.step()
    harness.submit(b"6")
    harness.runner.cancel(0)
    harness.finish()
    assert harness.encoder.passes == [[1, 2], [6]]
    assert harness.embeddings(0) == []
    assert harness.embeddings(1) == [[12]]


def test_only_a_few_files_are_prepared_ahead():
    harness = Harness(*[b"1"] * 30, max_batch=2)
    harness.wait_for_threads()
    assert 4 <= len(harness.events) <= 5
    harness.finish()
    assert [harness.embeddings(request_id) for request_id in range(30)] == [[[2]]] * 30


def test_files_are_prepared_during_a_pass_and_then_run_as_one():
    harness = Harness(b"0", max_batch=8)

    def eight_arrive():
        harness.encoder.during_a_pass = lambda: None
        harness.submit(*(b"%d" % digit for digit in range(1, 9)))
        eventually(lambda: len(harness.events) == 9)

    harness.encoder.during_a_pass = eight_arrive
    harness.finish()
    assert harness.encoder.passes == [[0], [1, 2, 3, 4, 5, 6, 7, 8]]


def test_a_pass_waits_for_a_small_file_that_is_being_prepared_but_not_for_a_large_one():
    small = Harness(b"1", b"2?", max_batch=8)
    large = Harness(b"1", b"2?" + b" " * SMALL_FILE_BYTES, max_batch=8)
    try:
        eventually(large.runner.step)
        eventually(lambda: small.events[0] and small.encoder.blocked)
        assert not small.runner.step()
    finally:
        for harness in (small, large):
            harness.encoder.unblock.set()
            harness.finish()
    assert small.encoder.passes == [[1, 2]]
    assert large.encoder.passes == [[1], [2]]


def test_a_pass_that_runs_out_of_memory_is_halved_until_one_request_alone_fails():
    harness = Harness(b"12", b"9", b"4", max_batch=4)

    def run_out_of_memory_on_nine():
        if 9 in harness.encoder.passes[-1]:
            raise torch.OutOfMemoryError

    harness.encoder.during_a_pass = run_out_of_memory_on_nine
    for _ in range(3):
        with pytest.raises(StepOutOfMemoryError):
            harness.finish()
        harness.runner.shrink()
    harness.finish()
    assert harness.embeddings(0) == [[2, 4]]
    assert harness.events[1][-1].code == "out_of_memory"
    assert harness.embeddings(2) == [[8]]


def test_a_thread_that_shows_no_progress_is_reported():
    harness = Harness(max_batch=8)
    harness.encoder.plan = lambda *_: harness.encoder.unblock.wait() and EncoderInputs([])
    harness.submit(b"1")
    try:
        eventually(lambda: harness.runner.busy_seconds() > 0.05)
    finally:
        harness.encoder.unblock.set()


LARGE = b"?" + b" " * SMALL_FILE_BYTES


def test_small_files_pass_large_ones_and_images_pass_recordings():
    harness = Harness(*[b"1" + LARGE] * 5, max_batch=8)
    harness.submit(*[b"2?"] * 5, kind="audio")
    try:
        eventually(lambda: len(harness.encoder.blocked) >= 3)
        harness.submit(b"3")
        eventually(lambda: harness.events[10])
    finally:
        harness.encoder.unblock.set()
        harness.finish()
    assert [harness.embeddings(request_id) for request_id in range(11)] == [[[2]]] * 5 + [[[4]]] * 5 + [[[6]]]


def test_a_file_does_not_wait_for_the_32_of_another_request():
    harness = Harness(max_batch=4)
    harness.submit(*[b"111111"] * 32, claimant="many")
    harness.wait_for_threads()
    harness.runner.step()
    harness.submit(b"9", claimant="one")
    harness.finish()
    assert 9 in harness.encoder.passes[1]
    assert all(harness.embeddings(request_id) == [[2] * 6] for request_id in range(32))


def test_a_short_file_passes_a_long_one_in_a_pass_of_its_own():
    harness = Harness(b"1" * 60, max_batch=8)
    harness.wait_for_threads()
    harness.runner.step()
    harness.submit(b"9")
    harness.finish()
    assert harness.encoder.passes[1] == [9]


def test_a_long_file_ends_although_short_ones_never_stop_coming():
    harness = Harness(b"1" * 12, max_batch=2)
    for _ in range(40):
        harness.submit(b"2", b"2")
        harness.wait_for_threads()
        harness.runner.step()
    harness.wait_for_threads()
    assert harness.embeddings(0) == [[2] * 12]


def test_decoding_stops_when_its_job_is_closed():
    harness = Harness(b"1?", max_batch=8)
    eventually(lambda: harness.encoder.blocked)
    harness.runner.cancel(0)
    harness.wait_for_threads()
    assert not harness.events


def test_the_models_of_a_rank_share_one_room_for_decoding():
    first = Harness(max_batch=8)
    second = Harness(max_batch=8, pool=first.pool)
    first.encoder.peak_bytes = second.encoder.peak_bytes = int(0.6 * LEAST_ROOM_BYTES)
    first.submit(b"1?")
    eventually(lambda: first.encoder.blocked)
    second.submit(b"2")
    try:
        eventually(lambda: second.runner._jobs[0].decoding)
        assert not second.runner._jobs[0].task.running
        assert not second.events
    finally:
        first.encoder.unblock.set()
    second.finish()
    assert second.embeddings(0) == [[4]]


@pytest.mark.parametrize("seed", range(3))
def test_whatever_comes_and_goes_the_rest_is_encoded_and_no_memory_stays_held(seed):
    generator = random.Random(seed)
    harness = Harness(max_batch=3)
    harness.encoder.peak_bytes = LEAST_ROOM_BYTES // 3
    files = {}
    for request_id in range(30):
        files[request_id] = [generator.randrange(10) for _ in range(generator.randint(1, 7))]
        harness.submit("".join(map(str, files[request_id])).encode(), claimant=generator.choice("abc"))
        if generator.random() < 0.3:
            cancelled = generator.choice(list(files))
            harness.runner.cancel(cancelled)
            del files[cancelled]
        if generator.random() < 0.5:
            harness.runner.step()
    harness.finish()
    for request_id, digits in files.items():
        assert harness.embeddings(request_id) == [[2 * digit for digit in digits]]
    assert not harness.pool._started
