"""One run over `WS /execute/stream`, without I/O: what is sent, what comes back, what can fail."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx

from ..bodies import encode, own_functions
from ..errors import Refused, WarmgraphError, own_problem
from ..results import Output, Result
from .callbacks import CallbackRunner, is_async
from .http import connection_lost, failure, is_local, unreachable

Event = Output | Result

CANCEL = '{"type":"cancel"}'
_MESSAGE_TOO_BIG = 1009
_USUAL_REQUEST_LIMIT = 64 << 20
# As `Retry-After` has them. A frame has no headers.
_RETRY_AFTER_S = {429: 1.0, 503: 5.0}
# websockets logs the token when debugging, and an error if we hang up while it is reading.
_SILENT = logging.Logger(__name__, logging.CRITICAL)


class StreamedRun:
    """The state and the frames of one streamed run, for `Stream` and `AsyncStream` alike."""

    path = "/execute/stream"

    def __init__(
        self,
        http: httpx.Client | httpx.AsyncClient,
        fields: Mapping[str, Any],
        workspace: str | None,
    ) -> None:
        self._http = http
        self._url = str(http.base_url).rstrip("/")
        callbacks = fields.get("callbacks")
        self.functions = own_functions(callbacks)
        added = {
            "callbacks": list(callbacks) if isinstance(callbacks, Mapping) else callbacks,
            "serves": {n: "async" if is_async(f) else "sync" for n, f in self.functions.items()},
        }
        where = {} if workspace is None else {"workspace": workspace}
        self.first_frame = encode({**fields, **added, **where}).decode()
        self.on_start: Callable[[dict[str, Any]], object] | None = None  # given the `start` frame
        self.is_cancelled = self.is_sent = False

    def connect_arguments(self) -> dict[str, Any]:
        """Return the arguments for websockets' `connect`, to go where the HTTP client goes."""
        if self.is_cancelled:
            detail = "The run was cancelled before it started."
            raise Refused(409, own_problem(409, "cancelled", detail, "Send it again if wanted."))
        address, headers = self._http.base_url, self._http.headers
        has_token = "Authorization" in headers and not address.userinfo
        return {
            "uri": f"ws{self._url.removeprefix('http')}{self.path}",
            "additional_headers": {"Authorization": headers["Authorization"]} if has_token else {},
            "proxy": None if is_local(address.host) else True,
            "open_timeout": self._http.timeout.connect,
            "compression": None,
            "max_size": None,  # the result has all the output and files
            "ping_interval": None,  # the answer would wait behind output that is not yet read
            "logger": _SILENT,
            **({"ssl": httpx.create_ssl_context()} if address.scheme == "https" else {}),
        }

    def read(self, message: str | bytes, callbacks: CallbackRunner) -> Event | None:
        """Return the event in a frame, or start the callback that it asks for and return None."""
        try:
            match frame := json.loads(message):
                case {"type": "stdout" | "stderr"}:
                    return Output.from_frame(frame)
                case {"type": "result", "status": "refused", "problem": problem}:
                    status = problem["status"]
                    raise Refused(status, problem, _RETRY_AFTER_S.get(status))
                case {"type": "result"}:
                    del frame["type"]
                    return Result.from_reply(frame)
                case {"type": "start"} if self.on_start:
                    self.on_start(frame)
                case {"type": "call"}:
                    callbacks.start(frame)
        except (ValueError, TypeError, KeyError) as cause:
            detail = f"{self._url} sent a frame that is not warmgraph's: {message[:200]!r}"
            raise WarmgraphError(detail, "Check the address, and any proxy before it.") from cause
        return None

    @contextmanager
    def connecting(self) -> Iterator[None]:
        """Translate the errors of the handshake, before which nothing can have run."""
        from websockets.exceptions import InvalidStatus, WebSocketException

        try:
            yield
        except InvalidStatus as error:
            said = error.response
            response = httpx.Response(
                said.status_code,
                headers=list(said.headers.raw_items()),
                content=bytes(said.body or b""),
                request=httpx.Request("GET", f"{self._url}{self.path}"),
            )
            raise failure(response) from None
        except (WebSocketException, OSError, EOFError, ImportError) as error:  # the last, for SOCKS
            raise unreachable(self._url, error) from error

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Translate the loss of the connection, after which the snippet may have run."""
        from websockets.exceptions import ConnectionClosed

        try:
            yield
        except ConnectionClosed as error:
            # The service hangs up on a frame that is too large, and its reason may be lost.
            size = len(self.first_frame)
            close_code = error.rcvd and error.rcvd.code
            if close_code == _MESSAGE_TOO_BIG or (not self.is_sent and size > _USUAL_REQUEST_LIMIT):
                detail = f"The request has {size} bytes, which is more than the service takes."
                fix = "Upload large files to a workspace, or have the operator --mount them."
                raise Refused(413, own_problem(413, "request_too_large", detail, fix)) from None
            raise connection_lost(self._url, error) from error
