"""The one parser of hosts and ports. What it returns is both judged and dialled."""

from __future__ import annotations

import re
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

_DEFAULT_PORTS = {"http": 80, "https": 443}
_AUTHORITY = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9.-]+))(?::([0-9]{1,5}))?")
_LABEL = re.compile(r"[a-z0-9-]{1,63}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_URL = re.compile(r"([A-Za-z]+)://([^/?#]*)([^#]*)")
_LONGEST_NAME = 253


class Origin(NamedTuple):
    """A scheme, host and port, in canonical form. An IPv6 host has no brackets."""

    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, scheme: str, authority: str) -> Origin:
        """Parse a host with an optional port. Raises ValueError with the rule that it breaks."""
        scheme = scheme.lower()
        if scheme not in _DEFAULT_PORTS:
            raise ValueError("the scheme must be http or https")
        if not (found := _AUTHORITY.fullmatch(authority)):
            raise ValueError("a host has only letters, digits, hyphens and dots, and then a port")
        in_brackets, name, digits = found.groups()
        port = int(digits) if digits else _DEFAULT_PORTS[scheme]
        if not 0 < port < 65536:
            raise ValueError("a port is a number from 1 to 65535")
        return cls(scheme, _ipv6(in_brackets) if in_brackets else _name_or_ipv4(name), port)

    @property
    def is_address(self) -> bool:
        """Whether the host is an IP address, and not a name."""
        return ":" in self.host or self.host.rpartition(".")[2].isdigit()

    @property
    def authority(self) -> str:
        """The host and port, as CONNECT takes them."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def host_header(self) -> str:
        """The authority, less a port that is the scheme's default."""
        return self.authority.removesuffix(f":{_DEFAULT_PORTS[self.scheme]}")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


def split_url(url: str) -> tuple[Origin, str]:
    """Return an absolute URL's origin, and its path with the query. Raises ValueError."""
    if not (found := _URL.fullmatch(url)):
        raise ValueError("a URL begins with http:// or https://, and has no fragment")
    scheme, authority, path = found.groups()
    return Origin.of(scheme, authority), path if path.startswith("/") else f"/{path}"


def _ipv6(text: str) -> str:
    try:
        return str(IPv6Address(text))
    except ValueError:
        raise ValueError("only an IPv6 address goes in brackets") from None


def _name_or_ipv4(text: str) -> str:
    name = text.lower().removesuffix(".")
    labels = name.split(".")
    if len(name) > _LONGEST_NAME or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError("a name has up to 253 characters, and 1 to 63 between its dots")
    # A resolver would read 127.1, 0x7f.1 and 2130706433 as addresses.
    if _NUMBER.fullmatch(labels[-1]):
        try:
            return str(IPv4Address(name))
        except ValueError:
            raise ValueError("an IPv4 address is four decimal numbers") from None
    return name
