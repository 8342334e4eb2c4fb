"""The queue's own logic, over an encoder whose answers can be worked out by hand."""

from collections import defaultdict
from concurrent.futures import Executor, Future

import torch

from quartet_server.engine.encoding import EncoderQueue, Inputs
from quartet_server.engine.handoff import unpack_embedding
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode


class Doubler:
    """`b"12,3"` is two groups, of the pieces 1 and 2 and of the piece 3."""

    def __init__(self):
        self.passes = []

    def prepare(self, request):
        if request.data == b"bad":
            raise ServingError(400, "Not a picture.")
        groups = request.data.decode().split(",") if request.data else []
        return Inputs([[torch.tensor([[float(digit)]]) for digit in group] for group in groups])

    def encode(self, pieces):
        self.passes.append(pieces.flatten().tolist())
        return 2 * pieces


class AtOnce(Executor):
    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except ServingError as error:
            future.set_exception(error)
        return future


def queue_with(*items, max_batch):
    encoder, events = Doubler(), defaultdict(list)
    queue = EncoderQueue(encoder, max_batch, AtOnce(), lambda: None, lambda number, event: events[number].append(event))
    for number, data in enumerate(items):
        queue.start(number, Encode("m", "f", "image", data), f"key{number}")
    for _ in range(len(items) + 1):
        queue.admit()
    return queue, encoder, events


def finish(queue):
    for _ in range(50):
        queue.admit()
        queue.step()


def embeddings(events):
    return [unpack_embedding(event, 1).flatten().tolist() for event in events[1:]]


def test_pieces_of_several_requests_share_a_pass_and_go_back_to_their_own():
    queue, encoder, events = queue_with(b"12,3", b"bad", b"", b"456", max_batch=4)
    finish(queue)
    assert encoder.passes == [[1, 2, 3, 4], [5, 6]]
    assert (events[0][0].keys, embeddings(events[0])) == (["key0-0", "key0-1"], [[2, 4], [6]])
    assert [event.status for event in events[1]] == [400]
    assert [event.keys for event in events[2]] == [[]]
    assert embeddings(events[3]) == [[8, 10, 12]]


def test_the_rest_of_a_cancelled_item_is_skipped():
    queue, encoder, events = queue_with(b"12345", b"6", max_batch=2)
    queue.step()
    queue.cancel(0)
    finish(queue)
    assert encoder.passes == [[1, 2], [6]]
    assert (embeddings(events[0]), embeddings(events[1])) == ([], [[12]])


def test_only_a_few_items_are_prepared_ahead():
    queue, _, events = queue_with(*[b"1"] * 30, max_batch=2)
    assert 4 <= len(events) <= 6
    finish(queue)
    assert [embeddings(events[number]) for number in range(30)] == [[[2]]] * 30
