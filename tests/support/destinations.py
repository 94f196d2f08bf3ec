"""Servers on loopback that stand for guests' destinations, and a CA that signs for them."""

import datetime
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PROXY_VARIABLES = [
    spelling
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
    for spelling in (name, name.upper())
]
CA_VARIABLES = ["SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]
# For a service's environment: an empty variable counts as unset.
NO_OWN_PROXY = dict.fromkeys([*PROXY_VARIABLES, *CA_VARIABLES], "")


class Authority:
    """A CA whose certificate is at `path`."""

    def __init__(self, folder):
        self._folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.pem = self._sign("Test CA", self._key, x509.BasicConstraints(True, None), usage)
        self.path = folder / "ca.pem"
        self.path.write_bytes(self.pem)

    def server_context(self, *names):
        key = ec.generate_private_key(ec.SECP256R1())
        hosts = x509.SubjectAlternativeName([x509.DNSName(name) for name in names])
        path = self._folder / f"{names[0]}.pem"
        private = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        path.write_bytes(private + self._sign(names[0], key, hosts))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(path)
        return context

    def _sign(self, name, key, *extensions):
        now = datetime.datetime.now(datetime.UTC)
        day = datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            x509.Name.from_rfc4514_string("CN=Test CA"),
            x509.Name.from_rfc4514_string(f"CN={name}"),
            key.public_key(),
            x509.random_serial_number(),
            now - day,
            now + day,
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        signed = builder.sign(self._key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM)


class Seen(NamedTuple):
    method: str
    path: str
    headers: object
    body: bytes


class Site(ThreadingHTTPServer):
    """Keeps each request in `seen`, and answers "hello" but for the paths that `_Handler` has."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, tls=None, files=None):
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.socket.bind(self.server_address)  # and not `server_bind`, which looks up a name
        self.server_activate()
        self.port = self.socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.seen = []
        self.connections = 0
        self.files = files
        self.closing = threading.Event()
        self._tls = tls
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def finish_request(self, request, address):
        self.connections += 1
        with suppress(OSError):
            if self._tls:
                request = self._tls.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, address)

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        self.server.seen.append(Seen(self.command, self.path, self.headers, body))
        path, _, query = self.path.partition("?")
        match path.split("/")[1:]:
            case ["redirect"]:
                self._answer(b"", 302, Location=query)
            case ["echo"]:
                self._answer(str(self.headers).encode(), Echo=self.headers["Authorization"])
            case ["bytes", count]:
                self._answer(b"x" * int(count))
            case ["silent"]:
                self.server.closing.wait(60)
            case ["cut"]:
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nhalf")
                self.close_connection = True
            case ["files", *parts]:
                file = self.server.files.joinpath(*parts)
                self._answer(file.read_bytes()) if file.is_file() else self._answer(b"", 404)
            case _:
                self._answer(b"hello")

    do_GET = do_HEAD = do_POST = do_TRACE = do_OPTIONS = _serve

    def _answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
