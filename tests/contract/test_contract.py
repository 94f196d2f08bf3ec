"""What every rung promises, by capability. Code for all rungs keeps to the plainest Python."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.rungs import declared, state_of, with_capabilities
from warmgraph.client import Result

on_every_rung = with_capabilities()
SPIN = "print('step 1')\nwhile True:\n    pass"


@on_every_rung
def test_the_probe_shows_all_that_is_declared(rung):
    offers = {iri.rpartition(":")[2] for iri in state_of(rung.service, rung.name)["offers"].split()}
    assert offers == declared()[rung.name] - rung.not_here


@on_every_rung
def test_output_result_inputs_and_vars_come_back(rung):
    code = "print('grüß', n)\nFINAL_VAR('twice', [n * 2])\nn + 1"
    result = rung.execute(code, inputs={"n": 20})
    assert (result.status, result.exit_code, result.completed) == ("ok", 0, True)
    assert (result.stdout, result.stderr) == ("grüß 20\n", "")
    assert (result.result, result.vars, result.error) == ("21", {"twice": [40]}, None)
    assert set(result.usage) == {"cpu_ms", "peak_memory_bytes"}


@on_every_rung
def test_an_exception_keeps_the_output_before_it(rung):
    result = rung.execute("print('before')\nprint(1 // n)", inputs={"n": 0})
    assert (result.status, result.exit_code, result.completed) == ("error", 1, False)
    assert (result.stdout, result.error["type"]) == ("before\n", "ZeroDivisionError")
    assert 'main.py", line 2' in result.stderr


@on_every_rung
def test_a_timeout_keeps_the_output_and_the_next_run_works(rung):
    for timeout_s in (0.5, 2, 8):  # a busy or emulated guest may not get to its first line
        if "\n" in (result := rung.execute(SPIN, timeout_s=timeout_s)).stdout:
            break
    assert (result.status, result.stdout, result.completed) == ("timeout", "step 1\n", False)
    assert rung.output("print(1)") == "1\n"


@on_every_rung
def test_cpu_time_is_limited(rung):
    result = rung.execute(SPIN, cpu_limit_s=0.3, timeout_s=50)
    assert (result.status, result.error["type"]) == ("timeout", "CpuLimit")


@on_every_rung
def test_memory_is_limited(rung):
    code = "kept = []\nfor i in range(40):\n    kept.append('x' * (8000000 + i))"
    assert rung.execute(code, memory_mb=64).status == "memory"


@on_every_rung
def test_output_past_the_cap_is_cut(rung):
    result = rung.execute("for i in range(200):\n    print('y' * 999)")
    assert (result.status, result.truncated, len(result.stdout)) == ("ok", True, rung.output_bytes)


@on_every_rung
def test_runs_at_once_each_get_their_own_answer(rung):
    with ThreadPoolExecutor(8) as pool:
        outputs = pool.map(lambda n: rung.output("print(n)", inputs={"n": n}), range(24))
    assert list(outputs) == [f"{n}\n" for n in range(24)]


@on_every_rung
def test_output_streams_while_the_code_runs_and_a_cancel_ends_it(rung):
    with rung.stream(SPIN, timeout_s=50) as events:
        said = ""
        while said != "step 1\n":
            said += next(events).text
        events.cancel()
        (result,) = (event for event in events if isinstance(event, Result))
    assert (result.status, result.error["type"], result.stdout) == ("killed", "Cancelled", said)


@with_capabilities("HostCallbacks")
def test_a_callback_is_made_once_and_gives_its_answer(rung):
    calls = []

    def tool(*args, **kwargs):
        calls.append((args, kwargs))
        return {"n": 7}

    result = rung.execute("print(tool(1, k='v')['n'])\nprint(1 // 0)", callbacks={"tool": tool})
    assert (result.stdout, result.error["type"]) == ("7\n", "ZeroDivisionError")
    assert calls == [((1,), {"k": "v"})]


@with_capabilities("HostCallbacks", "FullLanguage")
def test_a_callbacks_exception_is_caught_and_async_ones_are_awaited(rung):
    async def later(n):
        return {1: "one"}[n]

    code = (
        "try:\n    print(await later(1))\n    await later(2)\nexcept KeyError as e:\n    print(e)"
    )
    assert rung.output(code, callbacks={"later": later}) == "one\n'2'\n"


@with_capabilities("FullLanguage")
def test_nothing_that_one_run_changes_is_seen_by_the_next(rung):
    look = (
        "import builtins, json, os\nprint(hasattr(builtins, 'x'), json.loads is None, os.listdir())"
    )
    change = "\nbuiltins.x = json.loads = None; open('left', 'w').close()"
    assert {rung.output(look + change) for _ in range(4)} == {"False False ['main.py']\n"}


@with_capabilities("FullLanguage")
def test_each_run_has_fresh_randomness(rung):
    assert len({rung.output("import random; print(random.random())") for _ in range(5)}) == 5


@with_capabilities("FullLanguage")
def test_exit_codes_stderr_and_exit_handlers(rung):
    code = (
        "import atexit, sys\natexit.register(print, 'bye')\nprint('!', file=sys.stderr)\nexit(3)\n1"
    )
    result = rung.execute(code)
    assert (result.exit_code, result.completed) == (3, False)
    assert (result.stdout, result.stderr) == ("bye\n", "!\n")


@with_capabilities("FullLanguage")
def test_a_timeout_ends_a_sleep(rung):
    assert rung.execute("import time; time.sleep(50)", timeout_s=0.3).status == "timeout"


@with_capabilities("FileSystem")
def test_stdin_env_and_files_go_in_and_files_come_out(rung):
    code = "import helper, os\nopen('out', 'w').write(input() + os.environ['A'] + helper.B)"
    fields = {"stdin": "in\n", "env": {"A": "a"}, "files": {"helper.py": "B = 'b'"}}
    assert rung.execute(code, fetch=["out"], **fields).files == {"out": b"inab"}


@with_capabilities("Threads")
def test_threads_run(rung):
    assert rung.output("import threading; threading.Thread(target=print).start()") == "\n"


@with_capabilities("Subprocesses")
def test_subprocesses_run(rung):
    assert rung.output("import subprocess; subprocess.run(['echo', 'hi'])") == "hi\n"


@with_capabilities("ThirdPartyLibraries")
def test_compiled_libraries_import(rung):
    assert rung.output("import numpy; print(numpy.arange(4).sum())") == "6\n"


@with_capabilities("NativeRuntime")
def test_a_snapshots_setup_is_there(rung):
    snapshot = rung.service.client.create_snapshot(setup="RATE = 19")["id"]
    assert rung.output("print(RATE)", snapshot=snapshot) == "19\n"


@with_capabilities("Confined", "FullLanguage")
def test_the_hosts_files_and_environment_are_out_of_reach(rung):
    token = rung.service.state_dir / "token"
    code = """
