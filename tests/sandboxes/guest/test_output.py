"""Output keeps its order, comes promptly and survives, whether or not a flood is buffered."""

import subprocess
import sys

import pytest
from support.differential import in_python, in_service
from support.jails import CONTAINER, JAILS, in_modes
from support.services import timed_out

LINES = 5000
FLOOD = f"for i in range({LINES}): print(i)\n"
FLOODED = "".join(f"{i}\n" for i in range(LINES))
# It goes on until its output is being buffered, and then leaves a mark in the buffer.
UNTIL_BUFFERED = """import os, sys
for i in range(10**5):
    print(end=".")
    if not sys.stdout.write_through:
        break
else:
    sys.exit("never buffered")
print("held")
"""
MODES = [*JAILS[::2], CONTAINER]
everywhere = in_modes(MODES, quick=[])


@everywhere
@pytest.mark.parametrize(
    "other_writer",
    [
        "os.write(1, b'other\\n')",
        "write(1, b'other\\n')",
        "os.system('echo other')",
        "import subprocess; subprocess.run(['echo', 'other'])",
        "os.waitpid(os.posix_spawn('/bin/echo', ['echo', 'other'], {}), 0)",
        "if not os.fork(): print('other'); os._exit(0)\nos.wait()",
        "import multiprocessing as m\nwith m.Pool(1) as pool: pool.apply(print, ['other'])",
    ],
)
def test_buffered_output_comes_before_another_writers(jailed, other_writer):
    code = f"from os import write\n{UNTIL_BUFFERED}{other_writer}\nprint('last')"
    result = jailed.execute(code)
    assert (result.stdout.lstrip("."), result.stderr) == ("held\nother\nlast\n", "")


@everywhere
@pytest.mark.parametrize(
    "ending",
    [
        "os._exit(3)",
        "os.abort()",
        "os.kill(os.getpid(), 9)",
        "os.execv('/bin/true', ['true'])",
        "1 / 0",
        "sys.stdout.close()",
        "sys.stdout = None",
        "os.close(1)",
    ],
)
def test_buffered_output_survives_an_ending(jailed, ending):
    assert jailed.execute(UNTIL_BUFFERED + ending).stdout.lstrip(".") == "held\n"


@everywhere
@pytest.mark.parametrize("ending", ["import ctypes; ctypes.string_at(0)", "sum(range(10**10))"])
def test_a_thousand_lines_survive_a_crash_or_a_timeout_in_c(jailed, ending):
    code = f"for i in range(1000): print(i)\nprint(end='.')\n{ending}"
    result = timed_out(
        lambda s: jailed.execute(code, timeout_s=s if "sum" in ending else 30),
        lambda result: result.stdout.endswith("."),
    )
    assert not result.ok and result.stdout.endswith("998\n999\n.")


@everywhere
@pytest.mark.parametrize("then", ["import time; time.sleep(50)", "for _ in range(10**9): pass"])
def test_the_end_of_a_flood_is_streamed_while_the_program_goes_on(jailed, then):
    seen = ""
    with jailed.service.client.stream(UNTIL_BUFFERED + then, timeout_s=20) as events:
        while not seen.endswith("held\n"):
            seen += next(events).text
        events.cancel()
        assert list(events)[-1].error["type"] == "Cancelled"


@in_modes(MODES)
def test_a_workspace_gives_each_call_its_own_flood_and_can_then_branch(jailed, mode):
    with jailed.service.client.workspace() as workspace:
        assert workspace.execute(UNTIL_BUFFERED).stdout.lstrip(".") == "held\n"
        after = "print(sys.stdout.write_through, type(os.write).__name__)"
        assert workspace.execute(after).stdout == "True builtin_function_or_method\n"
        stopped = timed_out(
            lambda s: workspace.execute(f"{FLOOD}while True: pass", timeout_s=s),
            lambda result: result.stdout == FLOODED,
        )
        assert (stopped.stdout, stopped.state_lost) == (FLOODED, False)
        if mode != JAILS[-1]:  # Landlock alone has no branching
            with workspace.branch()[0] as branch:
                assert branch.execute(FLOOD).stdout == FLOODED


@in_modes(JAILS[:1], quick=[])
@pytest.mark.parametrize(
    "code",
    [
        "for i in range(50_000): print(i, i)",
        "import sys\nfor i in range(10_000): print(i, 'é', file=sys.stderr)",
        "import sys\nwrite = sys.stdout.buffer.write\nfor i in range(100_000): write(b'%d ' % i)",
        "print(*range(30_000))",
        f"import threading\ndef main():\n    {FLOOD}threading.Thread(target=main).start()",
        f"import threading\n{FLOOD}print(threading.enumerate()[1:])",
        f"import atexit\n@atexit.register\ndef last():\n    {FLOOD}",
        f"import io, sys\n{FLOOD}sys.stdout = io.TextIOWrapper(sys.stdout.detach())\n{FLOOD}",
        "import codecs, sys\nsys.stdout = codecs.getwriter('utf-8')(sys.stdout.detach())\nprint(1)",
        f"import os\n{FLOOD}os.write(99, b'')",
        f"import os, pickle\n{FLOOD}print(pickle.loads(pickle.dumps(os.system)).__name__)",
        f"import sys\ncalls = []\nsys.settrace(lambda *a: calls.append(a))\n{FLOOD}print(calls)",
        "import os, resource, threading\nthreading.stack_size(1 << 30)\n"
        f"resource.setrlimit(resource.RLIMIT_AS, (1 << 29, 1 << 29))\n{FLOOD}",
    ],
)
def test_a_flood_agrees_with_python(jailed, code):
    assert in_service(jailed, {"code": code}) == in_python({"code": code})


@in_modes(JAILS[:1], quick=[])
def test_the_streams_look_like_those_of_python_writing_to_pipes(jailed):
    code = """import sys
for each in (sys.stdout, sys.stderr):
    print(each, each.buffer, each.buffer.raw, type(each), type(each.buffer), each.errors)
    print(each.line_buffering, each.seekable(), each.isatty(), each.fileno())
print(sys.stdout is sys.__stdout__, sys.stderr is sys.__stderr__)
"""
    plain = subprocess.run(
        [sys.executable, "-c", code], env={"LANG": "C.UTF-8"}, capture_output=True, text=True
    )
    assert jailed.output(code) == plain.stdout


@in_modes(JAILS[:1], quick=[])
def test_signals_that_the_program_handles_cut_no_long_write_short(jailed):
    code = """import signal
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
print("x" * 3_000_000)
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    assert len(jailed.output(code)) == 3_000_001


@in_modes(JAILS[:1], quick=[])
def test_pythonunbuffered_is_honoured_in_a_flood(jailed):
    code = f"import ctypes\n{FLOOD}ctypes.string_at(0)"
    assert jailed.execute(code, env={"PYTHONUNBUFFERED": "1"}).stdout == FLOODED
