"""A real `CodeAgent` on a real workspace. A script stands in for the model."""

import dataclasses
import datetime as dt
import gc
import re
import runpy
import subprocess
import sys
import threading
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
import smolagents
from PIL import Image
from smolagents import AgentImage, CodeAgent, FinalAnswerTool, Tool
from support.manual import example
from support.models import Scripted
from support.services import clean_environment, timed_out, wait_for
from warmgraph.client import Refused, Unreachable
from warmgraph.client.smolagents import WarmgraphExecutor
from warmgraph.client.smolagents.values import decode, encode


def tool(name, function):
    class Given(Tool):
        description, output_type, skip_forward_signature_validation = "A tool.", "any", True
        forward = staticmethod(function)

    Given.name, Given.inputs = name, {"value": {"type": "any", "description": "Anything."}}
    return Given()


@pytest.fixture
def agent(wg):
    made = []

    def make(*steps, tools=(), options=None, **more):
        more.setdefault("executor", WarmgraphExecutor(wg, **options or {}))
        made.append(CodeAgent(list(tools), Scripted(*steps), verbosity_level=-1, **more))
        return made[-1]

    yield make
    for each in made:
        each.cleanup()


def open_ids(wg):
    return {each["id"] for each in wg.workspaces()}


def test_example_of_the_page_runs(service, monkeypatch, capsys, tmp_path):
    model = Scripted("total = sum(price(k) * n for k, n in order.items())", "final_answer(total)")
    monkeypatch.setattr(smolagents, "InferenceClientModel", lambda: model)
    monkeypatch.setenv("WARMGRAPH_STATE_DIR", str(service.state_dir))
    before = open_ids(service.client)
    (tmp_path / "example.py").write_text(example("smolagents-agent"))
    runpy.run_path(str(tmp_path / "example.py"))
    assert capsys.readouterr().out.splitlines()[-1] == "150"
    assert open_ids(service.client) <= before


def test_state_lasts_between_steps_and_runs(agent):
    first = "import math\ndef twice(n): return 2 * n\nprint(__name__)\n'a\\nb'"
    counter = agent(first, "final_answer(twice(n))", "final_answer(answer=math.sqrt(twice(n)))")
    assert counter.run("", additional_args={"n": 4}) == 8
    assert counter.model.seen[0].endswith("__main__\nLast output from code snippet:\na\nb")
    assert counter.run("", additional_args={"n": 18}) == 6


@pytest.mark.parametrize("handler", ["except Exception:", "except:", "except BaseException:"])
def test_final_answer_stops_the_step_inside_a_handler(agent, handler):
    define = f"def finish():\n try:\n  final_answer(1)\n {handler}\n  went.append('handler')"
    stopper = agent(f"went = []\n{define}", "finish()\nwent.append('on')", "final_answer(went)")
    assert (stopper.run(""), stopper.run("")) == (1, [])


def test_swallowed_answer_stands_and_no_tool_runs_after_it(agent):
    calls = []
    code = "import contextlib\nwith contextlib.suppress(BaseException): final_answer(1)\nnote(2)"
    assert (agent(code, tools=[tool("note", calls.append)]).run(""), calls) == (1, [])


def test_own_final_answer_tool_can_refuse_and_rewrite(agent):
    class Checked(FinalAnswerTool):
        def forward(self, answer):
            if answer < 0:
                raise ValueError("too low")
            return Fraction(answer, 100)

    checked = agent("final_answer(-1)", "final_answer(50)", tools=[Checked()])
    assert checked.run("") == Fraction(1, 2)
    assert "ValueError: too low" in checked.model.seen[0]


def test_failed_step_shows_its_output_and_only_its_own_frames(agent):
    steps = "def look(): return price('nut')", "print('before')\nlook()", "1 +", "exit(3)"
    caught = "try: price('nut')\nexcept KeyError as e: final_answer(e.args)"
    failing = agent(*steps, caught, tools=[tool("price", lambda item: {}[item])])
    assert failing.run("") == ("nut",)
    _, raised, syntax, exited = failing.model.seen
    assert "before\n" in raised and "KeyError: 'nut'" in raised and "return price('nut')" in raised
    assert re.findall(r'File "(.*)", line (\d)', raised) == [("<step 2>", "2"), ("<step 1>", "1")]
    assert "SyntaxError" in syntax and "before" not in syntax
    assert "SystemExit: 3" in exited