import os
for mode in "ra":
    try:
        open(path, mode)
    except OSError:
        print("denied")
print("SERVICE_SECRET" in os.environ)
"""
    assert rung.output(code, inputs={"path": str(token)}) == "denied\ndenied\nFalse\n"


@with_capabilities("Confined", "FullLanguage")
def test_no_connection_is_made(rung):
    # By way of asyncio, since code that imports socket is kept off a rung that lacks it.
    code = "import asyncio; asyncio.base_events.socket.create_connection(('127.0.0.1', port), 2)"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = rung.execute(code, inputs={"port": listener.getsockname()[1]})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert (result.status, result.error["type"]) in {
        ("error", kind)
        for kind in ("ConnectionRefusedError", "PermissionError", "OSError", "gaierror")
    }


@with_capabilities("NativeRuntime")
def test_a_program_in_another_language_runs(rung):
    result = rung.execute("read n; echo $((n * 2)); exit 3", language="bash", stdin="21\n")
    assert (result.stdout, result.exit_code) == ("42\n", 3)


@with_capabilities("Workspaces")
def test_a_workspace_keeps_its_state(rung):
    with rung.service.client.workspace(**rung.place) as workspace:
        workspace.execute("x = 1")
        assert workspace.execute("x").result == "1"


@with_capabilities("Workspaces")
def test_a_workspace_wakes_whole_and_keeps_its_files_through_a_crash(rung):
    with rung.service.client.workspace(**rung.place) as workspace:
        workspace.execute("x = 1; open('notes', 'w').write('kept')\ndef f(): return x")
        workspace.pause()
        assert workspace.execute("x += 1; f()").result == "2"
        assert workspace.execute("import os; os._exit(1)").state_lost
        assert workspace.execute("open('notes').read()").result == "'kept'"


@with_capabilities("Commands")
def test_a_command_works_on_a_workspaces_files_and_has_a_deadline(rung):
    with rung.service.client.workspace(**rung.place) as workspace:
        workspace.upload("in", "file ")
        result = workspace.run("cat in - | tee out; exit 3", stdin="input")
        assert (result.exit_code, result.stdout) == (3, "file input")
        assert workspace.download("out") == b"file input"
        assert workspace.run("sleep 50 & wait", timeout_s=0.2).status == "timeout"


@with_capabilities("Branching")
def test_a_branch_changes_alone(rung):
    with rung.service.client.workspace(**rung.place) as workspace:
        workspace.execute("x = [0]")
        with workspace.branch(1) as (branch,):
            assert branch.execute("x.append(1); x").result == "[0, 1]"
        assert workspace.execute("x").result == "[0]"
