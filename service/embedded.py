"""A service of one's own, in a thread, for as long as a program needs it."""

import asyncio
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import uvloop

from ..client import Client
from .app import open_service
from .server import Server, as_setup_error, listen, url_of
from .settings import Settings


@contextmanager
def embedded_client(**settings: Any) -> Iterator[Client]:
    """Start a service on a loopback port, and yield a client of it. Raises SetupError.

    It changes no state, so any number can run at once. The history only notes when it had runs.
    """
    token = secrets.token_urlsafe(32)
    chosen = Settings.load(**settings)
    started: Future[tuple[str, Callable[[], object]]] = Future()
    # A daemon, so that a second Ctrl-C ends the program even if this has not been told to stop.
    thread = threading.Thread(
        target=lambda: uvloop.run(_serve(chosen, token, started)), daemon=True
    )
    thread.start()
    try:
        url, _ = started.result()
        with Client(url, token) as client:
            yield client
    finally:
        if not started.exception():
            _, stop = started.result()
            stop()
        thread.join()


async def _serve(
    settings: Settings, token: str, started: Future[tuple[str, Callable[[], object]]]
) -> None:
    """Serve until stopped. `started` gets the URL and a function that stops it, or the error."""
    loop = asyncio.get_running_loop()
    try:
        async with open_service(settings, embedded=True) as service:
            with listen("127.0.0.1", 0) as listener:
                server = Server(service, token)
                started.set_result(
                    (url_of(listener), lambda: loop.call_soon_threadsafe(server.stop))
                )
                await server.serve([listener])
    except BaseException as failure:
        if started.done():
            raise
        started.set_exception(as_setup_error(failure) if isinstance(failure, OSError) else failure)
