"""The queue's own logic, with its real threads, over an encoder whose answers can be worked out by hand."""

import threading
from collections import defaultdict

import pytest
import torch

from quartet_server.engine.encoder import EncoderInputs, Unit
from quartet_server.engine.encoder_runner import QUICK_BYTES, EncoderRunner
from quartet_server.engine.kvcache.transfer import unpack_embedding
from quartet_server.engine.oom import StepOutOfMemoryError
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode
from tests.support.deployment import eventually


class Doubler:
    """`b"12,3"` is two units, of the pieces 1 and 2 and of the piece 3. A file with a `?` waits for `go`."""

    def __init__(self):
        self.passes, self.go, self.during_a_pass = [], threading.Event(), lambda: None

    def prepare(self, request):
        if request.data == b"bad":
            raise ServingError(400, "Not a picture.")
        if b"?" in request.data:
            self.go.wait()
        units = filter(None, request.data.decode().strip("? ").split(","))
        return EncoderInputs(
            [Unit([{"x": torch.tensor([[float(digit)]])} for digit in unit], len(unit)) for unit in units]
        )

    def encode(self, pieces):
        self.passes.append(sorted(piece["x"].item() for piece in pieces))
        self.during_a_pass()
        return [2 * piece["x"] for piece in pieces]


class Rig:
    def __init__(self, *files, max_batch):
        self.encoder, self.events, self.count = Doubler(), defaultdict(list), 0
        self.queue = EncoderRunner(self.encoder, max_batch, lambda: None, lambda n, event: self.events[n].append(event))
        self.start(*files)

    def start(self, *files):
        for data in files:
            self.queue.start(self.count, Encode("m", "f", "image", data), f"key{self.count}")
            self.count += 1

    def rest(self):
        eventually(lambda: self.queue.busy_seconds() < 0.001 and not self.queue._preparing and not self.queue._storing)

    def finish(self):
        while self.rest() or self.queue.step():
            pass

    def embeddings(self, number):
        return [unpack_embedding(event, 1).flatten().tolist() for event in self.events[number][1:]]


def test_pieces_of_several_requests_share_a_pass_and_go_back_to_their_own():
    rig = Rig(b"12,3", b"bad", b"", b"456", max_batch=4)
    rig.finish()
    assert rig.encoder.passes == [[1, 2, 3, 4], [5, 6]]
    assert [(ref.key, ref.rows) for ref in rig.events[0][0].media] == [("key0-0", 2), ("key0-1", 1)]
    assert (rig.embeddings(0), rig.embeddings(3)) == ([[2, 4], [6]], [[8, 10, 12]])
    assert [event.status for event in rig.events[1]] == [400]
    assert [event.media for event in rig.events[2]] == [[]]


def test_the_rest_of_a_cancelled_item_is_skipped():
    rig = Rig(b"12345", b"6", max_batch=2)
    rig.rest()
    rig.queue.step()
    rig.queue.cancel(0)
    rig.finish()
    assert rig.encoder.passes == [[1, 2], [6]]
    assert (rig.embeddings(0), rig.embeddings(1)) == ([], [[12]])


def test_only_a_few_items_are_prepared_ahead():
    rig = Rig(*[b"1"] * 30, max_batch=2)
    rig.rest()
    assert 4 <= len(rig.events) <= 5
    rig.finish()
    assert [rig.embeddings(number) for number in range(30)] == [[[2]]] * 30


def test_files_are_prepared_during_a_pass_and_then_run_as_one():
    rig = Rig(b"0", max_batch=8)

    def eight_arrive():
        rig.encoder.during_a_pass = lambda: None
        rig.start(*(b"%d" % digit for digit in range(1, 9)))
        eventually(lambda: len(rig.events) == 9)

    rig.encoder.during_a_pass = eight_arrive
    rig.finish()
    assert rig.encoder.passes == [[0], [1, 2, 3, 4, 5, 6, 7, 8]]


def test_a_pass_waits_for_a_small_file_that_is_being_prepared_but_not_for_a_large_one():
    small, large = Rig(b"1", b"2?", max_batch=8), Rig(b"1", b"2?" + b" " * QUICK_BYTES, max_batch=8)
    try:
        eventually(large.queue.step)
        eventually(lambda: small.events[0] and len(small.queue._preparing) == 1)
        assert not small.queue.step()
        eventually(lambda: small.queue.busy_seconds() > 0.05)  # by this, the rank knows of a thread that hangs
    finally:
        for rig in (small, large):
            rig.encoder.go.set()
            rig.finish()
    assert (small.encoder.passes, large.encoder.passes) == ([[1, 2]], [[1], [2]])


def test_a_pass_that_runs_out_of_memory_is_halved_until_one_request_alone_fails():
    rig = Rig(b"12", b"9", b"4", max_batch=4)

    def starve():
        if 9 in rig.encoder.passes[-1]:
            raise torch.OutOfMemoryError

    rig.encoder.during_a_pass = starve
    for _ in range(3):
        with pytest.raises(StepOutOfMemoryError):
            rig.finish()
        rig.queue.shrink()
    rig.finish()
    assert (rig.embeddings(0), rig.events[1][-1].code, rig.embeddings(2)) == ([[2, 4]], "out_of_memory", [[8]])
