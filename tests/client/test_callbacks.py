"""Jailed code calls the operator's helpers and the caller's own functions, through both clients."""

import asyncio
import contextvars
import sys
import threading

import pytest
from warmgraph.client import Refused

CATCHING = "try:\n    tool()\nexcept Exception as error:\n    print(type(error).__name__, error)"


def test_own_function_gets_its_arguments_and_answers(service, through):
    def search(term, limit):
        return {"hits": (term,) * limit}

    code = "FINAL_VAR('found', search('é', limit=2))"
    result = through(service, "execute", code, callbacks={"search": search})
    assert result.vars == {"found": {"hits": ["é", "é"]}}


@pytest.mark.parametrize(
    ("callbacks", "answer"),
    [(["add"], "5"), ({"add": None}, "5"), ({"add": None, "other": abs}, "5"), ({"add": max}, "3")],
    ids=["by name", "by None", "beside one's own", "replaced by one's own"],
)
def test_operators_helper(tuned, through, callbacks, answer):
    assert through(tuned, "execute", "add(2, 3)", callbacks=callbacks).result == answer


def test_helper_that_no_one_serves_is_named(service, through):
    try:
        said = through(service, "execute", "lost()", callbacks={"lost": None, "f": abs}).stderr
    except Refused as refusal:
        said = refusal.detail
    assert 'no helper "lost"' in said


def test_gathered_calls_overlap(service, through):
    everyone = asyncio.Barrier(50)

    async def double(n):
        await everyone.wait()
        return 2 * n

    code = "import asyncio\nFINAL_VAR('all', await asyncio.gather(*map(double, range(50))))"
    result = through(service, "execute", code, callbacks={"double": double})
    assert result.vars == {"all": list(range(0, 100, 2))}


def test_calls_from_threads_overlap(service, through):
    everyone = threading.Barrier(8, timeout=30)
    code = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "sorted(ThreadPoolExecutor(8).map(lambda _: meet(), range(8)))"
    )
    result = through(service, "execute", code, callbacks={"meet": everyone.wait})
    assert result.result == str(list(range(8)))


def test_async_object_is_awaited_and_a_lambda_around_it_is_called(service, through):
    class Tool:
        async def __call__(self):
            return 1

    callbacks = {"tool": Tool(), "wrapped": lambda: Tool()()}
    assert (
        through(service, "execute", "await tool() + wrapped()", callbacks=callbacks).result == "2"
    )


class Quota(Exception):
    pass


async def fail_later():
    raise Quota("spent")


@pytest.mark.parametrize(
    ("tool", "said"),
    [
        (lambda: {}["k"], "KeyError 'k'"),
        (lambda: fail_later(), "CallbackError Quota: spent"),
        (lambda: sys.exit("bye"), "CallbackError SystemExit: bye"),
        (lambda: {1}, "TypeError what tool returned is not JSON: A value of type set"),
        (lambda: float("nan"), "TypeError what tool returned is not JSON"),
        (lambda: "x" * 70_000_000, "ValueError tool returned 70000002 bytes"),
    ],
    ids=["built-in", "own class", "exit", "set", "NaN", "huge"],
)
def test_failure_is_caught_in_the_guest(service, through, tool, said):
    result = through(service, "execute", CATCHING, callbacks={"tool": tool})
    assert result.ok and result.stdout.startswith(said)


def test_function_that_hangs_does_not_hold_up_the_result(service, through):
    never = threading.Event()
    result = through(service, "execute", "wait()", callbacks={"wait": never.wait}, timeout_s=0.3)
    never.set()
    assert result.status == "timeout"


def test_async_function_is_cancelled_when_its_run_ends(wg):
    cancelled = threading.Event()

    async def wait():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def ping():
        pass

    code = "import asyncio\nasyncio.ensure_future(wait())\nawait asyncio.sleep(0)\nawait ping()"
    assert wg.execute(code, callbacks={"wait": wait, "ping": ping}).ok
    assert cancelled.wait(30)


def test_blocking_client_keeps_one_loop_for_all_its_runs(wg):
    loops = []

    async def note():
        loops.append(asyncio.get_running_loop())

    for _ in range(2):
        wg.execute("await note()", callbacks={"note": note})
    assert loops[0] is loops[1]


def test_function_sees_the_callers_context_and_may_use_the_client(wg):
    user = contextvars.ContextVar("user")
    user.set("ada")
    callbacks = {"shout": lambda: wg.execute(f"print({user.get()!r}.upper())").stdout}
    assert wg.execute("print(shout(), end='')", callbacks=callbacks).stdout == "ADA\n"


def test_what_is_not_a_function_is_refused_before_sending(wg):
    with pytest.raises(TypeError, match="search is not a function"):
        wg.execute("pass", callbacks={"search": "yes"})
