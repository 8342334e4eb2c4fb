"""Listening sockets that work on IPv4-only, IPv6-only and dual-stack hosts."""

import socket


def every_address() -> str:
    """The host that stands for all of this machine's addresses, of every family that it has."""
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def listen(host: str, port: int) -> socket.socket:
    """Opens a listening socket. `::` takes IPv4 connections too, which Python and asyncio would otherwise refuse."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    dual_stack = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual_stack)
