"""Output as it is written, cancelling, and what goes wrong on a WebSocket."""

import asyncio
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from support.services import Pause, clean_environment, is_alive, wait_for
from warmgraph.client import ConnectionLost, Output, Refused, Unreachable, WarmgraphError

FLOOD = "import os\nfor _ in range(48): os.write(1, b'x' * 2**20)"


def test_listeners_hear_output_before_the_run_ends(service, through):
    heard, out, err = threading.Event(), [], []

    def on_stderr(text):
        err.append(text)
        heard.set()

    code = "import os; os.write(2, b'early'); print(wait(30))"
    listeners = {"on_stdout": out.append, "on_stderr": on_stderr}
    result = through(service, "execute", code, callbacks={"wait": heard.wait}, **listeners)
    assert ("".join(out), "".join(err)) == (result.stdout, result.stderr) == ("True\n", "early")


async def test_async_listener_is_awaited(awg):
    heard = asyncio.Queue()
    await awg.execute("print(end='a')", on_stdout=heard.put)
    assert heard.get_nowait() == "a"


def test_events_are_exact_and_end_with_the_result(wg):
    code = "import os; os.write(1, bytes(range(256)) * 999); os.write(1, b'\\xc3'); 6 * 7"
    *outputs, result = wg.stream(code)
    assert b"".join(each.data for each in outputs) == bytes(range(256)) * 999 + b"\xc3"
    assert {each.stream for each in outputs} == {"stdout"}
    assert result.result == "42" and result.raw.keys() == wg.execute(code).raw.keys()


def test_large_result_arrives(service, through):
    code = "open('big', 'wb').write(b'z' * 30_000_000)"
    result = through(service, "execute", code, fetch=["big"], on_stdout=print)
    assert result.files == {"big": b"z" * 30_000_000}


@pytest.mark.slow
def test_reader_who_stops_holds_the_run_up(tuned):
    # The service reads on after `timeout_s` by the clock, and a run that has waited for a core has
    # time left then. It must not use that time to write more.
    code = f"import time\n{FLOOD}; time.time() < until or time.sleep(60)"
    with tuned.client.workspace() as ws:
        assert list(ws.stream(FLOOD))[-1].completed
        for seconds in (2, 8):  # a busy machine may not get to the first write
            with ws.stream(code, inputs={"until": time.time() + seconds}, timeout_s=seconds) as run:
                first = next(run)
                wait_for(lambda: not ws.info()["busy"], "the run to end unread")
                *_, result = first, *run
            if isinstance(first, Output):
                break
    assert result.status == "timeout" and 0 < len(result.stdout) < 32 << 20


def test_cancelled_run_still_gives_its_result(wg):
    with wg.stream("import time; print(end='a'); time.sleep(60)", timeout_s=90) as run:
        assert next(run).text == "a"
        run.cancel()
        (result,) = run
    assert (result.status, result.error["type"], result.stdout) == ("killed", "Cancelled", "a")


async def test_cancelled_async_run_still_gives_its_result(awg):
    async with awg.stream("import time; print(end='a'); time.sleep(60)", timeout_s=90) as run:
        async for event in run:
            await run.cancel()
            last = event
    assert (last.status, last.stdout) == ("killed", "a")


def test_run_cancelled_before_it_starts_is_not_sent(wg):
    run = wg.stream("print(1)")
    run.cancel()
    with pytest.raises(Refused, match="cancelled"):
        next(run)


def test_leaving_the_loop_ends_the_run(service, wg):
    pause = Pause()
    run = wg.stream(pause.code, timeout_s=60)
    for _ in run:
        pause.reached(service.process)
        break
    wait_for(lambda: not is_alive(pause.sleep), "the run to end", 10)


async def test_leaving_the_async_loop_ends_the_run(service, awg):
    pause = Pause()
    async for _ in awg.stream(pause.code, timeout_s=60):
        pause.reached(service.process)
        break
    await asyncio.to_thread(wait_for, lambda: not is_alive(pause.sleep), "the run to end", 10)


def test_program_that_leaves_a_flood_early_exits_quietly(tuned):
    program = f"""
import asyncio
from warmgraph.client import AsyncClient, Client
for _ in Client().stream({FLOOD!r}): break
with Client() as wg:
    for _ in range(100): wg.execute("pass", on_stdout=print)
async def main():
    async with AsyncClient() as wg:
        async for _ in wg.stream({FLOOD!r}): break
asyncio.run(main())
kept = Client().stream({FLOOD!r})
next(kept)
"""
    env = clean_environment(WARMGRAPH_STATE_DIR=tuned.state_dir)
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_listeners_exception_is_the_callers_and_ends_the_run(service, through):
    pause = Pause()

    def fail(_):
        pause.reached(service.process)
        raise OSError("mine")

    with pytest.raises(OSError, match="mine"):
        through(service, "execute", pause.code, on_stdout=fail, timeout_s=60)
    wait_for(lambda: not is_alive(pause.sleep), "the run to end", 10)


@pytest.mark.parametrize(
    ("token", "fields"),
    [("wrong", {}), (None, {"policy": "lenient"}), (None, {"timeout": 5})],
    ids=["handshake", "routing", "field"],
)
def test_refusal_is_as_over_http(service, through, token, fields):
    caller = SimpleNamespace(url=service.url, token=token or service.token)
    refusals = []
    for listener in (None, print):
        with pytest.raises(Refused) as caught:
            through(caller, "execute", "pass", on_stdout=listener, **fields)
        refusals.append(vars(caught.value))
    assert refusals[0] == refusals[1]


def test_request_that_is_too_large_is_refused(tuned, service, through):
    for target, size in ((tuned, 110_000), (service, 70 << 20)):
        with pytest.raises(Refused) as caught:
            through(target, "execute", "pass", stdin="x" * size, on_stdout=print)
        assert caught.value.code == "request_too_large"


def test_absent_service_is_unreachable(dead_url, through):
    with pytest.raises(Unreachable, match="warmgraph serve"):
        through(SimpleNamespace(url=dead_url, token="t"), "execute", "pass", on_stdout=print)


def test_https_is_never_sent_in_the_clear(service, through):
    caller = SimpleNamespace(url=service.url.replace("http", "https"), token=service.token)
    with pytest.raises(Unreachable, match="SSL"):
        through(caller, "execute", "pass", on_stdout=print)


def test_wrong_address_is_not_taken_for_a_refusal(service, through):
    caller = SimpleNamespace(url=f"{service.url}/elsewhere", token=service.token)
    with pytest.raises(WarmgraphError, match="/elsewhere/execute/stream"):
        through(caller, "execute", "pass", on_stdout=print)


@pytest.mark.slow
def test_service_that_dies_under_a_stream_is_a_lost_connection(new_service, through):
    doomed = new_service()
    with pytest.raises(ConnectionLost):
        through(doomed, "execute", Pause().code, on_stdout=lambda _: doomed.stop(signal.SIGKILL))
