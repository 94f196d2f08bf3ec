"""Serves the application over HTTP, until it is told to stop and running work has ended."""

import asyncio
import errno
import logging
import signal
import socket
from collections.abc import Generator
from contextlib import contextmanager

import uvicorn
import uvloop

from ..client.discovery import URL_FILE
from ..sandboxes.protocol import SetupError
from .core import Service, open_service
from .rest.app import create_app
from .rest.gate import is_loopback
from .settings import Settings

log = logging.getLogger(__name__)

_BACKLOG = 4096
# Longer than clients keep an idle connection, so that it is never closed under a request.
_KEEP_ALIVE_S = 75


class Server(uvicorn.Server):
    def __init__(self, service: Service, token: str | None) -> None:
        config = uvicorn.Config(
            create_app(service, token),
            http="httptools",
            ws="none",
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

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """uvicorn would raise the signal again as it returns, before the service has drained."""
        yield

    def stop(self) -> None:
        """Asked twice, it ends the runs that it was waiting for."""
        if self.should_exit:
            self.force_exit = True
            for connection in list(self.server_state.connections):
                connection.transport.abort()
        self.should_exit = True


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as cause:
        if isinstance(cause, OSError) and cause.errno == errno.EADDRINUSE:
            raise SetupError(
                f"Port {port} on {host} is already in use. "
                "Stop what is using it, or choose another with --port."
            ) from None
        raise SetupError(
            f"Cannot listen on {host}:{port}: {cause}. Check --host and --port."
        ) from None


def url_of(listener: socket.socket) -> str:
    bound, port = listener.getsockname()[:2]
    host: str = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound) or bound
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(settings: Settings) -> None:
    if settings.no_auth and not is_loopback(settings.host):
        raise SetupError(
            f"--no-auth is refused on {settings.host}, where anyone could run code. "
            "Use --host 127.0.0.1, or keep the token."
        )
    uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    loop, starting = asyncio.get_running_loop(), asyncio.current_task()
    assert starting
    server: Server | None = None
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: server.stop() if server else starting.cancel())
    try:
        async with open_service(settings) as service:
            with listen(settings.host, settings.port) as listener:
                token = None if settings.no_auth else settings.token or service.state.admin_token()
                server = Server(service, token)
                await service.warm_root()
                service.state.write(URL_FILE, f"{url_of(listener)}\n".encode())
                log.info("listening on %s, with state in %s", url_of(listener), settings.state_dir)
                await server.serve([listener])
    except asyncio.CancelledError:
        log.info("stopped while starting")
