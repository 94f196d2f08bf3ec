"""The proxy on a listener of the test's own. Every name resolves to a server that the test made.

The rule on inward addresses is replaced here, and `test_rules.py` tests the real one.
"""

import asyncio
import random
import socket
import ssl
import struct
import threading
from contextlib import ExitStack, suppress
from http.client import HTTPConnection, HTTPSConnection, IncompleteRead

import pytest
from support.destinations import CA_VARIABLES, PROXY_VARIABLES, Authority, Site
from support.services import wait_for
from warmgraph.sandboxes.egress.access import (
    Access,
    Carried,
    Grant,
    NetworkLimits,
    ProxyRefusal,
    Reached,
    TurnedAway,
)
from warmgraph.sandboxes.egress.dialling import Dialler, operators_certificates
from warmgraph.sandboxes.egress.origins import Origin
from warmgraph.sandboxes.egress.proxy import Proxy

SECRET = b"Bearer s3cret-value"


class Bench:
    """A proxy with one cell, a gatekeeper that has a table of grants, and a resolver."""

    def __init__(self, stack, is_inward=False, **limits):
        self.grants, self.events, self.judged, self.resolved = {}, [], [], []
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever)
        thread.start()
        stack.callback(self._loop.close)
        stack.callback(thread.join)
        stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self._stack = stack

        async def start():
            return Proxy(self, Dialler(self._resolve, lambda _: is_inward))

        self.proxy = self._run(start())
        stack.callback(lambda: self._run(self.proxy.close()))
        self.access = Access("admin", "online", "run", "1", (), NetworkLimits(**limits))
        self.cell, self.port = self.new_cell()

    def new_cell(self):
        cell = self.proxy.open(self.access)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            with socket.socket(fileno=cell.wardens_end) as line:
                socket.send_fds(line, [b"."], [listener.fileno()])
            return cell, listener.getsockname()[1]

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    def _resolve(self, name):
        self.resolved.append(name)
        return ["127.0.0.1"]

    def grant(self, scheme, host, site, secret=b""):
        origin = Origin(scheme, host, site.port)
        self.grants[origin] = Grant("api", origin)
        self.grants["api"] = Grant("api", origin, None, "Authorization", secret)
        return origin

    async def judge(self, access, target):
        self.judged.append(target)
        if target not in self.grants:
            raise ProxyRefusal(403, "It is not granted.")
        return self.grants[target]

    async def note(self, access, event):
        self.events.append(event)

    def connect(self):
        return self._stack.enter_context(socket.create_connection(("127.0.0.1", self.port), 60))

    def send(self, data):
        """All that the proxy answers to these bytes."""
        with self.connect() as connection:
            with suppress(OSError):
                connection.sendall(data.encode("latin-1") if isinstance(data, str) else data)
                connection.shutdown(socket.SHUT_WR)
            return read_all(connection)

    def request(self, target, method="GET", body=None, port=None, **headers):
        connection = HTTPConnection("127.0.0.1", port or self.port, timeout=60)
        self._stack.callback(connection.close)
        connection.request(method, target, body, headers)
        return connection.getresponse()

    def tunnel(self, origin, authority):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(authority.path)
        connection = HTTPSConnection("127.0.0.1", self.port, timeout=60, context=context)
        self._stack.callback(connection.close)
        connection.set_tunnel(origin.host, origin.port)
        return connection


def read_all(connection):
    data = b""
    with suppress(ConnectionError, ssl.SSLEOFError):
        while part := connection.recv(1 << 16):
            data += part
    return data


def get(connection, path="/"):
    connection.request("GET", path)
    return connection.getresponse().read()


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))