def test_tools_take_any_name_and_number_and_survive_assignment(agent):
    names = ["größe", "__hidden", "open", "ﬁnd", *(f"tool_{n}" for n in range(101))]
    tools = [tool(name, lambda _, name=name: name) for name in names]
    code = f"final_answer([f(0) for f in ({', '.join(names)})])"
    assert agent("größe = None", code, tools=tools).run("") == names


def test_managed_agent_is_a_tool_and_needs_its_own_executor(agent):
    helper = agent("final_answer(max(pair))", name="helper", description="Helps.")
    ask = "final_answer(helper(task='pick', additional_args={'pair': (3, 77)}))"
    boss = agent(ask, ask, "final_answer(0)", managed_agents=[helper])
    assert boss.run("").endswith("77")
    helper.cleanup()
    helper.python_executor = boss.python_executor
    assert boss.run("") == 0
    assert "Give each agent one of its own" in boss.model.seen[-1]


def there_and_back(agent, value):
    """As a variable, a tool's argument, its result and the final answer."""
    echo = agent("final_answer(echo([value]))", tools=[tool("echo", lambda value: value)])
    return echo.run("", additional_args={"value": value})[0]


def test_standard_values_cross_unchanged(agent):
    berlin = dt.datetime(2024, 7, 1, 12, tzinfo=ZoneInfo("Europe/Berlin"))
    values = [(1, [2]), {3}, frozenset([4]), b"\xff", {(1, 2): None}, ["tuple", 1], "\udc80é", 1j]
    values += [float("nan"), Decimal("1.10"), Fraction(1, 3), UUID(int=5), True, 2**100, {}]
    values += [berlin, berlin.date(), dt.time(1, 2), dt.timedelta(-1, 2, 3)]
    assert repr(there_and_back(agent, values)) == repr(values)


def test_arrays_frames_and_images_cross(agent):
    days = pd.date_range("2024-01-01", periods=2, tz="Europe/Berlin")
    columns = {"n": [1, 2], "s": ["a", None], "c": pd.cut([1, 5], 2), "t": days, 7: [(1,), {2}]}
    columns |= {"i": pd.array([1, None], "Int64"), "p": pd.period_range("2024-01", periods=2)}
    frame = pd.DataFrame(columns).set_axis(pd.MultiIndex.from_tuples([("a", 1), ("a", 1)]))
    array, image = np.arange(6, dtype="f4").reshape(2, 3).T, Image.new("RGB", (3, 2), "red")
    sent = frame, frame["s"], frame[:0], array, AgentImage(image), image.convert("P")
    *tables, same_array, same_image, painted = there_and_back(agent, sent)
    pd.testing.assert_frame_equal(tables[0], frame)
    pd.testing.assert_series_equal(tables[1], frame["s"])
    assert tables[2].shape == (0, 7)
    np.testing.assert_array_equal(same_array, array, strict=True)
    assert same_image == painted == image


def test_value_larger_than_a_callback_crosses_and_threads_share_the_tools(agent):
    code = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "texts = ['\"' * 2_500_000, 'b' * 2_500_000]\n"
        "final_answer(list(ThreadPoolExecutor().map(echo, texts)) == texts)"
    )
    assert agent(code, tools=[tool("echo", lambda value: value)]).run("") is True


def test_value_that_cannot_cross_is_an_error_or_a_repr(agent):
    odd = agent("give(len)", "final_answer([give(0), len])", tools=[tool("give", lambda _: int)])
    assert odd.run("") == ["<class 'int'>", "<built-in function len>"]
    assert "TypeError: a value of type builtin_function_or_method cannot" in odd.model.seen[0]
    with pytest.raises(TypeError, match="variable 'lock' cannot be sent"):
        odd.run("", additional_args={"lock": threading.Lock()})


