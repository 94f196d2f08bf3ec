"""The HTTP that both clients share: connection settings, requests, replies and their failures."""

import ipaddress
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import httpx

from ..errors import ConnectionLost, Refused, Unreachable, WarmgraphError
from .calls import Call

T = TypeVar("T")

_CONNECT_TIMEOUT_S = 10.0
# Drop an idle connection well before the service does. A request written as the other end
# closes cannot be told from one that started, so it could not be sent again.
_KEEPALIVE_S = 2.0
_CHECK_URL = "Check the address: the client's `url`, or WARMGRAPH_URL."


def settings(
    url: str,
    token: str | None,
    timeout: float | None,
    transport: type[httpx.HTTPTransport | httpx.AsyncHTTPTransport],
) -> dict[str, Any]:
    """Return the arguments for `httpx.Client` or `httpx.AsyncClient`."""
    address = _parse(url)
    connect_timeout = min(timeout or _CONNECT_TIMEOUT_S, _CONNECT_TIMEOUT_S)
    # Plain HTTP gets a context that trusts nobody: loading the CA bundle outlasts most runs.
    verify = True if address.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # No cap on connections: the service has the queue, and shares it out fairly.
    limits = httpx.Limits(max_keepalive_connections=32, keepalive_expiry=_KEEPALIVE_S)
    return {
        "base_url": address,
        "headers": {"Authorization": _bearer(token)} if token else {},
        "timeout": httpx.Timeout(timeout, connect=connect_timeout),
        "verify": verify,
        "limits": limits,
        # Given a transport, httpx ignores the proxy variables and still honours SSL_CERT_FILE.
        "transport": transport(verify=verify, limits=limits) if is_local(address.host) else None,
    }


def request(http: httpx.Client | httpx.AsyncClient, call: Call[Any]) -> httpx.Request:
    """Build the HTTP request for a call."""
    timeout = httpx.Timeout(None, connect=http.timeout.connect) if call.open_ended else http.timeout
    return http.build_request(
        call.method,
        call.path,
        content=call.body,
        headers=call.headers,
        params=call.params or None,
        timeout=timeout,
    )


def answer(call: Call[T], response: httpx.Response) -> T:
    """Return the parsed reply to a call, or raise what `failure` gives."""
    if response.is_success:
        with suppress(ValueError, TypeError, AttributeError):
            return call.read(response)
    raise failure(response)


def failure(response: httpx.Response) -> WarmgraphError:
    """Return the exception for a reply that is a refusal, or is not warmgraph's."""
    if not response.is_success and (problem := _problem(response)):
        return Refused(response.status_code, problem, _retry_after(response))
    # Not a refusal: a gateway's 502, for one, does not say that nothing ran.
    return WarmgraphError(
        f"{response.request.method} {response.url} gave HTTP {response.status_code} and a reply "
        f"that is not warmgraph's: {response.text[:200]!r}",
        f"{_CHECK_URL} If it is right, see the log of the service and of any proxy before it.",
    )


@contextmanager
def translated_errors(url: str) -> Iterator[None]:
    """Turn httpx's exceptions in the block into Unreachable or ConnectionLost."""
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        raise unreachable(url, error) from error
    except httpx.RequestError as error:
        raise connection_lost(url, error) from error


def unreachable(url: str, error: Exception) -> Unreachable:
    """Return the exception for a connection that could not be made."""
    fix = "Start one with `warmgraph serve`, or set WARMGRAPH_URL to where one is running."
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        fix = "Check the host's name. For a private authority, name its file in SSL_CERT_FILE."
    return Unreachable(f"No warmgraph service answers at {url} ({_cause(error)}).", fix)


def connection_lost(url: str, error: Exception) -> ConnectionLost:
    """Return the exception for a request that was sent and not answered."""
    return ConnectionLost(
        f"The service at {url} gave no answer ({_cause(error)}).",
        "The request may have taken effect, so it was not sent again. See the service's log.",
    )


def _parse(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        address = httpx.URL(url)
        if address.scheme in ("http", "https") and address.host and (address.port or 0) < 2**16:
            return address
    raise WarmgraphError(f"{url!r} is not of the form http://HOST:PORT.", _CHECK_URL)


def _bearer(token: str) -> bytes:
    """Return the Authorization header for a token, which must be one clean line."""
    if not token.isprintable() or token != token.strip():
        raise WarmgraphError(
            "The token holds a line break, a control character or a space at one end.",
            "Give it as `warmgraph token` prints it, without the line's end.",
        )
    return f"Bearer {token}".encode()


def is_local(host: str) -> bool:
    """Say whether a host is this machine, and so is never reached through a proxy."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _problem(response: httpx.Response) -> dict[str, Any] | None:
    """Return the refusal in a response, if it has one."""
    if response.headers.get("Content-Type", "").startswith("application/problem+json"):
        with suppress(ValueError):
            if isinstance(problem := response.json(), dict):
                return problem
    return None


def _retry_after(response: httpx.Response) -> float | None:
    try:
        return float(response.headers["Retry-After"])
    except (KeyError, ValueError):
        return None


def _cause(error: Exception) -> str:
    return str(error).rstrip(".") or type(error).__name__
