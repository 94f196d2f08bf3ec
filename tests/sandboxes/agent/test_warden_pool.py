"""How long the pool waits for a warden, and keeps one that nobody has asked for."""

import asyncio
import socket

import pytest
from warmgraph.sandboxes.agent import warden_pool
from warmgraph.sandboxes.guest.system.frames import encode
from warmgraph.sandboxes.protocol import NotStarted


@pytest.mark.parametrize("says_so", [True, False])
async def test_a_warden_that_is_copying_files_is_waited_for(monkeypatch, says_so):
    loop = asyncio.get_running_loop()
    now = loop.time()
    monkeypatch.setattr(loop, "time", lambda: now)
    near, far = socket.socketpair()
    pool = warden_pool.WardenPool.of_one(near)
    taking = asyncio.create_task(pool.take())
    with far:
        for op in ("copying", "copying", "ready"):
            if says_so or op == "ready":
                far.send(encode({"op": op}))
            for _ in range(5):
                await asyncio.sleep(0)
            now += 30
            for _ in range(5):
                await asyncio.sleep(0)
        if says_so:
            (await taking).close()
        else:
            with pytest.raises(NotStarted, match="no child was ready"):
                await taking
    pool.close("the test is over")


async def test_a_warden_kept_briefly_is_taken_or_else_closed(monkeypatch):
    monkeypatch.setattr(warden_pool, "_TRIM_AFTER_S", 0.02)
    wardens = []

    def start(far):
        far.setblocking(False)
        far.send(encode({"op": "ready"}))
        wardens.append(far)

    pool = warden_pool.WardenPool(start, spare=0)
    pool.keep_one_briefly()
    pool.keep_one_briefly()
    (await pool.take()).close()
    pool.give_back(None)
    assert len(wardens) == 1
    pool.keep_one_briefly()
    assert await asyncio.wait_for(asyncio.get_running_loop().sock_recv(wardens[1], 1), 30) == b""
    pool.close("the test is over")
    pool.keep_one_briefly()
    assert len(wardens) == 2
    for each in wardens:
        each.close()
