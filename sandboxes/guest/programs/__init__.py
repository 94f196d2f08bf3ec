"""Programs that run in interpreters of their own inside a cell, and so are needed as text."""

import re

# The source of each module of this package, by its name. `agent.bundle` fills it in.
TEXTS: dict[str, str] = {}


def mentions_pip(source: bytes) -> bool:
    """Return whether code has the word pip, and so may need `pip_front`."""
    return b"pip" in source and re.search(rb"\bpip\d*\b", source) is not None
