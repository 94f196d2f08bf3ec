"""What a reply says beyond the output: `result`, `completed`, `error` and `vars`."""

import time

import pytest
from support.services import timed_out


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("6 * 7", "42"),
        ("x = 'é'\n[x, {1: None}]", "['é', {1: None}]"),
        ("import fractions; fractions.Fraction(1, 3)", "Fraction(1, 3)"),
        ("None", None),
        ("x = 1", None),
        ("if True:\n    1", None),
        ("", None),
    ],
)
def test_result_is_the_repr_of_a_final_expression(service, code, result):
    reply = service.execute(code)
    assert (reply.status, reply.stdout, reply.result) == ("ok", "", result)


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("print('noise'); return 'shown'", "shown"),
        ("1 / 0", None),
        ("os._exit(3)", None),
        ("time.sleep(20)", None),
    ],
)
def test_working_out_the_result_changes_nothing(service, body, result):
    reply = service.execute(f"import os, time\nclass A:\n    def __repr__(self): {body}\nA()")
    assert (reply.status, reply.exit_code, reply.stdout, reply.stderr) == ("ok", 0, "", "")
    assert reply.result == result


@pytest.mark.parametrize(
    ("code", "status", "exit_code", "completed"),
    [
        ("pass", "ok", 0, True),
        ("import sys\nsys.exit(0)\nassert False", "ok", 0, False),
        ("import sys\ndef solve(): sys.exit(0)\nsolve()", "ok", 0, False),
        ("import os\nos._exit(0)\nassert False", "ok", 0, False),
        ("import sys\nif __name__ == '__main__':\n    sys.exit(0)", "ok", 0, True),
        ("raise SystemExit(3)\npass", "error", 3, False),
        ("1 / 0\npass", "error", 1, False),
        ("import signal\nsignal.raise_signal(15)\npass", "killed", -15, False),
    ],
)
def test_status_and_completed_say_how_it_ended(service, code, status, exit_code, completed):
    reply = service.execute(code)
    assert (reply.status, reply.exit_code, reply.completed) == (status, exit_code, completed)
    assert reply.usage["cpu_ms"] >= 0


def test_error_holds_what_python_printed(service):
    reply = service.execute("def f(): raise ValueError('no good')\nf()")
    assert reply.error == {"type": "ValueError", "message": "no good", "traceback": reply.stderr}


def test_run_ms_covers_the_time_that_the_code_took(service):
    """The service has seen the run start by the time that it passes on a callback."""
    timings = service.execute("wait()", callbacks={"wait": lambda: time.sleep(0.1)}).timings
    assert 100 < timings["run_ms"] < timings["total_ms"]


def test_inputs_are_globals(service):
    inputs = {"rows": [1, 2.5, None], "name": {"é": True}, "big": 2**70}
    assert service.execute("rows, name, big", inputs=inputs).result == repr((*inputs.values(),))


def test_final_var_keeps_the_last_value_and_the_code_goes_on(service):
    code = "import numpy\nFINAL_VAR('a', 1); FINAL_VAR('a', numpy.arange(2)); FINAL_VAR('b', 'é')"
    reply = service.execute(code + "\nprint('on')")
    assert (reply.vars, reply.stdout) == ({"a": [0, 1], "b": "é"}, "on\n")


def test_final_var_survives_a_timeout(service):
    code = "FINAL_VAR('n', 1); import time; time.sleep(20)"
    reply = timed_out(lambda s: service.execute(code, timeout_s=s), lambda reply: reply.vars)
    assert (reply.status, reply.vars) == ("timeout", {"n": 1})


@pytest.mark.parametrize(
    ("arguments", "error"),
    [("'a', object()", "TypeError"), ("1, 1", "TypeError"), ("'a', float('nan')", "ValueError")],
)
def test_final_var_refuses_what_is_not_json(service, arguments, error):
    reply = service.execute(f"FINAL_VAR({arguments})")
    assert (reply.error["type"], reply.vars) == (error, {})


@pytest.mark.parametrize("junk", [b"\xff" * 64, b"\0\0\0\2\0\0\0\0[]", b"\0\0\1\0\0\0\0\0{"])
def test_junk_on_the_channel_harms_no_other_run(service, junk):
    code = f"import os; print('kept'); os.write(63, {junk!r})"
    reply = timed_out(
        lambda seconds: service.execute(code, timeout_s=max(seconds, 2)),
        lambda reply: reply.status != "timeout" or "\n" in reply.stdout,
    )
    assert reply.stdout == "kept\n"
    assert reply.status != "fault"
    assert service.execute("6 * 7").result == "42"