@pytest.fixture
def stack(monkeypatch, authority):
    for name in (*PROXY_VARIABLES, *CA_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
    monkeypatch.setenv("SSL_CERT_DIR", str(authority.path.parent))
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def bench(stack):
    return Bench(stack)


@pytest.fixture
def site(stack):
    return stack.enter_context(Site())


@pytest.fixture
def tls_site(stack, authority):
    return stack.enter_context(Site(authority.server_context("api.test", "other.test")))


def test_a_request_passes_with_its_body_and_is_recorded(bench, site):
    origin = bench.grant("http", "api.test", site, SECRET)
    body = random.Random(1).randbytes(3 << 20)
    assert (
        bench.request(f"{origin}/a?b", "POST", body, Connection="Hop", Hop="1").read() == b"hello"
    )
    assert bench.request(f"{origin}/", "POST", iter([b"in ", b"chunks"])).read() == b"hello"
    assert bench.request(f"{origin}/", "HEAD").getheader("Content-Length") == "5"
    assert len(bench.request(f"{origin}/bytes/5000000").read()) == 5_000_000
    first, second, *_ = site.seen
    assert (first.path, first.body, second.body) == ("/a?b", body, b"in chunks")
    assert first.headers["Host"] == origin.authority
    assert "Hop" not in first.headers and "Authorization" not in first.headers
    assert bench.events[0] == Reached("api")
    wait_for(lambda: any(type(e) is Carried and e.sent > 3 << 20 for e in bench.events), "bytes")


def test_a_body_that_waits_for_100_continue_is_asked_for(bench, site):
    origin = bench.grant("http", "api.test", site)
    connection = bench.connect()
    head = f"POST {origin}/ HTTP/1.1\r\nHost: {origin.authority}\r\nExpect: 100-continue\r\n"
    connection.sendall(f"{head}Content-Length: 2\r\n\r\n".encode())
    assert connection.recv(100).startswith(b"HTTP/1.1 100")
    connection.sendall(b"hi")
    assert read_all(connection).endswith(b"hello") and site.seen[0].body == b"hi"


def test_a_name_is_resolved_once_and_only_after_it_is_granted(bench, tls_site, authority):
    origin = bench.grant("https", "api.test", tls_site)
    with pytest.raises(OSError, match="403 It is not granted"):
        get(bench.tunnel(origin._replace(host="data.other.test"), authority))
    assert bench.request("http://data.other.test/").status == 403
    assert bench.resolved == []
    assert TurnedAway("data.other.test:80", "It is not granted.") in bench.events
    assert get(bench.tunnel(origin, authority)) == b"hello"
    assert bench.resolved == ["api.test"]


def test_only_connect_to_passes_the_rule_on_addresses(stack, site):
    bench = Bench(stack, is_inward=True)
    origin = bench.grant("http", "api.test", site)
    answer = bench.request(f"{origin}/")
    assert (answer.status, site.connections) == (403, 0) and ":connectTo" in answer.reason
    bench.grants[origin] = Grant("api", origin, Origin.of("http", site.address))
    assert bench.request(f"{origin}/").read() == b"hello"


async def test_of_a_names_addresses_only_those_that_pass_are_kept(stack):
    dialler = Dialler(lambda _: ["in", "out", "in too"], lambda address: address.startswith("in"))
    stack.callback(dialler.close)
    assert await dialler.outward_addresses(Origin("https", "api.test", 443)) == ["out"]


@pytest.mark.parametrize("host", ["other.test", "other.test@api.test:{}", "api.test:{}@other.test"])
def test_the_host_header_must_agree_with_the_url(bench, site, host):
    origin = bench.grant("http", "api.test", site)
    assert bench.request(f"{origin}/", Host=host.format(site.port)).status in (400, 403)
    assert site.connections == 0


def test_a_second_request_cannot_follow_on_a_checked_connection(bench, site):
    origin = bench.grant("http", "api.test", site)
    first = f"GET /1 HTTP/1.1\r\nHost: {origin.authority}\r\n\r\n"
    second = "GET /2 HTTP/1.1\r\nHost: other.test\r\n\r\n"
    connect = f"CONNECT {origin.authority} HTTP/1.1\r\nHost: x\r\n\r\n"
    assert bench.send(first.replace("/", f"{origin}/", 1) + second).endswith(b"hello")
    assert bench.send(connect + first + second).endswith(b"hello")
    assert b"403 The Host header must name" in bench.send(connect + second)
    assert [each.path for each in site.seen] == ["/1", "/1"]


@pytest.mark.parametrize("name", ["other.test", None])
def test_a_tunnel_carries_only_tls_for_the_host_that_was_judged(bench, tls_site, name):
    origin = bench.grant("https", "api.test", tls_site)
    connection = bench.connect()
    connection.sendall(f"CONNECT {origin.authority} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    assert connection.recv(100).startswith(b"HTTP/1.1 200")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        context.wrap_socket(connection, server_hostname=name)
    wait_for(
        lambda: any(type(e) is TurnedAway and "greeting" in e.reason for e in bench.events), "it"
    )


def test_a_secret_goes_to_its_own_origin_whatever_the_guest_says(bench, tls_site):
    origin = bench.grant("https", "api.test", tls_site, SECRET)
    claims = {"Host": "other.test", "Authorization": "mine", "X-Forwarded-Host": "other.test"}
    assert bench.request("/api/@other.test/?a", **claims).read() == b"hello"
    assert bench.request("http://127.0.0.1:3128/api?b").read() == b"hello"
    assert [each.path for each in tls_site.seen] == ["/@other.test/?a", "/?b"]
    headers = tls_site.seen[0].headers
    assert headers.get_all("Authorization") == [SECRET.decode()]
    assert headers["Host"] == origin.authority and "X-Forwarded-Host" not in headers
    assert bench.resolved == ["api.test", "api.test"]


def test_a_large_answer_over_tls_comes_whole_to_a_guest_that_reads_late(bench, tls_site):
    bench.grant("https", "api.test", tls_site, SECRET)
    late = bench.request("/api/bytes/20000000")
    assert bench.request("/api/").read() == b"hello"
    assert late.read() == b"x" * 20_000_000


def test_guests_that_hang_up_at_any_point_are_no_fault(bench, tls_site, caplog):
    origin = bench.grant("https", "api.test", tls_site, SECRET)
    for head in (f"CONNECT {origin.authority}", "GET /api/bytes/9000000", "GET /other") * 5:
        with bench.connect() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.sendall(f"{head} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
            if len(bench.judged) % 2:
                connection.recv(1)
    assert bench.request("/api/").read() == b"hello"
    assert "the proxy failed" not in caplog.text


def test_a_secret_is_not_sent_to_a_server_with_another_certificate(bench, tls_site):
    bench.grant("https", "unsigned.test", tls_site, SECRET)
    answer = bench.request("/api/")
    assert (answer.status, tls_site.seen) == (502, []) and "not trusted" in answer.reason


def test_a_secret_is_not_echoed(bench, tls_site):
    bench.grant("https", "api.test", tls_site, SECRET)
    for method in ("TRACE", "OPTIONS", "trace"):
        assert bench.request("/api/", method).status == 403
    assert tls_site.connections == 0
    answer = bench.request("/api/echo", **{"Accept-Encoding": "gzip"})
    body = answer.read()
    assert answer.getheader("Echo") == "Bearer ************"
    assert b"Bearer ************" in body and b"s3cret" not in body and b"gzip" not in body


@pytest.mark.parametrize(
    ("location", "given"),
    [
        ("https://other.test/a", "https://other.test/a"),
        ("//other.test/a", "//other.test/a"),
        ("/a", "http://127.0.0.1:3128/api/a"),
        ("https://api.test:{}/a", "http://127.0.0.1:3128/api/a"),
    ],
)
def test_a_redirect_is_left_to_the_guest(bench, tls_site, location, given):
    bench.grant("https", "api.test", tls_site, SECRET)
    answer = bench.request(f"/api/redirect?{location.format(tls_site.port)}")
    assert (answer.status, answer.getheader("Location"), len(tls_site.seen)) == (302, given, 1)


def test_an_open_tunnel_is_cut_when_its_grant_goes(bench, tls_site, authority):
    tunnel = bench.tunnel(bench.grant("https", "api.test", tls_site), authority)
    assert get(tunnel) == b"hello"
    bench.proxy.judge_again()
    assert get(tunnel) == b"hello"
    bench.grants.clear()
    bench.proxy.judge_again()
    with pytest.raises(OSError):
        get(tunnel)
    assert len(tls_site.seen) == 2


def test_closing_a_cell_ends_its_connections_and_no_others(bench, tls_site, authority):
    tunnel = bench.tunnel(bench.grant("https", "api.test", tls_site), authority)
    _, other_port = bench.new_cell()
    assert get(tunnel) == b"hello"
    bench.cell.close()
    assert read_all(tunnel.sock) == b""
    assert bench.request("/api/", port=other_port).read() == b"hello"


def test_the_operators_own_proxy_is_used(stack, monkeypatch, site, tls_site, authority):
    upstream = Bench(stack)
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{upstream.port}")
    monkeypatch.setenv("HTTP_PROXY", f"http://me:p%40ss@{site.address}")
    monkeypatch.setenv("NO_PROXY", "other.test")
    bench = Bench(stack)
    secure = bench.grant("https", "api.test", tls_site, SECRET)
    with pytest.raises(OSError, match="upstream proxy answered 403"):
        get(bench.tunnel(secure, authority))
    upstream.grant("https", "api.test", tls_site)
    assert get(bench.tunnel(secure, authority)) == bench.request("/api/").read() == b"hello"
    assert upstream.events.count(Reached("api")) == 2
    assert bench.request(f"{bench.grant('http', 'api.test', site)}/a").read() == b"hello"
    assert bench.request(f"{bench.grant('http', 'other.test', site)}/b").read() == b"hello"
    assert [(each.path, each.headers["Proxy-Authorization"]) for each in site.seen] == [
        (f"http://api.test:{site.port}/a", "Basic bWU6cEBzcw=="),
        ("/b", None),
    ]


def test_guests_get_the_certificates_of_a_bundle_and_not_its_key(tls_site, authority, monkeypatch):
    with_key = authority.path.with_name("api.test.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(with_key))
    given = operators_certificates()
    assert b"PRIVATE KEY" in with_key.read_bytes() and b"PRIVATE KEY" not in given
    assert given.startswith(authority.pem) and given.count(b"BEGIN CERTIFICATE") == 2


def test_a_destination_that_is_down_slow_or_cut_short_is_told_apart(stack, site):
    bench = Bench(stack)
    origin = bench.grant("http", "api.test", site)
    with pytest.raises(IncompleteRead):
        bench.request(f"{origin}/cut").read()
    unheard = stack.enter_context(socket.socket())
    unheard.bind(("127.0.0.1", 0))
    bench.grants[origin] = Grant("api", origin, Origin("http", *unheard.getsockname()))
    answer = bench.request(f"{origin}/")
    assert answer.status == 502 and "refused the connection" in answer.reason

    hasty = Bench(stack, idle_s=0.3)
    hasty.grant("http", "api.test", site)
    slow = hasty.connect()
    slow.sendall(b"GET /api/silent HTTP/1.1\r\nHost: x\r\n\r\n")
    assert b"WARMGRAPH_NETWORK_IDLE_S" in read_all(slow)
    assert read_all(hasty.connect()).startswith(b"HTTP/1.1 408")


def test_connections_requests_and_bytes_are_bounded_for_each_cell(stack, site):
    bench = Bench(stack, connections=2, requests=5, bytes=100_000)
    bench.grant("http", "api.test", site)
    held = [bench.connect(), bench.connect()]
    assert "2 connections at once" in bench.request("/api/").reason
    held[0].sendall(b"GET /api/bytes/1000000 HTTP/1.1\r\nHost: x\r\n\r\n")
    assert len(read_all(held[0])) <= 100_000
    held[1].sendall(b"GET /api/ HTTP/1.1\r\nHost: x\r\n\r\n")
    assert b"429 A run may carry 100000 bytes" in read_all(held[1])
    assert "5 requests" in [bench.request("/api/").reason for _ in range(3)][-1]
    assert bench.request("/api/", port=bench.new_cell()[1]).status == 200
    for connection in held:
        connection.close()
    bench.cell.renew(bench.access)
    wait_for(lambda: bench.request("/api/").status == 200, "the next call's allowance")


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 not HTTP", 400),
        (b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"GET ftp://api.test/ HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"CONNECT api.test\0.x:443 HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (
            b"GET /api HTTP/1.0\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
            400,
        ),
        (b"GET /" + b"endless" * 100_000, 431),
    ],
    ids=range(6),
)
def test_a_malformed_or_endless_request_is_refused(bench, data, status):
    assert bench.send(data).startswith(b"HTTP/1.1 %d " % status)
    assert bench.judged == []


def test_fuzzed_requests_dial_only_the_name_that_was_judged(bench, site, caplog):
    origin = bench.grant("http", "api.test", site)
    at = origin.authority
    seeds = [
        f"GET http://{at}/a HTTP/1.1\r\nHost: {at}\r\n\r\n",
        f"POST http://{at}/ HTTP/1.1\r\nHost: {at}\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        f"CONNECT {at} HTTP/1.1\r\nHost: {at}\r\n\r\nGET / HTTP/1.1\r\nHost: {at}\r\n\r\n",
        "GET /api/a HTTP/1.0\r\nHost: other.test\r\nConnection: host\r\n\r\n",
    ]
    pieces = [*"\0\r\n\t @#?/\\:.[]%\xff", "", "\r\n", "other.test", "Host: other.test\r\n", "A"]
    choose = random.Random(22)
    for _ in range(600):
        text = choose.choice(seeds)
        for _ in range(choose.randint(1, 2)):
            place = choose.randrange(len(text))
            text = text[:place] + choose.choice(pieces) + text[place + choose.randint(0, 2) :]
        assert bench.send(text).startswith(b"HTTP/1.1 "), text
    assert set(bench.resolved) == {"api.test"} and len(site.seen) > 30
    assert {tuple(each.headers.get_all("Host")) for each in site.seen} == {(at,)}
    assert sum(type(each) is TurnedAway for each in bench.events) > 300
    assert "the proxy failed" not in caplog.text
