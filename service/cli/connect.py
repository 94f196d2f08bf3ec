"""Gives a command a client: of the running service, or of an embedded one."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...client import Client, Unreachable, WarmgraphError, Workspace, discovery

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags without the switches that are off, which leave a setting to its variable."""
    return {name: value for name, value in flags.items() if value is not False}


@contextmanager
def running_service(state_dir: Path | None) -> Iterator[Client | None]:
    """Yield a client of the running service, or None if there is none.

    It raises instead if `WARMGRAPH_URL` names the service, or the token is a principal's. To go on
    without that service would go round its bans and its log, with the admin's rights.
    """
    token = discovery.find_token(state_dir=state_dir) or ""
    must_reach = discovery.url_variable() or token.startswith(discovery.PRINCIPALS_PREFIX)
    with ExitStack() as stack:
        client = None
        if must_reach or discovery.is_announced(state_dir) or os.environ.get("WARMGRAPH_TOKEN"):
            try:
                client = stack.enter_context(Client(state_dir=state_dir))
                client.health()
            except Unreachable:
                if must_reach or (client and urlsplit(client.url).hostname not in _LOOPBACK):
                    raise
                client = None
        yield client


@contextmanager
def any_service(state_dir: Path | None, caveat: str = "", **settings: Any) -> Iterator[Client]:
    """Yield a client of the running service, or else warn of `caveat` and start an embedded one."""
    with running_service(state_dir) as client:
        if client:
            yield client
            return
    from ..embedded import embedded_client

    # Where no service has ever run, no bans or log are bypassed, so stderr is left to the script.
    if not caveat and (discovery.state_dir(state_dir) / discovery.FORMAT_FILE).exists():
        caveat = "this uses an embedded one, with the last ontology and advisories"
    if caveat:
        print(f"warmgraph: No service is running, so {caveat}.", file=sys.stderr)
    with embedded_client(state_dir=state_dir, **given(settings)) as client:
        yield client


@contextmanager
def service_for_workspaces(state_dir: Path | None) -> Iterator[Client]:
    """Yield a client of the running service. An embedded one would end, with its workspaces."""
    with running_service(state_dir) as client:
        if client is None:
            detail = "No service is running, and workspaces need one."
            raise WarmgraphError(detail, "Start one with `warmgraph serve`.")
        yield client


@contextmanager
def attached(id: str, state_dir: Path | None) -> Iterator[Workspace]:
    """Yield the running service's workspace with this id, and leave it open."""
    with service_for_workspaces(state_dir) as client:
        yield client.attach(id)
