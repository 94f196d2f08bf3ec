"""How long the pool waits for a warden."""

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
