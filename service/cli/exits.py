"""The command's own exit codes."""

import os

# When warmgraph itself refuses or fails, as `python` has for a missing file.
FAILED = 2
TIMED_OUT = 124  # as timeout(1) has it
INTERRUPTED = 130


def reader_has_gone() -> int:
    """Silence our output, and return SIGPIPE's exit code. This is for `warmgraph run … | head`."""
    for fd in (1, 2):  # or flushing at exit would fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    return 141
