"""The monty rung's limits, callbacks, streams and workers, on the real engine."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest
from support.needs import lacking
from support.services import in_background, is_alive, until, wait_for
from warmgraph.sandboxes.host.capacity import cpus
from warmgraph.sandboxes.monty import MontySandbox
from warmgraph.sandboxes.protocol import (
    MIB,
    Blueprint,
    Channel,
    Job,
    Limits,
    NotStarted,
    RungSettings,
    Unfit,
)
from warmgraph.sandboxes.registry import WarmParentRegistry

BASE = Blueprint("base-id")
TOOL = {"tool": False}
SPIN = "print('before')\nwhile True: pass"
START_S = "warmgraph.sandboxes.monty.run._START_S"


@pytest.fixture(autouse=True)
def _extra():
    if not find_spec("pydantic_monty"):
        lacking("the monty extra is not installed")


@pytest.fixture
async def rung(tmp_path, monkeypatch):
    monkeypatch.setattr(START_S, 30)  # no service is here to try a slow start again
    sandbox = MontySandbox(RungSettings(sys.executable, tmp_path), WarmParentRegistry(1, 1 << 30))
    yield sandbox
    await sandbox.close()
    await until(lambda: not workers())


class Caller(Channel):
    def __init__(self, tool=None):
        self.tool, self.events, self.controls = tool, [], None

    def started(self, controls):
        self.controls = controls

    def sleeping(self, asleep):
        self.events.append("asleep" if asleep else "awake")

    def output(self, stream, data):
        self.events.append((stream, data))

    async def call(self, name, args, kwargs):
        self.events.append((name, args, kwargs))
        return await self.tool(*args) if self.tool else args


def run(rung, code, caller=None, **fields):
    return rung.execute(Job(code.encode(), BASE, **fields), caller or Caller())


def workers(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.Error):
            if child.name() == "monty" and is_alive(child):
                found.append(child)
    return found


async def test_the_probe_shows_confinement_callbacks_and_modules(rung):
    probe = await rung.probe()
    assert (probe.available, probe.shown) == (True, {"Confined", "HostCallbacks"})
    assert {"math", "json", "typing"} <= probe.modules


async def test_the_probe_says_when_no_worker_starts(rung, monkeypatch):
    monkeypatch.setenv("MONTY_BIN", "/bin/false")
    probe = await rung.probe()
    assert not probe.available
    assert "MONTY_BIN" in probe.fix


async def test_inputs_variables_and_the_result(rung):
    code = "FINAL_VAR('a', 0)\nFINAL_VAR('a', {1: (n, None)})\nprint(n)\n[n, 'é']"
    result = await run(rung, code, inputs={"n": {"k": [10**30, 1.5]}})
    assert (result.status, result.exit_code, result.completed) == ("ok", 0, True)
    assert result.result == repr([{"k": [10**30, 1.5]}, "é"])
    assert result.vars == {"a": {"1": [{"k": [10**30, 1.5]}, None]}}
    assert (result.snapshot, result.cpu_ms, result.peak_memory_bytes) == ("base-id", None, None)


async def test_a_long_result_is_clipped_and_one_with_no_repr_is_null(rung):
    assert (await run(rung, "'a' * 200_000")).result == f"'{'a' * 49_999} … {'a' * 49_999}'"
    assert (await run(rung, "10**5000")).result is None


async def test_nothing_carries_over_between_runs(rung):
    await run(rung, "kept = 1")
    with pytest.raises(Unfit, match="NameError"):
        await run(rung, "if 0: kept = 0\nkept")


@pytest.mark.parametrize(
    "fields",
    [
        {"stdin": b"x"},
        {"files": {"a": b""}},
        {"fetch": ("*",)},
        {"snapshot": Blueprint("s", setup="x = 1")},
        {"env": {"PYTHONOPTIMIZE": "1"}},
        {"inputs": {"a": "\ud800"}},
        {"inputs": {"a": "x" * 2 * MIB}},
        {"code": b"tool()", "callbacks": {"tool": True}},
        {"code": b"'\xff'"},
        {"code": b"1\0"},
    ],
    ids=lambda fields: "-".join(fields),
)
async def test_a_job_that_is_not_for_monty_is_never_started(rung, fields):
    caller = Caller()
    with pytest.raises(Unfit):
        await rung.execute(Job(**{"code": b"1", "snapshot": BASE} | fields), caller)
    assert caller.controls is None


async def test_output_and_variables_are_capped(rung):
    code = "for _ in range(1000): print('é' * 99)\nFINAL_VAR('big', 'x' * 2000)\nFINAL_VAR('a', 1)"
    result = await run(rung, code, limits=Limits(output_bytes=1001))
    assert (result.status, result.truncated, len(result.stdout)) == ("ok", True, 1001)
    assert result.vars == {"a": 1}


@pytest.mark.parametrize(
    ("code", "limit", "kind"),
    [
        (SPIN, "timeout_s", "Timeout"),
        ("print('before')\n7 ** 10**8", "timeout_s", "Timeout"),
        (SPIN, "cpu_s", "CpuLimit"),
    ],
)
async def test_a_timeout_keeps_the_output_and_ends_the_worker(rung, code, limit, kind):
    for seconds in (0.3, 2, 8):  # a busy machine may not get the first line through in time
        if (result := await run(rung, code, limits=Limits(**{limit: seconds}))).stdout:
            break
    assert (result.status, result.error["type"], result.exit_code) == ("timeout", kind, -9)
    assert (result.stdout, result.completed) == (b"before\n", False)
    await until(lambda: not workers())


async def test_a_slow_callback_counts_as_sleep_and_against_the_timeout(rung):
    for seconds in (0.3, 2, 8):  # a busy machine may not get to the call in time
        caller = Caller(lambda: asyncio.Future())
        result = await run(rung, "tool()", caller, callbacks=TOOL, limits=Limits(timeout_s=seconds))
        if "asleep" in caller.events:
            break
    assert result.status == "timeout"
    assert caller.events == [("tool", [], {}), "asleep", "awake"]


async def test_the_memory_limit_moves_on_unless_a_callback_has_fired(rung):
    code = "xs = []\nfor _ in range(2000): xs.append([0] * 9999)"
    limits = Limits(memory_bytes=32 * MIB)
    with pytest.raises(Unfit) as moved:
        await run(rung, code, limits=limits)
    assert moved.value.result.status == "memory"
    assert (await run(rung, f"tool()\n{code}", limits=limits, callbacks=TOOL)).status == "memory"


async def test_an_error_after_a_callback_is_a_result_with_the_codes_own_lines(rung):
    code = "def f(xs):\n\n    # none\n    return xs[sum(x for x in xs)]\n\nf(tool(4))"
    result = await run(rung, code, callbacks=TOOL)
    assert (result.status, result.exit_code, result.completed) == ("error", 1, False)
    assert result.stderr.decode() == result.error["traceback"]
    assert result.error["traceback"].splitlines() == [
        "Traceback (most recent call last):",
        '  File "main.py", line 6, in <module>',
        "    f(tool(4))",
        '  File "main.py", line 4, in f',
        "    return xs[sum(x for x in xs)]",
        "IndexError: list index out of range",
    ]


class Odd(Exception):
    pass


@pytest.mark.parametrize(
    ("outcome", "caught_as", "kind", "message"),
    [
        (KeyError("k"), "LookupError", "KeyError", "'k'"),
        (ConnectionError("down"), "OSError", "ConnectionError", "down"),
        (Odd("no"), "RuntimeError", "CallbackError", "Odd: no"),
        (SystemExit(3), "RuntimeError", "CallbackError", "SystemExit: 3"),
        (asyncio.CancelledError(), "Exception", "CallbackError", "CancelledError: "),
        (
            {1},
            "TypeError",
            "TypeError",
            "what tool returned is not JSON: Object of type set is not JSON serializable",
        ),
        (
            "x" * 4 * MIB,
            "ValueError",
            "ValueError",
            "tool returned 4194306 bytes, and the limit is 4194304",
        ),
    ],
    ids=["key", "unknown to monty", "own class", "exit", "cancelled", "not json", "too large"],
)
async def test_a_callbacks_failure_is_raised_in_the_code(rung, outcome, caught_as, kind, message):
    async def tool():
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    code = f"try: tool()\nexcept {caught_as} as e: print(e)\ntool()"
    result = await run(rung, code, Caller(tool), callbacks=TOOL)
    assert result.stdout.decode() == f"{message}\n"
    assert (result.error["type"], result.error["message"]) == (kind, message)


async def test_only_json_reaches_a_callback(rung):
    caller = Caller()
    code = "r = range(2)\ntry: tool(r)\nexcept TypeError as e: print(e)\ntool((1,), k={2: None})"
    result = await run(rung, code, caller, callbacks=TOOL)
    assert result.stdout.startswith(b"tool takes only JSON values (a range is not). Convert")
    assert caller.events == [("tool", [[1]], {"k": {"2": None}})]


async def test_an_answer_that_monty_cannot_hold_is_an_error_of_the_code(rung):
    async def tool():
        return "\ud800"

    assert (await run(rung, "tool()", Caller(tool), callbacks=TOOL)).status == "error"


async def test_calls_are_counted(rung):
    caller = Caller()
    result = await run(rung, "while 1: tool()", caller, callbacks=TOOL, limits=Limits(calls=1100))
    assert result.error["message"] == "a run may make at most 1100 calls to the host"
    assert caller.events.count(("tool", [], {})) == 1100


async def test_output_is_streamed_before_a_callback_and_at_the_end(rung):
    caller = Caller()
    await run(rung, "print(1)\ntool()\nprint(2)", caller, callbacks=TOOL, stream=True)
    assert caller.events == [("stdout", b"1\n"), ("tool", [], {}), ("stdout", b"2\n")]


async def test_a_run_that_has_streamed_nothing_may_move_on(rung):
    caller = Caller()
    try:
        await run(rung, "print(1)\n1 / 0", caller, stream=True)
    except Unfit:
        assert caller.events == []
    else:  # on a machine so slow that the output was let go
        assert caller.events[0] == ("stdout", b"1\n")


@pytest.mark.parametrize("ending", ["cancel", "crash"])
async def test_a_run_that_has_streamed_ends_in_a_result(rung, ending):
    caller = Caller()
    running = asyncio.ensure_future(run(rung, SPIN, caller, stream=True))
    await until(lambda: caller.events)
    caller.controls.cancel() if ending == "cancel" else workers()[0].kill()
    result = await running
    assert (result.status, result.stdout) == ("killed", b"before\n")
    assert caller.events == [("stdout", b"before\n")]


async def test_cancelling_the_task_ends_the_worker(rung):
    caller = Caller()
    running = asyncio.ensure_future(run(rung, SPIN, caller))
    await until(lambda: caller.controls)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    await until(lambda: not workers())


async def test_a_stopped_worker_starts_nothing_and_is_replaced(rung, monkeypatch):
    monkeypatch.setattr("warmgraph.sandboxes.monty.run._RETIRE_AFTER_S", 60)  # so that one stays
    await run(rung, "1")
    for worker in (stopped := workers()):
        worker.send_signal(signal.SIGSTOP)
    await until(lambda: all(w.status() == "stopped" for w in stopped if is_alive(w)))
    caller = Caller()
    with monkeypatch.context() as patch:
        patch.setattr(START_S, 0.5)
        with pytest.raises(NotStarted):
            await run(rung, "1", caller)
        assert caller.controls is None
        for _ in stopped[1:]:
            with suppress(NotStarted):
                await run(rung, "1")
    assert (await run(rung, "1")).result == "1"


async def test_many_runs_at_once_leave_few_workers(rung):
    count = 2 * cpus() + 12
    everyone = asyncio.Barrier(count)

    async def tool(n):
        await everyone.wait()
        return n

    runs = [run(rung, f"tool({n})", Caller(tool), callbacks=TOOL) for n in range(count)]
    assert [r.result for r in await asyncio.gather(*runs)] == [str(n) for n in range(count)]
    await until(lambda: len(workers()) <= 2 * cpus())


@pytest.mark.slow
def test_workers_hold_nothing_of_the_services_and_die_with_it(new_service):
    service = new_service(env={"A_SECRET": "1"})
    fields = {"policy": "light", "rung": "monty"}
    assert service.execute("6 * 7", **fields).result == "42"
    in_background(service.execute, "while True: pass", timeout_s=50, **fields)
    wait_for(lambda: any(w.cpu_times().user > 0.2 for w in workers(service.process.pid)), "a spin")
    assert service.execute("1", **fields).rung == "monty"
    found = workers(service.process.pid)
    for worker in found:
        assert worker.environ() == {}
        assert worker.net_connections("all") == []
    everyone = service.descendants()
    os.kill(service.process.pid, signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, everyone)), "the workers to end")
