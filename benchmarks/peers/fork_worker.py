"""The bare fork as a pool's worker: it is sent each program, and answers with what that printed."""

import marshal
import sys
from collections.abc import Sequence

from .bare_fork import fork_run_reap, warm


def main(preload: Sequence[str]) -> None:
    """Preload, and then run each program that arrives on stdin."""
    _held = warm(preload)
    while sys.stdin.buffer.peek(1):
        marshal.dump(fork_run_reap(marshal.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
