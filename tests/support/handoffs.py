"""Hand-offs between two engines of the test's own process, over real sockets."""

import contextlib
import http.client
import socket
import threading

import msgspec

from quartet_server.wire.engine_events import Handoff, Offered
from quartet_server.wire.fetch import Fetch
from quartet_server.wire.messages import Failure, KvOffer, Tokens
from tests.support.deployment import eventually


@contextlib.contextmanager
def listening(prefill, wrap=lambda connected: connected):
    """Does a worker's part for an engine, and yields its `host:port`. `wrap` may put another socket in between."""

    def accept():
        with contextlib.suppress(OSError):
            while True:
                connected, _ = listener.accept()
                with connected.makefile("rb") as request:
                    request.readline()
                    length = int(http.client.parse_headers(request)["content-length"])
                    fetch = msgspec.msgpack.decode(request.read(length), type=Fetch)
                prefill.runners[fetch.rank].connector.endpoint.serve(wrap(connected), fetch)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            for runner in prefill.runners:  # or a test that fails would leave threads that wait for ever
                for outgoing in list(runner.connector.outgoing.values()):
                    outgoing.close()


def begin(prefill, decode, request_id, request):
    """Has both engines admit a request, and returns the offer. Decode's prefix cache says what that leaves out."""
    decode.start(request_id, request, Handoff.RECEIVE)
    prefill.start(request_id, request, Handoff.SEND, skip=decode.events[request_id][-1].cached, takes_offer=True)
    offer = prefill.events[request_id][-1]
    assert isinstance(offer, KvOffer), offer
    return offer


def wait_for_end(decode, request_id):
    """Returns once a hand-off has given its first token, or has failed."""

    def has_ended():
        decode.admit()
        return isinstance(decode.events[request_id][-1], Tokens | Failure)

    eventually(has_ended, interval=0.002)


def hand_off(prefill, decode, request_id, request, wrap=lambda connected: connected):
    """Runs a request to its end, as a prefill pod and a decode pod do, and returns the offer between them."""
    offer = begin(prefill, decode, request_id, request)
    with listening(prefill, wrap) as pod:
        decode.feed(request_id, [Offered(pod, offer)])
        prefill.run()
        decode.feed(request_id, prefill.events[request_id][-1:])
        wait_for_end(decode, request_id)
    prefill.cancel(request_id)
    decode.run()
    return offer


def cut_after(count):
    """Returns a `wrap` under which a connection ends after this many bytes of its reply. Below 0, it lacks so many."""

    def wrap(connected):
        with socket.create_server(("127.0.0.1", 0)) as between:
            inner = socket.create_connection(between.getsockname())
            reply, _ = between.accept()

        def relay():
            with connected, reply, reply.makefile("rb") as stream:
                connected.sendall(stream.read()[:count])

        threading.Thread(target=relay, daemon=True).start()
        return inner

    return wrap
