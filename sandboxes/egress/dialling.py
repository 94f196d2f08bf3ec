"""Connecting to a granted origin: directly, at its `:connectTo`, or by the operator's own proxy."""

from __future__ import annotations

import asyncio
import os
import re
import socket
import ssl
from base64 import b64encode
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass

from . import addresses
from .access import Grant, ProxyRefusal
from .origins import Origin
from .streams import Streams

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----")
_LOOKUP_THREADS = 32
_NEXT_ADDRESS_AFTER_S = 3
# Behind a proxy this host may have no resolver that answers.
_LOOKUP_BEHIND_PROXY_S = 2

Resolver = Callable[[str], Sequence[str]]


class UpstreamProxy(NamedTuple):
    """The operator's own proxy, with the headers that it needs."""

    origin: Origin
    headers: list[tuple[bytes, bytes]]


def look_up(name: str) -> list[str]:
    """Return a name's addresses, from the system's resolver. Raises OSError."""
    return [str(each[4][0]) for each in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]


def leads_inward(address: str) -> bool:
    """Return whether an address is an inward one, or one of this host's."""
    return addresses.is_inward(address, addresses.own_addresses())


def operators_certificates() -> bytes:
    """Return the certificates in the CA bundles that the service's variables name, and no key.

    The system's are added unless SSL_CERT_DIR replaces them, since OpenSSL still trusts those.
    """
    paths = list(filter(None, map(os.environ.get, _CA_VARIABLES)))
    if paths and not os.environ.get("SSL_CERT_DIR"):
        paths.append(ssl.get_default_verify_paths().openssl_cafile)
    found: list[bytes] = []
    for path in dict.fromkeys(paths):
        with suppress(OSError):  # as OpenSSL does with such a variable
            found += _CERTIFICATE.findall(Path(path).read_bytes())
    return b"".join(each + b"\n" for each in dict.fromkeys(found))


class Dialler:
    """Opens connections for grants. It resolves a name once, and dials what it has checked."""

    def __init__(
        self, resolve: Resolver = look_up, is_inward: Callable[[str], bool] = leads_inward
    ) -> None:
        self._resolve = resolve
        self._is_inward = is_inward
        self._proxies = getproxies_environment()
        self._lookups = ThreadPoolExecutor(_LOOKUP_THREADS, "warmgraph-lookup")
        self.certificates = operators_certificates()

    def close(self) -> None:
        """Drop the lookups that have not begun."""
        self._lookups.shutdown(wait=False, cancel_futures=True)

    def upstream_for(self, grant: Grant) -> UpstreamProxy | None:
        """Return the operator's proxy, if its variables send this grant's origin through one."""
        origin = grant.origin
        url = self._proxies.get(origin.scheme) or self._proxies.get("all")
        if grant.connect_to or not url or proxy_bypass(origin.authority):
            return None
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            # A name with an underscore is usual in a container network, so this is not `Origin.of`.
            port = parts.port or {"http": 80, "https": 443}[parts.scheme]
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
        except (ValueError, KeyError):  # whose message may quote a password
            reason = "The service's own proxy variable is not an http:// or https:// URL."
            raise ProxyRefusal(502, f"{reason} Tell the operator.") from None
        headers = []
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            headers.append((b"Proxy-Authorization", b"Basic " + b64encode(login.encode())))
        return UpstreamProxy(Origin(parts.scheme, parts.hostname, port), headers)

    async def dial(self, grant: Grant, is_tunnel: bool) -> Streams:
        """Connect for a grant. Raises ProxyRefusal or OSError.

        For a plain HTTP request that has an upstream proxy, the connection is to that proxy.
        """
        origin = grant.origin
        if grant.connect_to:
            found = await self._addresses_of(grant.connect_to)
            return await _connect_to_any(found, grant.connect_to.port)
        if not (upstream := self.upstream_for(grant)):
            return await _connect_to_any(await self.outward_addresses(origin), origin.port)
        with suppress(OSError):  # the upstream proxy resolves the name again, and has the last word
            await asyncio.wait_for(self.outward_addresses(origin), _LOOKUP_BEHIND_PROXY_S)
        streams = await self._connect_to_upstream(upstream)
        try:
            if is_tunnel or origin.scheme == "https":
                await _ask_for_tunnel(streams, upstream, origin)
        except BaseException:
            streams.close()
            raise
        return streams

    async def start_tls(self, streams: Streams, origin: Origin) -> None:
        """Begin TLS with an origin, and verify its certificate. Raises ProxyRefusal or OSError."""
        try:
            await streams.start_tls(self._tls, origin.host)
        except ssl.SSLCertVerificationError as cause:
            reason = f"The certificate of {origin} is not trusted, so nothing was sent"
            raise ProxyRefusal(502, f"{reason}: {cause.verify_message}") from None

    async def outward_addresses(self, origin: Origin) -> list[str]:
        """Resolve an origin, and return the addresses that a guest may reach, at least one."""
        found = await self._addresses_of(origin)
        if not (outward := [address for address in found if not self._is_inward(address)]):
            raise ProxyRefusal(
                403,
                f"{origin} leads to a private, local or metadata address. Only a destination "
                "with :connectTo may, so retrying will not help.",
            )
        return outward

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if self.certificates:
            context.load_verify_locations(cadata=self.certificates.decode())
        return context

    async def _addresses_of(self, origin: Origin) -> Sequence[str]:
        if origin.is_address:
            return [origin.host]
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._lookups, self._resolve, origin.host)

    async def _connect_to_upstream(self, upstream: UpstreamProxy) -> Streams:
        origin = upstream.origin
        try:
            streams = await _connect_to_any(await self._addresses_of(origin), origin.port)
            if origin.scheme == "https":
                await streams.start_tls(self._tls, origin.host)
        except OSError:
            reason = "The service's own upstream proxy cannot be reached. Tell the operator."
            raise ProxyRefusal(502, reason) from None
        return streams


async def _connect_to_any(found: Sequence[str], port: int) -> Streams:
    """Connect to the first of these addresses that answers."""
    for address in found[:-1]:
        with suppress(OSError):
            return await asyncio.wait_for(Streams.open((address, port)), _NEXT_ADDRESS_AFTER_S)
    return await Streams.open((found[-1], port))


async def _ask_for_tunnel(streams: Streams, upstream: UpstreamProxy, origin: Origin) -> None:
    """Have the upstream proxy connect to an origin."""
    authority = origin.authority.encode()
    lines = [b"CONNECT %s HTTP/1.1" % authority, b"Host: " + authority]
    streams.queue(b"\r\n".join([*lines, *map(b": ".join, upstream.headers), b"", b""]))
    status = re.match(rb"HTTP/1\.[01] ([0-9]{3})", await streams.read_head())
    if not status or not status[1].startswith(b"2"):
        answer = status[1].decode() if status else "nothing"
        raise ProxyRefusal(502, f"The service's upstream proxy answered {answer} for {origin}.")
