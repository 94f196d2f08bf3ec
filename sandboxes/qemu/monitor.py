"""As much of QMP, QEMU's control protocol, as saving and restoring need."""

from __future__ import annotations

import asyncio
import json
import socket
from collections.abc import Sequence
from typing import Any

from ..protocol import NotStarted

_TIMEOUT_S = 60
_UNLIMITED_BANDWIDTH = 1 << 40


class Monitor:
    """The control connection to one QEMU. It takes one command at a time."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._unread = b""
        self._has_greeted = False

    async def ask(self, command: str, fds: Sequence[int] = (), **arguments: Any) -> Any:
        """Run a command and return its result, or raise NotStarted."""
        if not self._has_greeted:
            self._has_greeted = True
            await self.ask("qmp_capabilities")
        named = {name.replace("_", "-"): value for name, value in arguments.items()}
        line = json.dumps({"execute": command, "arguments": named}).encode()
        try:
            if fds:
                socket.send_fds(self._socket, [line], fds)
            else:
                self._socket.send(line)
            async with asyncio.timeout(_TIMEOUT_S):
                while not (reply := await self._read()).keys() & {"return", "error"}:
                    pass  # the greeting, or an event
        except TimeoutError:
            raise NotStarted(f"QEMU did not answer {command} in {_TIMEOUT_S} s") from None
        except OSError:
            raise NotStarted("QEMU has ended") from None
        if "error" in reply:
            raise NotStarted(f"QEMU refused {command}: {reply['error'].get('desc')}")
        return reply["return"]

    async def begin_migration(self, command: str, stream: socket.socket, skip_ram: bool) -> None:
        """Start sending or receiving the machine's state on `stream`, which is closed here.

        With `skip_ram`, RAM that is in a shared file stays out of the stream.
        """
        with stream:
            await self.ask("getfd", [stream.fileno()], fdname="stream")
        skipping = {"capability": "x-ignore-shared", "state": skip_ram}
        await self.ask("migrate-set-capabilities", capabilities=[skipping])
        await self.ask("migrate-set-parameters", max_bandwidth=_UNLIMITED_BANDWIDTH)
        await self.ask(command, uri="fd:stream")

    async def finish_migration(self) -> None:
        """Wait until the migration is complete. Raises NotStarted if it fails."""
        while (state := await self.ask("query-migrate")).get("status") != "completed":
            if state.get("status") in ("failed", "cancelled"):
                raise NotStarted(f"QEMU's migration failed: {state.get('error-desc', 'no reason')}")
            await asyncio.sleep(0.005)

    def close(self) -> None:
        """Close the connection."""
        self._socket.close()

    async def _read(self) -> dict[str, Any]:
        while b"\n" not in self._unread:
            if not (data := await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16)):
                raise ConnectionError
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)
