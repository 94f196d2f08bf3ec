"""Serves the application over HTTP, until it is told to stop and running work has ended."""

import asyncio
import errno
import gc
import logging
import signal
import socket
import time
from collections.abc import Generator
from contextlib import contextmanager
from typing import cast

import uvicorn
import uvloop

from ..client.discovery import URL_FILE
from ..sandboxes.protocol import SetupError
from .app import Service, open_service
from .rest.app import create_app
from .rest.connections import Connection, HttpConnection, StallWatch, WebSocketConnection
from .rest.gate import is_loopback
from .settings import Settings, unknown_variables
from .state import admin_token

log = logging.getLogger(__name__)

_BACKLOG = 4096
# Longer than clients keep an idle connection, so that it is never closed under a request.
_KEEP_ALIVE_S = 75


class Server(uvicorn.Server):
    """uvicorn, set up for the service, with a shutdown that lets running work end."""

    def __init__(self, service: Service, token: str | None) -> None:
        config = uvicorn.Config(
            create_app(service, token),
            http=HttpConnection,
            ws=WebSocketConnection,
            ws_ping_timeout=None,  # a caller that reads slowly answers late, and is no fault
            ws_max_size=service.settings.max_request_bytes,
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        super().__init__(config)
        self.stalls = StallWatch(service.buffers)

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Leave signals to `serve`. uvicorn would raise them again before work has drained."""
        yield

    def stop(self) -> None:
        """Begin to shut down. A second call ends the runs that the first was waiting for."""
        if self.should_exit:
            self.force_exit = True
            for connection in list(self.server_state.connections):
                connection.transport.abort()
        self.should_exit = True

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        """Serve until stopped, and then until the requests under way have ended or stalled."""
        dropping = asyncio.create_task(self._drop_stalled_callers())
        try:
            await super().serve(sockets)
        finally:
            dropping.cancel()

    async def _drop_stalled_callers(self) -> None:
        while True:
            connections = cast(set[Connection], self.server_state.connections)
            self.stalls.look(connections, time.monotonic(), self.should_exit)
            await asyncio.sleep(1)


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket, or raise SetupError."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as cause:
        if isinstance(cause, OSError) and cause.errno == errno.EADDRINUSE:
            raise SetupError(
                f"Port {port} on {host} is already in use.",
                "Stop what is using it, or choose another with --port.",
            ) from None
        raise SetupError(
            f"Cannot listen on {host}:{port}: {cause}.", "Check --host and --port."
        ) from None


def url_of(listener: socket.socket) -> str:
    """Return the URL by which a program on this host reaches the socket."""
    bound, port = listener.getsockname()[:2]
    host: str = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound) or bound
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(settings: Settings) -> None:
    """Run the service until SIGTERM or SIGINT. Raises SetupError if it cannot start."""
    if settings.no_auth and not is_loopback(settings.host):
        raise SetupError(
            f"--no-auth is refused on {settings.host}, where anyone could run code.",
            "Use --host 127.0.0.1, or keep the token.",
        )
    for name in unknown_variables():
        log.warning("%s is not a setting, and has no effect. Check its spelling.", name)
    try:
        uvloop.run(_serve(settings))
    except OSError as cause:
        raise as_setup_error(cause) from None


def as_setup_error(cause: OSError) -> SetupError:
    """Return the error to show an operator when the service fails with an OSError."""
    return SetupError(
        f"The service cannot run: {cause}.",
        "Check that the state directory and TMPDIR can be written, and have free space.",
    )


async def _serve(settings: Settings) -> None:
    loop = asyncio.get_running_loop()
    starting = asyncio.current_task()
    assert starting
    server: Server | None = None
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: server.stop() if server else starting.cancel())
    try:
        async with open_service(settings) as service:
            with listen(settings.host, settings.port) as listener:
                state = service.state
                token = None if settings.no_auth else settings.token or admin_token(state.path)
                server = Server(service, token)
                await service.warmer.warm_root(settings.prebuild)
                gc.freeze()  # or each full collection would walk over all that the start loaded
                state.write(URL_FILE, f"{url_of(listener)}\n".encode())
                log.info("listening on %s, with state in %s", url_of(listener), settings.state_dir)
                await server.serve([listener])
    except asyncio.CancelledError:
        log.info("stopped while starting")
