"""The proxy's pure functions. Nothing here opens a socket or resolves a name."""

import random
import re
import ssl
from contextlib import suppress
from ipaddress import ip_address

import pytest
from warmgraph.sandboxes.egress.addresses import is_inward
from warmgraph.sandboxes.egress.client_hello import ClientHello
from warmgraph.sandboxes.egress.masking import SecretMask
from warmgraph.sandboxes.egress.origins import Origin, split_url
from warmgraph.sandboxes.guest.system import proxy_variables

INWARD_IPV4 = """
    0.0.0.0 127.0.0.1 127.255.255.254 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1
    169.254.169.254 100.100.100.200 168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 240.0.0.1
    255.255.255.255
""".split()  # noqa: SIM905
INWARD_IPV6 = ":: ::1 fe80::1%eth0 fd00:ec2::254 fd20:ce::254 ff02::1 64:ff9b:1::1 2001::1 fec0::1"


def ipv6_forms(ipv4):
    high, low = divmod(int(ip_address(ipv4)), 1 << 16)
    return [f"::ffff:{ipv4}", f"64:ff9b::{ipv4}", f"2002:{high:x}:{low:x}::1"]


def test_inward_and_metadata_addresses_are_refused():
    addresses = [*INWARD_IPV4, *INWARD_IPV6.split()]
    assert [each for each in addresses if not is_inward(each, own=[])] == []


def test_ipv4_written_as_ipv6_is_judged_as_ipv4():
    forms = [form for each in INWARD_IPV4 for form in (*ipv6_forms(each), f"::{each}")]
    assert [form for form in forms if not is_inward(form, own=[])] == []
    assert not any(is_inward(form, own=[]) for form in ipv6_forms("93.184.216.34"))


def test_a_public_address_is_inward_only_if_it_is_the_hosts_own():
    for address in ("93.184.216.34", "172.32.0.1", "100.128.0.1", "2606:2800:220:1::1"):
        assert not is_inward(address, own=["127.0.0.1", "fe80::1%eth0"])
        assert is_inward(address, own=[address])
    assert is_inward("::ffff:93.184.216.34", own=["93.184.216.34"])


@pytest.mark.parametrize(
    ("url", "origin", "path"),
    [
        ("http://Example.COM", "http://example.com:80", "/"),
        ("HTTPS://example.com.:8443?a=/b", "https://example.com:8443", "/?a=/b"),
        ("http://[0:0::1]:81//x@y", "http://[::1]:81", "//x@y"),
        ("http://192.0.2.1/", "http://192.0.2.1:80", "/"),
    ],
)
def test_a_url_has_one_canonical_origin(url, origin, path):
    found, found_path = split_url(url)
    assert (str(found), found_path) == (origin, path)


@pytest.mark.parametrize(
    "authority",
    [
        *("evil.test\0.good.test", "good.test@evil.test", "good.test\\evil.test", "good.test\n"),
        *("2130706433", "0x7f.1", "127.1", "0177.0.0.1", "good.test%2e", "gööd.test", "a..test"),
        *("", ".", "a:0", "a:65536", "a:80:80", "a:", "[a.test]", "[::1%lo]", "a" * 64, "*.test"),
    ],
)
def test_a_host_that_a_resolver_could_read_otherwise_is_refused(authority):
    with pytest.raises(ValueError):
        Origin.of("http", authority)


def test_fuzzed_hosts_are_refused_or_canonical():
    choose = random.Random(22)
    pieces = [*"..::@[]%/\\#?\0\n -_*0179aFxé。", "good", "test", "0x7f", "::1", "127.0.0.1", "443"]
    accepted = 0
    for _ in range(30_000):
        text = "".join(choose.choices(pieces, k=choose.randint(1, 6)))
        try:
            origin = Origin.of("https", text)
        except ValueError:
            continue
        accepted += 1
        assert split_url(str(origin))[0] == origin == Origin.of("https", origin.host_header)
        if origin.is_address:
            assert str(ip_address(origin.host)) == origin.host
        else:
            assert re.fullmatch(r"[a-z0-9.-]+", origin.host), text
            assert text.lower().startswith(origin.host)
    assert accepted > 1000


def greeting(name):
    sent = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


@pytest.mark.parametrize(("name", "found"), [("API.test", "api.test"), (None, None)])
def test_a_tls_greeting_is_read_however_it_is_cut(name, found):
    data, hello = greeting(name), ClientHello()
    for at in range(0, len(data), 7):
        assert not hello.is_read
        hello.feed(data[at : at + 7])
    assert (hello.is_read, hello.server_name, hello.data) == (True, found, data)


@pytest.mark.parametrize("data", [b"SSH-2.0-OpenSSH\r\n", b"", b"\x16\3\1\0\4\2\0\0\0"])
def test_what_is_no_tls_greeting_is_refused(data):
    with pytest.raises(ValueError):
        ClientHello().feed(data)


def test_a_tls_greeting_may_span_records_and_a_damaged_one_names_no_other_host():
    whole = greeting("api.test")
    parts = (whole[5:7], whole[7:100], whole[100:])
    hello = ClientHello()
    hello.feed(b"".join(whole[:3] + len(part).to_bytes(2) + part for part in parts))
    assert hello.server_name == "api.test"
    choose = random.Random(22)
    for _ in range(2000):
        data, hello = bytearray(whole), ClientHello()
        data[choose.randrange(200)] = choose.randrange(256)
        with suppress(ValueError):
            hello.feed(bytes(data))
        assert hello.server_name != "api.test" or b"\0\x08api.test" in data.lower()


def test_a_secret_is_masked_wherever_the_stream_is_cut():
    text = b"abab Bearer ababab-token, ababab-token and ababab-toke"
    masked = text.replace(b"ababab-token", b"*" * 12)
    for size in range(1, len(text)):
        mask = SecretMask(b"Bearer ababab-token")
        parts = [mask.feed(text[at : at + size]) for at in range(0, len(text), size)]
        assert b"".join(parts) + mask.rest() == masked
    assert SecretMask(b"Bearer ababab-token").feed(b"data: 1\n\n") == b"data: 1\n\n"


def test_the_variables_leave_the_callers_own_alone_and_go_without_a_trace():
    own = {"SSL_CERT_FILE": "mine.pem", "WARMGRAPH_DESTINATION_MINE": "x"}
    environ = dict(own)
    proxy_variables.apply(proxy_variables.for_guest(["old"], True), environ)
    proxy_variables.apply(proxy_variables.for_guest(["my-api"], True), environ)
    assert environ["WARMGRAPH_DESTINATION_MY_API"] == "http://127.0.0.1:3128/my-api"
    assert "WARMGRAPH_DESTINATION_OLD" not in environ and environ.items() >= own.items()
    proxy_variables.forget(environ)
    assert environ == own
