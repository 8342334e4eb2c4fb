"""Listening on hosts of either address family."""

import socket

import pytest

from quartet_server.contract.listening import every_address, listen


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this host has no IPv6")
@pytest.mark.parametrize("client_host", ["127.0.0.1", "::1"])
def test_one_socket_takes_both_families(client_host):
    with listen(every_address(), 0) as listener, socket.create_connection((client_host, listener.getsockname()[1])):
        connection, (peer, *_) = listener.accept()
        connection.close()
    assert peer.removeprefix("::ffff:") == client_host


def test_a_host_without_ipv6_listens_on_ipv4(monkeypatch):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    with listen(every_address(), 0) as listener:
        assert listener.getsockname()[0] == "0.0.0.0"
