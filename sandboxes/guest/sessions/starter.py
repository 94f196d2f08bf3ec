"""The starter: a small process under a tree's seccomp filter, which forks session servers.

A warden cannot fork them, since it is outside the filter and the tree's Landlock domain. A parent
cannot either, since it may be large, hold a caller's code, or have ended.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
from typing import NoReturn

from ...jail import marks
from ...jail.plan import Plan
from ..system import arenas
from ..system.sockets import Wire
from . import descriptors, server


def take_mark(plan: Plan) -> None:
    """Mark this process, so that the broker lets the starter leave its process group.

    Call it before the filter is installed. No cell has the mark, so none kills the starter.
    """
    if marks.SUPPORTED and not plan.namespaces:
        mark = marks.new()
        os.symlink(os.devnull, marks.link_path(plan.directory, mark))
        marks.put(0, mark)


def fork(plan: Plan, orders: int) -> None:
    """Start the starter, which takes orders on a socket that all of the tree's wardens share.

    It is forked twice, so that it is no child of the first guest.
    """
    if not plan.has_workspaces:
        return os.close(orders)
    if middle := os.fork():
        os.close(orders)
        os.waitpid(middle, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            _serve(plan, orders)
    finally:
        os._exit(0)


def _serve(plan: Plan, orders_fd: int) -> NoReturn:
    """Fork a session server for each socket that a warden passes, until no warden is left."""
    descriptors.close_all_but(orders_fd)
    arenas.release()
    sys.path[:] = filter(None, sys.path)  # a module in a guest's directory must not be imported
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    orders = socket.socket(fileno=orders_fd)
    orders.send(b"!")  # by which the first warden learns this process's id
    while True:
        data, fds, _, _ = socket.recv_fds(orders, 1, 1)
        if not data:
            os._exit(0)
        for fd in fds:
            if descriptors.fork_or_fail(fd) == 0:
                orders.close()
                if not plan.namespaces:
                    _leave_starter()
                server.serve(plan, Wire(fd))
            os.close(fd)


def _leave_starter() -> None:
    """Go on as an orphan with its own group, as a cell must find and kill it by its mark."""
    try:
        os.setsid()
        if not os.fork():
            return
    except OSError:
        pass
    os._exit(0)
