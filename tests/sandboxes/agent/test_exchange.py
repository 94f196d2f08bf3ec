"""What the service makes of a warden's frames. The test holds the warden's end of the socket."""

import asyncio
import base64
import zlib

import pytest
from warmgraph.sandboxes.agent import bundle
from warmgraph.sandboxes.agent.exchange import Exchange
from warmgraph.sandboxes.agent.parent import AgentParent
from warmgraph.sandboxes.agent.warden_pool import WardenPool
from warmgraph.sandboxes.forkable import WarmSpec
from warmgraph.sandboxes.guest.system.frames import encode
from warmgraph.sandboxes.guest.system.messages.answers import ResultFrame
from warmgraph.sandboxes.protocol import (
    Blueprint,
    Channel,
    Limits,
    NotStarted,
    SandboxFatalError,
    WarmFailed,
)

SOON_S = 5
READY = encode({"op": "ready"})
START = encode({"op": "start"})
RESULT = {
    "op": "result",
    "ending": "exit",
    "exit_code": 1,
    "completed": False,
    "result": None,
    "error": {"type": "KeyError", "message": "1", "traceback": "Traceback"},
    "importing": "",
    "truncated": False,
    "omitted": {},
    "cpu_ms": 1.5,
    "peak_memory_bytes": 4096,
    "held_bytes": None,
    "file_bytes": 0,
}


@pytest.fixture
async def wardens():
    """A pool, and a queue of the far end of each warden that it has started."""
    ends, started = [], asyncio.Queue()

    def start(far):
        far.setblocking(False)
        far.sendall(READY)
        ends.append(far)
        started.put_nowait(far)

    pool = WardenPool(start, spare=0)
    yield pool, started
    pool.close("the test is over")
    for far in ends:
        far.close()


async def answer(far, frames):
    """Wait for an order, and answer in one write, which the service takes in one read."""
    assert await asyncio.wait_for(asyncio.get_running_loop().sock_recv(far, 1 << 16), SOON_S)
    far.sendall(frames)


async def run_against(wardens, frames, channel=None):
    pool, started = wardens
    exchange = Exchange(await pool.take(), Limits(), channel or Channel(), pool.give_back)
    running = asyncio.create_task(exchange.run(encode({"op": "run"}), ResultFrame))
    await answer(await started.get(), frames)
    await asyncio.wait_for(running, SOON_S)
    return exchange.result


async def test_a_whole_result_is_read(wardens):
    result = await run_against(wardens, START + encode(RESULT))
    assert (result.status, result.error, result.cpu_ms) == ("error", RESULT["error"], 1.5)


@pytest.mark.parametrize(
    "frame",
    [
        *({k: v for k, v in RESULT.items() if k != field} for field in RESULT if field != "op"),
        *(RESULT | {field: [1]} for field in RESULT if field != "op"),
        RESULT | {"exit_code": True},
        RESULT | {"cpu_ms": 10**400},
        RESULT | {"error": {"type": "KeyError"}},
        RESULT | {"omitted": {"a": 1}},
        RESULT | {"missing": 1},
        {"op": "done", "file_bytes": 0},
        {"op": "no such op"},
    ],
)
async def test_a_malformed_or_unexpected_frame_is_a_fault_at_once(wardens, frame):
    before = START + encode({"op": "stdout"}, b"before")
    with pytest.raises(SandboxFatalError, match=r"malformed|unexpected") as fault:
        await run_against(wardens, before + encode(frame))
    assert not isinstance(fault.value, NotStarted)
    assert fault.value.partial.stdout == b"before"


async def test_an_error_in_handling_a_frame_is_a_fault_at_once(wardens):
    class Broken(Channel):
        def sleeping(self, asleep):
            raise KeyError("a bug of ours")

    with pytest.raises(SandboxFatalError, match="a bug of ours"):
        await run_against(wardens, START + encode({"op": "asleep"}) + encode(RESULT), Broken())


async def test_a_pause_ends_for_good_at_the_timeout_even_if_its_timer_is_early(
    wardens, monkeypatch
):
    monkeypatch.setattr("warmgraph.sandboxes.agent.exchange.perf_counter", lambda: 1.0)
    pool, started = wardens
    exchange = Exchange(await pool.take(), Limits(timeout_s=0.01), Channel(), pool.give_back)
    running = asyncio.create_task(exchange.run(encode({"op": "run"}), ResultFrame))
    await answer(far := await started.get(), START + encode({"op": "stdout"}, b"a"))
    for length, then in [(1, encode({"op": "stdout"}, b"b")), (2, encode(RESULT))]:
        while len(exchange.result.stdout) < length:
            await asyncio.sleep(0.001)
        exchange.pause()
        far.sendall(then)
    await asyncio.wait_for(running, SOON_S)


async def test_a_failed_warm_up_does_not_close_the_link_of_the_next(wardens):
    pool, started = wardens
    spec = WarmSpec.of(Blueprint("broken", imports=("broken",)), "test", "", None)

    def warm():
        return asyncio.create_task(AgentParent.warm(spec, pool, None, Limits(), 60))

    first = warm()
    far = await started.get()
    assert await asyncio.get_running_loop().sock_recv(far, 1 << 16)
    far.sendall(START + encode(RESULT) + READY)
    # The loop's next turn runs this task and then reads the socket. The second warm-up thus asks
    # for a warden after `ready` has been read, and before the first one's task has resumed.
    await asyncio.sleep(0)
    second = warm()
    with pytest.raises(WarmFailed):
        await first
    await answer(await asyncio.wait_for(started.get(), SOON_S), START + encode(RESULT))
    with pytest.raises(WarmFailed):
        await asyncio.wait_for(second, SOON_S)


def test_the_list_of_frames_is_not_sent_to_guests():
    exec(bundle.script(), names := {})
    modules = zlib.decompress(base64.b64decode(names["PACKED"]))
    assert b"class ResultFrame" not in modules
    assert b"class Warden" in modules
