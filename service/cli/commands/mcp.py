"""`warmgraph mcp`."""

from typing import Annotated

from typer import Option

from ....client import WarmgraphError
from ... import mcp as protocol
from ..common import StateDir, any_service


def mcp(
    allow_unconfined: Annotated[
        bool, Option("--allow-unconfined", help="Let an embedded service's rungs have no jail.")
    ] = False,
    state_dir: StateDir = None,
) -> None:
    """Speak the Model Context Protocol on standard input and output."""
    if not protocol.is_installed():
        raise WarmgraphError("The MCP SDK is not installed.", protocol.INSTALL)
    import asyncio

    from ...mcp.bridge import serve

    with any_service(state_dir, allow_unconfined=allow_unconfined) as client:
        client.whoami()  # so that a wrong token is named now
        asyncio.run(serve(client))
