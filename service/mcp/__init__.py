"""The Model Context Protocol, on the official SDK, which is the extra `mcp`.

server    the tools and resources that a principal is offered, over the service's own core
digest    a run's reply, cut to suit a model
bridge    `warmgraph mcp`: standard input and output, passed on to a service's `/mcp`

This file imports none of them, so that the SDK is loaded only when it is used.
"""

from importlib.util import find_spec

INSTALL = "Run `pip install 'warmgraph[mcp]'`."


def is_installed() -> bool:
    return find_spec("mcp") is not None
