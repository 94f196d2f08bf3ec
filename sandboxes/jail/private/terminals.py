"""A cell's pseudo-terminals. Each goes with the last process that holds it, so none is renewed."""

from __future__ import annotations

import errno
import os

from .. import kernel, view

# All cells draw on the host's kernel.pty.max, which is 4096 unless it has been changed.
MAX_TERMINALS = 32
DEVICES = (view.TERMINALS, view.OWN_TERMINAL)


def mount() -> None:
    """Mount a devpts of this cell's own, in place of its parent's, where the host allows one."""
    if os.path.exists(f"{view.TERMINALS}/ptmx"):
        view.unmount(view.TERMINALS)
    # Read-only, so that no guest changes the mode of ptmx for the next. Devices still open.
    flags = view.RDONLY | view.NOSUID | view.NOEXEC
    options = f"newinstance,ptmxmode=0666,mode=0620,max={MAX_TERMINALS}"
    try:
        view.mount("devpts", view.TERMINALS, "devpts", flags, options)
    except kernel.JailError as refusal:
        if refusal.errno not in (errno.ENODEV, errno.EPERM, errno.EACCES):
            raise