def test_classes_that_the_other_side_lacks_become_plain_data():
    point, loop = dataclasses.make_dataclass("Point", ["x"])(np.int64(1)), []
    values = [point, Path("a/b"), range(2), {"k": 1}.keys()]
    assert repr(decode(encode(values))) == "[{'x': 1}, 'a/b', [0, 1], ['k']]"
    loop.append(loop)
    assert encode(loop, or_repr=True) == "[[...]]"


def test_last_value_that_cannot_be_shown_does_not_fail_its_step(agent):
    made = agent("class Shy:\n    __str__ = None\nShy()", "final_answer(1)")
    assert made.run("Go.") == 1
    assert "Shy object at" in made.model.seen[0] and "Error" not in made.model.seen[0]


def test_missing_library_gives_a_repr_or_says_so(agent):
    code = "import sys; sys.modules['numpy'] = None; final_answer(0)"
    bare = agent(code, "pass", "final_answer(give(0))", tools=[tool("give", lambda _: np.ones(1))])
    bare.run("")
    assert bare.run("", additional_args={"ones": np.ones(1)}) == "array([1.])"
    assert "The variable ones could not be set" in bare.model.seen[-1]


@pytest.mark.parametrize(
    "node",
    [
        ["array", ["tuple", 1], "<i8", ["objects", ["tuple", 1], ["list", None]]],
        ["decimal", "1e999999999"],
        ["fraction", "1e9999", None],
        ["array", ["tuple", 10**12, -1], "<f8", ["bytes", ""]],
        ["objects", ["tuple", 1000, 0], ["array", ["tuple", 1000, 0], "<f8", ["bytes", ""]]],
        ["pickle", "gAQu"],
        ["array", ["tuple", 1], "|O", ["bytes", "AAAAAAAAAAA="]],
        ["array", ["tuple", 10**12, 0], "<f8", ["bytes", ""]],
        ["image", "RGB", 50_000, 50_000, ["bytes", "AAAA"]],
        ["datetime", "2024-01-01T00:00+00:00", "../zone"],
    ],
    ids=lambda node: node[0],
)
def test_malformed_value_is_refused(node):
    with pytest.raises(ValueError):
        decode(node)


def test_slow_tool_times_the_step_out_and_the_state_is_kept(agent):
    steps = "x = 1\nprint('before')\nwait(0)", "final_answer(globals().get('x'))"

    def lift_the_timeout(_, agent):
        agent.python_executor._timeout_s = 60

    def run(timeout_s):
        called, done = threading.Event(), threading.Event()
        tools = [tool("wait", lambda _: called.set() or done.wait(30))]
        options = {"timeout_s": timeout_s}
        slow = agent(*steps, tools=tools, options=options, step_callbacks=[lift_the_timeout])
        answer = slow.run("")
        done.set()
        return called.is_set() and (answer, slow.model.seen[0], f"more than {timeout_s} s")

    answer, told, limit = timed_out(run, bool)
    assert answer == 1
    for words in ("before\n", '"<step 1>", line 3', limit, "in tools counts"):
        assert words in told


@pytest.mark.parametrize(
    ("code", "cause"), [("import os; os._exit(7)", "code 7"), ("b'x' * 2**28", "MemoryLimit")]
)
def test_model_is_told_of_lost_state_and_goes_on(agent, code, cause):
    after = "final_answer(('x' in globals(), given, open('note').read()))"
    first = f"x = 1\nwith open('note', 'w') as note: note.write('kept')\n{code}"
    lossy = agent(first, after, options={"memory_mb": 100})
    assert lossy.run("", additional_args={"given": 5}) == (False, 5, "kept")
    assert cause in lossy.model.seen[0] and "earlier steps are gone" in lossy.model.seen[0]


def test_step_after_its_workspace_ended_runs_in_a_new_one(agent):
    steps = "x = 1", "print('x' in globals(), given)", "final_answer(0)"
    ended = agent(*steps, step_callbacks=[lambda _, agent: agent.python_executor.workspace.close()])
    assert ended.run("", additional_args={"given": 5}) == 0
    assert re.search(r"This step ran in a new one.*\nFalse 5\n", ended.model.seen[1])


