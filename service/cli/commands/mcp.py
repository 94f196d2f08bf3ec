"""`warmgraph mcp`."""

from ....client import WarmgraphError
from ... import mcp as protocol
from ..connect import any_service
from ..flags import StateDir, Unconfined


def mcp(allow_unconfined: Unconfined = False, state_dir: StateDir = None) -> None:
    """Speak the Model Context Protocol on standard input and output."""
    if not protocol.is_installed():
        raise WarmgraphError("The MCP SDK is not installed.", protocol.INSTALL)
    import asyncio

    from ...mcp.bridge import serve

    with any_service(state_dir, allow_unconfined=allow_unconfined) as client:
        client.whoami()  # so that a wrong token is named now
        asyncio.run(serve(client))
