"""The Model Context Protocol, on the official SDK, which is the extra `mcp`.

Start at `server`. This file imports none of the modules, so that the SDK is loaded only when it is
used.
"""

from importlib.util import find_spec

INSTALL = "In the checkout, run `pip install '.[mcp]'`."


def is_installed() -> bool:
    """Return whether the SDK can be imported."""
    return find_spec("mcp") is not None
