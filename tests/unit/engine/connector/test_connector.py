"""KV from one engine's ranks to another's, over real sockets and real NIXL."""

import socket
import sys
import threading

import pytest
import torch
from msgspec.structs import replace

from quartet_server.engine.connector import nixl
from quartet_server.engine.generation import handoff
from quartet_server.kernels.fp8 import FP8
from quartet_server.wire.engine_events import Handoff, Offered
from quartet_server.wire.messages import Tokens
from tests.support.deployment import eventually
from tests.support.engine import Engine, generation, random_prompt, reference_answer, torch_backend
from tests.support.handoffs import begin, cut_after, hand_off, listening, wait_for_end
from tests.support.paths import TOLERANCE, error_of, native_backend
from tests.support.thread_ranks import sharded_engine

PROMPT = random_prompt(301)
REQUEST = generation(PROMPT, 3)
each_transport = pytest.mark.parametrize("transport", ["tcp", "nixl"])


@pytest.fixture
def nixl_reads(monkeypatch):
    """Gives a list that gets, for each block that NIXL was to read, whether it did."""
    outcomes = []
    read = nixl.NixlAgent.read

    def counting_read(*arguments):
        slot = read(*arguments)
        outcomes.append(slot is not None)
        return slot

    monkeypatch.setattr(nixl.NixlAgent, "read", counting_read)
    return outcomes


def assert_never_decoded_from(decode):
    assert not any(isinstance(event, Tokens) for event in decode.events[0])
    assert decode.generator.stats.kv_pages_used == 0
    assert decode.generator.stats.kv_pages_cached == 0


@pytest.mark.parametrize(("sends", "receives"), [("tcp", "tcp"), ("nixl", "nixl"), ("tcp", "nixl"), ("nixl", "tcp")])
def test_logits_equal_transformers_over_the_transport_that_both_have(
    reference, decoder, endpoint, nixl_reads, sends, receives
):
    prefill = Engine(decoder, endpoint=endpoint(sends))
    decode = Engine(decoder, endpoint=endpoint(receives))
    for request_id, length in enumerate([1, 64, 301]):
        hand_off(prefill, decode, request_id, generation(random_prompt(length), 3))
        assert error_of(decode, request_id, reference, random_prompt(length)) < TOLERANCE
    assert decode.generator.stats.prefill_tokens == 0
    assert prefill.generator.stats.kv_pages_used == 0
    assert set(nixl_reads) == ({True} if sends == receives == "nixl" else set())


@pytest.mark.parametrize(("senders", "receivers"), [(1, 4), (4, 2), (8, 1), (2, 8)])
def test_kv_passes_between_any_two_numbers_of_ranks(folder, reference, senders, receivers):
    with (
        sharded_engine(folder, native_backend, senders) as prefill,
        sharded_engine(folder, lambda: torch_backend(page_size=64), receivers) as decode,
    ):
        hand_off(prefill, decode, 0, generation(PROMPT[:70], 2))
        assert error_of(decode, 0, reference, PROMPT[:70]) < TOLERANCE


@pytest.mark.parametrize(("sent", "kept"), [(torch.bfloat16, torch.float32), (FP8, FP8)])
def test_kv_that_is_handed_off_is_what_prefill_itself_would_go_on_from(decoder, sent, kept):
    alone = Engine(decoder, kv_dtype=sent)
    alone.start(0, REQUEST)
    alone.run()
    decode = Engine(decoder, kv_dtype=kept)
    hand_off(Engine(decoder, kv_dtype=sent), decode, 0, REQUEST)
    torch.testing.assert_close(decode.logits[0][0], alone.logits[0][1], atol=0 if sent == kept else 0.1, rtol=0)


def test_kv_leaves_while_the_prompt_is_computed_and_no_step_copies_any(decoder, endpoint, monkeypatch):
    prefill = Engine(decoder, endpoint=endpoint("tcp"))
    decode = Engine(decoder)
    copying_threads = set()
    pool_type = type(prefill.runners[0]._cache.pool)
    copy = pool_type._copy
    monkeypatch.setattr(
        pool_type, "_copy", lambda *a, **k: copying_threads.add(threading.current_thread()) or copy(*a, **k)
    )
    offer = begin(prefill, decode, 0, REQUEST)
    with listening(prefill) as pod:
        decode.feed(0, [Offered(pod, offer)])
        prefill.run(steps=3)
        assert not prefill.answer(0)
        eventually(lambda: decode.runners[0].connector.incoming[0].arrived >= 128)
    assert len(copying_threads) == 2
    assert threading.current_thread() not in copying_threads
    prefill.cancel(0)
    decode.cancel(0)


@pytest.mark.parametrize("count", [0, 30, 5000, -1])
def test_a_hand_off_that_is_cut_is_never_decoded_from_and_can_be_tried_again(reference, decoder, count):
    prefill = Engine(decoder)
    decode = Engine(decoder)
    hand_off(prefill, decode, 0, REQUEST, cut_after(count))
    assert decode.failure(0).status == 503
    assert_never_decoded_from(decode)
    hand_off(prefill, decode, 1, REQUEST)
    assert decode.answer(1) == reference_answer(reference, PROMPT, 3)


