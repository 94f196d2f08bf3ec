"""Gives a command a client: of the running service, or of an embedded one."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...client import Client, Unreachable, discovery


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags without the switches that are off, which leave a setting to its variable."""
    return {name: value for name, value in flags.items() if value is not False}


@contextmanager
def running_service(state_dir: Path | None) -> Iterator[Client | None]:
    """Yield a client of the running service, or None if there is none.

    It raises instead if the service is on another machine, or the token is a principal's: an
    embedded service would give that principal the admin's rights.
    """
    is_principal = (discovery.find_token(state_dir=state_dir) or "").startswith(
        discovery.PRINCIPALS_PREFIX
    )
    announced = (discovery.state_dir(state_dir) / discovery.URL_FILE).exists()
    if announced or any(map(os.environ.get, ("WARMGRAPH_URL", "WARMGRAPH_TOKEN"))):
        with Client(state_dir=state_dir) as client:
            try:
                client.health()
            except Unreachable:
                host = urlsplit(discovery.find_url(state_dir=state_dir)).hostname
                if is_principal or host not in ("127.0.0.1", "localhost", "::1"):
                    raise
            else:
                yield client
                return
    yield None


@contextmanager
def any_service(state_dir: Path | None, caveat: str = "", **settings: Any) -> Iterator[Client]:
    """Yield a client of the running service, or else warn of `caveat` and start an embedded one."""
    with running_service(state_dir) as client:
        if client:
            yield client
            return
    from ..embedded import embedded_client

    if caveat:
        print(f"warmgraph: No service is running, so {caveat}.", file=sys.stderr)
    with embedded_client(state_dir=state_dir, **given(settings)) as client:
        yield client
