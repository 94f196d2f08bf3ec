"""Opens the proxy's port on a cell's loopback, and hands the listener to the service."""

from __future__ import annotations

import os
import socket

from ...jail.cell import Cell
from ..system import folders, proxy_variables


def open_port(cell: Cell, line: int, certificates: bytes) -> None:
    """Listen in the cell, and pass the listener on `line`. Neither stays open here."""
    with socket.socket(fileno=line) as to_proxy:
        if not cell.plan.namespaces:  # the loopback would be the host's
            raise OSError("only a jail with namespaces can give a guest a way out")
        if certificates:
            fd = folders.create([proxy_variables.CERTIFICATES], cell.folder)
            try:
                folders.fill(fd, certificates)
            finally:
                os.close(fd)
        with socket.socket() as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(proxy_variables.ADDRESS)
            listener.listen(socket.SOMAXCONN)
            socket.send_fds(to_proxy, [b"."], [listener.fileno()])
