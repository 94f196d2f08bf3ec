"""Which addresses lead inward: to this host, its networks or its cloud's metadata service.

The table is our own, since `ipaddress` calls several of these global. It is not in the ontology,
so that no edit can open one by mistake: `:connectTo` names each exception.
"""

from __future__ import annotations

from collections.abc import Collection
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from socket import AF_INET, AF_INET6

import psutil

_INWARD = [
    ip_network(network)
    for network in (
        *("0.0.0.0/8", "127.0.0.0/8"),  # this host
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"),  # private
        "100.64.0.0/10",  # carriers' and overlay networks, and Alibaba's metadata
        "169.254.0.0/16",  # link-local, and most clouds' metadata
        "168.63.129.16/32",  # Azure's metadata
        "192.0.0.0/24",  # protocol assignments, and Oracle's metadata
        *("192.88.99.0/24", "198.18.0.0/15"),  # 6to4 relays, and benchmarking
        *("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24"),  # documentation
        "224.0.0.0/3",  # multicast, reserved and broadcast
        "2001::/23",  # protocol assignments, Teredo among them
        *("2001:db8::/32", "3fff::/20"),  # documentation
    )
]
_GLOBAL_IPV6 = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")


def is_inward(address: str, own: Collection[str]) -> bool:
    """Return whether a guest must be kept from an address. `own` has this host's addresses."""
    ip = _unwrapped(address)
    if ip.version == 6 and ip not in _GLOBAL_IPV6:
        return True
    return any(ip in network for network in _INWARD) or ip in map(_unwrapped, own)


def own_addresses() -> list[str]:
    """Return the addresses of this host's interfaces, which may be public ones."""
    interfaces = psutil.net_if_addrs().values()
    return [each.address for on in interfaces for each in on if each.family in (AF_INET, AF_INET6)]


def _unwrapped(address: str) -> IPv4Address | IPv6Address:
    """Return an address, as IPv4 if it is one in the mapped, NAT64 or 6to4 form."""
    ip = ip_address(address.partition("%")[0])
    if isinstance(ip, IPv4Address):
        return ip
    if ip in _NAT64:
        return IPv4Address(ip.packed[-4:])
    return ip.ipv4_mapped or ip.sixtofour or ip
