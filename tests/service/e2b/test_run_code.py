"""`run_code` and contexts, through E2B's own code interpreter and an agent that uses it."""

import shlex
import sys
from base64 import b64decode

import e2b
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox
from smolagents import CodeAgent
from support.manual import example, shell
from support.models import Scripted

pytestmark = pytest.mark.xdist_group("e2b")


def test_code_gives_its_output_value_and_error(sandbox):
    ran = sandbox.run_code("import sys; print('é'); print('e', file=sys.stderr); x = 6\nx * 7")
    assert ("".join(ran.logs.stdout), "".join(ran.logs.stderr)) == ("é\n", "e\n")
    assert (ran.text, ran.error, ran.execution_count) == ("42", None, 1)
    failed = sandbox.run_code("x / 0")
    assert (failed.error.name, failed.results, failed.execution_count) == (
        "ZeroDivisionError",
        [],
        2,
    )
    assert "x / 0" in failed.error.traceback
    assert failed.logs.stderr == []
    assert sandbox.run_code("sys.exit(3)").error.name == "SystemExit"
    assert sandbox.run_code("f'{_}!'").text == "42!"


def test_code_commands_and_files_share_the_home_directory(sandbox):
    sandbox.files.write("/home/user/mine.py", "VALUE = 7")
    sandbox.run_code("import mine; open('out', 'w').write(str(mine.VALUE))")
    assert sandbox.commands.run("cat out").stdout == sandbox.files.read("out") == "7"
    assert "".join(sandbox.run_code("cat out", language="bash").logs.stdout) == "7"


def test_a_calls_variables_are_set_for_that_call_alone():
    sandbox, read = Sandbox.create("base", envs={"A": "1"}), "import os; os.getenv('A')"
    assert sandbox.run_code(read, envs={"A": "é'\n", "B": "3"}).text == "é'\\n"
    assert sandbox.commands.run("echo $A$B").stdout == "1\n"
    assert sandbox.run_code(read).text == "1"


@pytest.mark.slow
def test_tables_and_charts_are_rich_results():
    sandbox = Sandbox.create()
    assert sandbox.run_code("import sys; 'pandas' in sys.modules").text == "True"
    [shown, table] = sandbox.run_code("import pandas; display(1); pandas.DataFrame([1])").results
    assert (shown.text, shown.is_main_result, table.is_main_result) == ("1", False, True)
    assert "<table" in table.html
    [chart] = sandbox.run_code("import matplotlib.pyplot as p; p.plot([1, 2]); p.show()").results
    assert b64decode(chart.png).startswith(b"\x89PNG")


def test_each_context_has_its_own_variables_and_directory(sandbox):
    other = sandbox.create_code_context(cwd="/tmp/other")
    state = "__import__('os').getcwd(), globals().get('x')"
    sandbox.run_code("x = 2", context=other)
    assert sandbox.run_code(state).text == "('/home/user', None)"
    sandbox.run_code("x = 1")
    assert sandbox.run_code(state, context=other).text == "('/tmp/other', 2)"
    sandbox.restart_code_context(other)
    assert sandbox.run_code(state, context=other).text == "('/tmp/other', None)"
    assert [each.id for each in sandbox.list_code_contexts()] == ["default", other.id]
    sandbox.remove_code_context(other)
    assert sandbox.run_code(state).text == "('/home/user', 1)"
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=other)


def test_what_one_context_loses_costs_no_other_anything(sandbox):
    first, second = sandbox.create_code_context(), sandbox.create_code_context()
    sandbox.run_code("x = 0")
    sandbox.run_code("x = 1; unpicklable = (n for n in [1])", context=first)
    sandbox.run_code("y = 2\n%reset -f\nx = 2", context=second)
    sandbox.pause()
    woken = sandbox.connect().run_code("x, __import__('os').getcwd()")
    assert woken.text == "(0, '/home/user')"
    assert "unpicklable was not kept" in "".join(woken.logs.stderr)
    assert [sandbox.run_code("x", context=each).text for each in (first, second)] == ["1", "2"]


def test_a_line_is_not_cut_between_events(sandbox):
    assert sandbox.run_code("print('a', 1, flush=True, end=' '); print(2)").logs.stdout == [
        "a 1 2\n"
    ]


def test_long_output_comes_whole(sandbox):
    logs = sandbox.run_code("print('x' * 3_000_000)").logs
    assert (len("".join(logs.stdout)), logs.stderr) == (3_000_001, [])


def test_code_is_interrupted_at_the_callers_timeout(sandbox):
    sandbox.run_code("import time")
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("time.sleep(50); open('late', 'w')", timeout=0.3)
    assert sandbox.run_code("import os; os.path.exists('late')").text == "False"


def test_the_loss_of_the_interpreter_is_told_and_the_files_are_kept(sandbox):
    lost = sandbox.run_code("import os; open('a', 'w').close(); os.kill(os.getpid(), 9)")
    assert lost.error
    assert "variables are lost" in "".join(lost.logs.stderr)
    assert sandbox.run_code("import os; os.path.exists('a')").text == "True"


async def test_the_async_interpreter_streams_output_while_the_code_runs():
    async with await AsyncSandbox.create("base") as sandbox:
        code = "import os, time\nprint('ready', flush=True)\n"
        code += "while not os.path.exists('go'): time.sleep(0.01)\n7"
        ran = await sandbox.run_code(code, on_stdout=lambda _: sandbox.files.write("go", ""))
        assert ran.text == "7"


@pytest.mark.slow
def test_smolagents_reaches_a_final_answer(service):
    model = Scripted("x = 6\nprint('x is', x)", "x / 0", "final_answer(x * 7)")
    with CodeAgent(tools=[], model=model, executor_type="e2b", verbosity_level=-1) as agent:
        assert agent.run("What is six times seven?") == 42
    assert "x is 6" in model.seen[0]
    assert "ZeroDivisionError" in model.seen[1]
    assert service.http.get("/workspaces").json() == []


@pytest.mark.slow
def test_the_guides_settings_and_example_are_all_that_the_sdk_needs(service, tmp_path, monkeypatch):
    for name in ("API_URL", "SANDBOX_URL", "API_KEY"):  # E2B_DOMAIN stays, as a guard
        monkeypatch.delenv(f"E2B_{name}")
    code = example("e2b-sandbox")
    shell(example("e2b-settings") + shlex.join([sys.executable, "-c", code]), tmp_path, service)
