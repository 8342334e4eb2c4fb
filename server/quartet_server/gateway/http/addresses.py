"""Which addresses a request may have the gateway connect to."""

from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_NAT64 = ip_network("64:ff9b::/96")
_UNICAST = ip_network("2000::/3")
# Some versions of Python call these public. The first is where Azure's hosts serve their own machines.
_NOT_PUBLIC = [
    ip_network(block) for block in ("168.63.129.16/32", "192.0.0.0/24", "192.88.99.0/24", "2001::/23", "3fff::/20")
]


def may_connect(host: str, address: str, allowed: Iterable[str]) -> bool:
    """Says whether an address is public or `allowed`. `host` is the URL's name for it, before it was resolved."""
    target = _unwrapped(ip_address(address))
    name = host.lower().removesuffix(".")
    return _is_public(target) or any(_covers(entry, name, target) for entry in allowed)


def _unwrapped(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """Returns the IPv4 address that an IPv6 one stands for, if any, since both lead to the same place."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    unicast = address in _UNICAST if address.version == 6 else not address.is_multicast
    return unicast and address.is_global and not any(address in block for block in _NOT_PUBLIC)


def _covers(entry: str, host: str, address: IPv4Address | IPv6Address) -> bool:
    """Says whether an entry of the allow list, which is a block of addresses, a name or `*.name`, has this host."""
    with suppress(ValueError):
        return address in ip_network(entry, strict=False)
    return host.endswith(entry[1:]) if entry.startswith("*.") else host == entry
