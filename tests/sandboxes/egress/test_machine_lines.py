"""Guests' connections on a machine's one channel. The test plays the machine's end."""

import asyncio
import socket

import pytest
from warmgraph.sandboxes.guest.system.frames import NO_LIMIT, Decoder, encode
from warmgraph.sandboxes.guest.system.sockets import PACKETS
from warmgraph.sandboxes.machines.tunnel import Tunnel


@pytest.fixture
async def ends():
    """A tunnel, the machine's end of its carrier, and the proxy's end of line 1."""
    carrier, machine = socket.socketpair()
    proxy, far = socket.socketpair(type=PACKETS)
    tunnel = Tunnel(carrier)
    assert tunnel.export_fds(0, [far.detach()]) == [1]
    machine.setblocking(False)
    with machine, proxy:
        yield tunnel, machine, proxy
    tunnel.close("the test is over")


async def send(machine, message, blob=b""):
    await asyncio.get_running_loop().sock_sendall(machine, encode(message, blob))


async def frame_from(machine):
    decoder = Decoder(NO_LIMIT)
    while not (frame := decoder.pop()):
        decoder.feed(await asyncio.get_running_loop().sock_recv(machine, 1))
    return frame[0]


async def test_a_connection_goes_only_to_the_proxys_line(ends):
    tunnel, machine, proxy = ends
    number, wardens = tunnel.open()
    with wardens:
        await send(machine, {"op": "accepted", "line": 1, "new": -1})
        await send(machine, {"op": "accepted", "line": number, "new": -2})
        assert await frame_from(machine) == {"op": "end", "line": -2, "passed": []}
    with socket.socket(fileno=socket.recv_fds(proxy, 1, 1)[1][0]) as connection:
        connection.setblocking(False)
        await send(machine, {"op": "data", "line": -1, "passed": []}, b"asked")
        await send(machine, {"op": "shut", "line": -1, "size": 0})
        receive = asyncio.get_running_loop().sock_recv
        assert [await receive(connection, 9), await receive(connection, 9)] == [b"asked", b""]


async def test_a_machine_that_sends_more_than_there_is_room_for_is_cut_off(ends):
    tunnel, machine, _ = ends
    await send(machine, {"op": "accepted", "line": 1, "new": -1})
    await send(machine, {"op": "data", "line": -1, "passed": []}, bytes(1 << 20))
    assert await asyncio.get_running_loop().sock_recv(machine, 1) == b""
    assert "more came on a line than it had room for" in tunnel.ended