def test_steps_go_on_after_a_pause_and_the_model_is_told_what_was_dropped(agent):
    first = "x = 2; pending = (n for n in [1])\ndef total(): return double(x) + given"
    paused = agent(
        first,
        "print(total())",
        "final_answer(total())",
        tools=[tool("double", lambda value: 2 * value)],
        step_callbacks=[lambda _, agent: agent.python_executor.workspace.pause()],
    )
    assert paused.run("", additional_args={"given": 5}) == 9
    assert "was paused, and lost: pending.\n9\n" in paused.model.seen[1]


def test_variable_is_set_once_a_run_and_not_at_each_step(agent):
    adding = agent("items.append(2)", "final_answer(items)", "final_answer(items)")
    assert (adding.run("", additional_args={"items": [1]}), adding.run("")) == ([1, 2], [1])


def test_long_logs_lose_their_middle_and_small_data_is_itself(wg):
    with WarmgraphExecutor(wg, max_print_outputs_length=100) as executor:
        step = executor("print('start', 'x' * 9999, 'end')\n(1, {2})")
        assert re.fullmatch(r"start x+\n.*truncated.*\nx+ end\n", step.logs)
        assert (step.output, step.is_final_answer) == ((1, {2}), False)
        assert "the rest was dropped" in executor("print('x' * 5_000_000)").logs


def test_workspace_opens_late_takes_options_and_ends(service, wg):
    before = open_ids(wg)
    with WarmgraphExecutor(url=service.url, token=service.token, env={"A": "b"}) as executor:
        assert open_ids(wg) <= before
        executor.workspace.upload("note", "a")
        assert executor("import os; open('note').read() + os.environ['A']").output == "ab"
    assert open_ids(wg) <= before
    forgotten = executor.workspace.id
    del executor
    gc.collect()
    wait_for(lambda: forgotten not in open_ids(wg), "the workspace to end")


def test_wrong_settings_reach_the_caller_and_not_the_model(agent, dead_url):
    with pytest.raises(Refused, match="strikt"):
        agent(options={"policy": "strikt"}).run("")
    with pytest.raises(Unreachable):
        agent(executor=WarmgraphExecutor(url=dead_url)).run("")
    with pytest.raises(ValueError, match="at most 600"):
        WarmgraphExecutor(timeout_s=601)


def python(code, service):
    env = clean_environment(WARMGRAPH_STATE_DIR=service.state_dir)
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


def test_workspace_ends_with_the_program(service):
    code = (
        "from warmgraph.client.smolagents import *; print((e := WarmgraphExecutor()).workspace.id)"
    )
    done = python(code, service)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.strip() not in open_ids(service.client)


def test_only_the_executor_needs_smolagents_and_it_says_so(service):
    code = "import sys; sys.modules['smolagents'] = None\nfrom warmgraph.client import *\n"
    done = python(f"{code}print('fine')\nimport warmgraph.client.smolagents", service)
    assert done.stdout == "fine\n"
    assert done.stderr.endswith("pip install '.[smolagents]'\n")


def test_a_step_can_use_commands_and_magics_on_files_that_were_put_in(agent):
    steps = "%%bash\ntr a-z A-Z <in >out", "lines = !cat out\nfinal_answer(lines)"
    shouting = agent(*steps)
    shouting.python_executor.workspace.upload("in", "a\nb")
    assert shouting.run("") == ["A", "B"]
    assert shouting.python_executor.workspace.download("out") == b"A\nB"


@pytest.mark.slow
def test_tables_reach_the_logs_and_pictures_the_model(agent, wg):
    executor = WarmgraphExecutor(wg)
    shows = """import pandas as pd, matplotlib.pyplot as plt
display(pd.DataFrame({'price': [40]}))
plt.figure(figsize=(2, 1)); plt.plot([1]); plt.show()"""
    options = {"executor": executor, "step_callbacks": [executor.attach_pictures]}
    drawing = agent(shows, "final_answer(1)", **options)
    drawing.run("")
    first, last = drawing.memory.steps[-2:]
    assert "price\n0     40" in first.observations and "200 by 100" in first.observations
    assert [each.size for each in first.observations_images] == [(200, 100)]
    assert not last.observations_images
