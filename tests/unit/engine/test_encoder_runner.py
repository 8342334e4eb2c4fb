"""The encoder runner, with its real threads, over an encoder whose answers can be worked out by hand."""

import threading
from collections import defaultdict

import pytest
import torch

from quartet_server.engine.encoder import EmbeddingTiles, EncoderInputs
from quartet_server.engine.encoder_runner import SMALL_FILE_BYTES, EncoderRunner
from quartet_server.engine.kvcache.transfer import unpack_embedding
from quartet_server.engine.oom import StepOutOfMemoryError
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

    def prepare(self, request):
        if request.data == b"bad":
            raise ServingError(400, "Not a picture.")
        if b"?" in request.data:
            self.unblock.wait()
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

    def __init__(self, *files, max_batch):
        self.encoder = DoublingEncoder()
        self.events = defaultdict(list)
        self.runner = EncoderRunner(self.encoder, max_batch, wake=lambda: None, emit=self._emit)
        self._next_id = 0
        self.submit(*files)

    def _emit(self, request_id, event):
        self.events[request_id].append(event)

    def submit(self, *files):
        for data in files:
            self.runner.submit(StartEncode(self._next_id, Encode("m", "f", "image", data), f"key{self._next_id}"))
            self._next_id += 1

    def wait_for_threads(self):
        runner = self.runner
        eventually(lambda: runner.busy_seconds() < 0.001 and not runner._preparing_since and not runner._storing_since)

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
    harness = Harness(b"12345", b"6", max_batch=2)
    harness.wait_for_threads()
    harness.runner.step()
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
        eventually(lambda: small.events[0] and len(small.runner._preparing_since) == 1)
        assert not small.runner.step()
        eventually(lambda: small.runner.busy_seconds() > 0.05)  # by this, the rank knows of a thread that hangs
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
