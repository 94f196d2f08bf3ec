"""HTTP: the token, and the errors of forkd's web framework, which are not JSON."""

import json
import re
import socket
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from operator import attrgetter
from urllib.parse import parse_qsl, unquote

from .errors import Refusal, refuse_if
from .routes import REQUIRED, ROUTES

_LARGEST_BODY = 2 << 20
# These wait in their handlers, so that they hold a branch slot or a choice of namespaces meanwhile.
_DELAYED_WITHIN = ("spawn", "branch", "suspend")
_PATTERNS = {name: re.compile(each.path.replace("*", "([^/]+)")) for name, each in ROUTES.items()}


class Rejection(Exception):
    def __init__(self, status, text=None):
        super().__init__(text)
        self.status, self.body = status, text


class Server(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN

    def __init__(self, controller, token):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.controller, self.token, self.requests = controller, token, []

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        content, faults = self._read_body(), self.server.controller.faults
        self.server.requests.append((self.command, self.path, content))
        path, _, query = self.path.partition("?")
        found = {name: match for name in ROUTES if (match := _PATTERNS[name].fullmatch(path))}
        name = next((name for name in found if ROUTES[name].method == self.command), None)
        if faults.has("dead", name):
            self.close_connection = True
            return
        if name not in _DELAYED_WITHIN:
            faults.delay(name)
        try:
            if path not in ("/healthz", "/healthz/"):
                self._check_token(faults.has("wrong_token", name))
            if name is None:
                raise Rejection(405 if found else 404)
            route = ROUTES[name]
            fields = _query_flags(route, query) | self._fields(route, content)
            handler = attrgetter(route.handler)(self.server.controller)
            status, body = handler(*map(unquote, found[name].groups()), **fields)
        except (Refusal, Rejection) as error:
            status, body = error.status, error.body
        if faults.has("dead", name):
            self.close_connection = True
        else:
            self._reply(status, body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = serve

    def log_message(self, format, *args):
        """`Server.requests` is the log."""

    def _read_body(self):
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = []
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            parts.append(self.rfile.read(size + 2)[:size])
        self.rfile.readline()
        return b"".join(parts)

    def _check_token(self, is_changed):
        header = self.headers.get("Authorization", "")
        token = header.removeprefix("Bearer ").strip() if header.startswith("Bearer ") else ""
        refuse_if(not token, 401, "missing bearer token")
        refuse_if(is_changed or token != self.server.token, 401, "invalid bearer token")

    def _fields(self, route, content):
        if route.fields is None:
            return {}
        if self.headers.get_content_type() != "application/json":
            raise Rejection(415, "Expected request with `Content-Type: application/json`")
        if len(content) > _LARGEST_BODY:
            raise Rejection(413, "Failed to buffer the request body: length limit exceeded")
        try:
            given = json.loads(content.decode())
            json.dumps(given, ensure_ascii=False, allow_nan=False).encode()  # as strict as serde
        except ValueError as cause:
            raise Rejection(400, f"Failed to parse the request body as JSON: {cause}") from None
        unfit = "Failed to deserialize the JSON body into the target type"
        if not isinstance(given, dict):
            raise Rejection(422, f"{unfit}: invalid type")
        fields = {}
        for name, (check, default) in route.fields.items():
            value = fields[name] = given.get(name, default)
            if value is REQUIRED:
                raise Rejection(422, f"{unfit}: missing field `{name}`")
            if not (check(value) or value is default is None):
                raise Rejection(422, f"{unfit}: {name}: invalid value")
        return fields

    def _reply(self, status, body):
        self.send_response(status)
        content = b""
        if isinstance(body, str):
            content, detail = body.encode(), "version=0.0.4" if status == 200 else "charset=utf-8"
            self.send_header("Content-Type", f"text/plain; {detail}")
        elif body is not None:
            content = json.dumps(body, separators=(",", ":")).encode()
            self.send_header("Content-Type", "application/json")
        if status != 204:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def as_logged(content):
    with suppress(ValueError):
        return json.loads(content)
    return content.decode(errors="replace") or None


def _query_flags(route, query):
    given = dict(parse_qsl(query, keep_blank_values=True))
    flags = {name: given.get(name, "false") for name in route.query}
    if not set(flags.values()) <= {"true", "false"}:
        raise Rejection(400, "Failed to deserialize query string: expected `true` or `false`")
    return {name: value == "true" for name, value in flags.items()}