@each_transport
def test_an_offer_that_is_withdrawn_half_way_is_never_decoded_from(decoder, endpoint, transport):
    prefill = Engine(decoder, endpoint=endpoint(transport))
    decode = Engine(decoder, endpoint=endpoint(transport))
    offer = begin(prefill, decode, 0, REQUEST)
    with listening(prefill) as pod:
        decode.feed(0, [Offered(pod, offer), Tokens([5])])
        prefill.run(steps=3)
        eventually(lambda: decode.runners[0].connector.incoming[0].arrived)
        prefill.cancel(0)
        wait_for_end(decode, 0)
    assert_never_decoded_from(decode)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fingerprint": "another"}, "other weights"),
        ({"shape": "[(3, 2, 1, 4, 32, None)] 0"}, "does not fit the model"),
        ({"dtype": "torch.int64"}, "does not fit the model"),
        ({"end": 300}, "tokens 0 to 300 came"),
        ({"heads": [[(0, 3)]]}, "no rank holds head 3"),
        ({"heads": [[]]}, "heads do not fit"),
        ({"block_bytes": 1 << 40}, "its blocks"),
    ],
)
def test_an_offer_that_does_not_fit_is_refused_before_anything_is_fetched(decoder, change, cause):
    decode = Engine(decoder)
    offer = begin(Engine(decoder), decode, 0, REQUEST)
    decode.feed(0, [Offered("127.0.0.1:1", replace(offer, **change)), Tokens([5])])
    assert decode.failure(0).code == "bad_handoff"
    assert cause in decode.failure(0).message
    assert_never_decoded_from(decode)


@each_transport
def test_what_comes_for_a_cancelled_request_never_reaches_the_next_user_of_its_pages(
    reference, decoder, endpoint, transport
):
    prefill = Engine(decoder, endpoint=endpoint(transport))
    decode = Engine(decoder, tokens=320, endpoint=endpoint(transport))
    offer = begin(prefill, decode, 0, REQUEST)
    other_prompt = random_prompt(300)
    with listening(prefill) as pod:
        decode.feed(0, [Offered(pod, offer)])
        prefill.run(steps=2)
        eventually(lambda: decode.runners[0].connector.incoming[0].arrived)
        fetches = decode.runners[0].connector._fetches[0]
        decode.cancel(0)
        decode.start(1, generation(other_prompt))
        decode.run(steps=6)
        prefill.run()
        assert isinstance(fetches[0].exception(timeout=60), OSError)
        decode.run()
    assert error_of(decode, 1, reference, other_prompt) < TOLERANCE
    prefill.cancel(0)


def test_a_prompt_that_nobody_takes_keeps_its_pages_only_for_a_while(decoder, monkeypatch):
    prefill = Engine(decoder)
    prefill.start(0, REQUEST, Handoff.SEND, takes_offer=True)
    prefill.run()
    assert len(prefill.answer(0)) == 1
    assert prefill.generator.stats.kv_pages_used > 0
    monkeypatch.setattr(handoff, "STALL_SECONDS", 0)
    prefill.admit()
    assert "took none of a prompt's KV" in prefill.failure(0).message
    assert prefill.generator.stats.kv_pages_used == 0


def test_kv_comes_by_tcp_while_nixl_cannot_reach_its_peer_and_a_note_says_why(
    reference, decoder, endpoint, nixl_reads, monkeypatch
):
    monkeypatch.setattr(nixl, "READ_SECONDS", 0.2)
    prefill = Engine(decoder, endpoint=endpoint("nixl"))
    decode = Engine(decoder, endpoint=endpoint("nixl"))
    with monkeypatch.context() as blocked:  # a peer that is not polled answers no more than one behind a firewall
        blocked.setattr(
            nixl.NixlAgent, "serve_until_readable", lambda _, connection: connection.socket.recv(1, socket.MSG_PEEK)
        )
        for request_id in range(2):
            hand_off(prefill, decode, request_id, generation(random_prompt(200 + request_id), 3))
            assert error_of(decode, request_id, reference, random_prompt(200 + request_id)) < TOLERANCE
    assert nixl_reads == [False]
    (note,) = decode.generator.stats.notes
    assert "through NIXL (no answer in 0.2 seconds), so it comes by TCP" in note

    monkeypatch.setattr(nixl, "READ_SECONDS", 60)
    monkeypatch.setattr(nixl, "RETRY_SECONDS", 0)
    hand_off(prefill, decode, 2, REQUEST)
    assert error_of(decode, 2, reference, PROMPT) < TOLERANCE
    assert set(nixl_reads[1:]) == {True}
    assert not decode.generator.stats.notes


def test_stalled_readers_that_hold_every_slot_hold_up_no_other(reference, decoder, endpoint, nixl_reads, monkeypatch):
    monkeypatch.setattr(nixl, "SLOT_SECONDS", 0.01)
    sending = endpoint("nixl")
    while sending._nixl.take_slot(0) is not None:
        pass
    decode = Engine(decoder, endpoint=endpoint("nixl"))
    hand_off(Engine(decoder, endpoint=sending), decode, 0, REQUEST)
    assert error_of(decode, 0, reference, PROMPT) < TOLERANCE
    assert not nixl_reads


def test_a_nixl_that_is_absent_or_cannot_start_is_named_with_its_remedy(endpoint, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "absent0")
    with pytest.raises(nixl.NixlUnavailableError, match=r"cannot start .* UCX_NET_DEVICES"):
        endpoint("nixl")
    monkeypatch.setitem(sys.modules, "nixl_cu13", None)
    with pytest.raises(nixl.NixlUnavailableError, match="--build-arg NIXL=1"):
        endpoint("nixl")
