"""Whole evaluations with a scripted model, and what Inspect's own suite leaves out."""

import asyncio
import hashlib
import random
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import SandboxEnvironmentSpec, SandboxTimeoutError, SandboxUnavailableError
from warmgraph.client import Refused
from warmgraph.client.inspect_ai import WarmgraphConfig, WarmgraphSandboxEnvironment

MODEL = "mockllm/model"


@pytest.fixture
async def box():
    environments = await WarmgraphSandboxEnvironment.sample_init("test", None, {})
    yield environments["default"]
    await WarmgraphSandboxEnvironment.sample_cleanup("test", None, environments, False)


def evaluate(task, folder, *calls):
    """The log of a task whose model makes these tool calls, and repeats the last result."""

    def answer(messages, *_):
        made = sum(message.role == "tool" for message in messages)
        if made < len(calls):
            output = ModelOutput.for_tool_call(MODEL, *calls[made])
        else:
            output = ModelOutput.from_content(MODEL, messages[-1].text)
        output.usage = ModelUsage()  # or Inspect would download a tokenizer to count with
        return output

    model = get_model(MODEL, custom_outputs=answer, memoize=False)
    (log,) = eval(task, model=model, log_dir=str(folder), display="none", ctl_server=False)
    assert log.status == "success", log.error
    return log


def tool_results(sample):
    return [each.error or each.text.strip() for each in sample.messages if each.role == "tool"]


def test_inspect_finds_the_provider_by_its_entry_point(wg):
    workspace = wg.workspace()
    command = [sys.executable, "-m", "inspect_ai._cli.main", "sandbox", "cleanup", "warmgraph"]
    subprocess.run([*command, workspace.id], check=True)
    with pytest.raises(Refused):
        workspace.info()


def test_the_guides_task_is_solved_and_leaves_no_workspace(wg, tmp_path):
    before = wg.workspaces()
    log = evaluate(
        "guide.py",  # in the current directory, with a warmgraph.yaml that sets FROM
        tmp_path,
        ("bash", {"command": "echo $FROM"}),
        ("python", {"code": "print(sum(map(int, open('numbers.txt').read().split())))"}),
    )
    assert tool_results(log.samples[0]) == ["the file", "42"]
    assert log.results.scores[0].metrics["accuracy"].value == 1
    assert wg.workspaces() == before


def test_samples_are_kept_apart_and_the_configuration_is_read_back_from_the_log(tmp_path):
    spec = SandboxEnvironmentSpec("warmgraph", WarmgraphConfig(env={"A": "1"}, imports=["json"]))
    samples = [Sample("Go.", setup=f"echo {number} >> /tmp/seen") for number in range(3)]
    task = Task(samples, solver=[use_tools(bash()), generate()], sandbox=spec)
    log = evaluate(task, tmp_path, ("bash", {"command": "echo $A $(cat /tmp/seen)"}))
    assert [tool_results(sample) for sample in log.samples] == [["1 0"], ["1 1"], ["1 2"]]
    assert read_eval_log(log.location).eval.sandbox == spec


def test_a_tool_whose_program_inspect_copies_in_works(tmp_path):
    tools = use_tools(text_editor(), bash())
    log = evaluate(
        Task([Sample("Go.")], solver=[tools, generate()], sandbox="warmgraph"),
        tmp_path,
        ("text_editor", {"command": "create", "path": "/tmp/a", "file_text": "forty-two"}),
        ("bash", {"command": "cat /tmp/a"}),
    )
    assert tool_results(log.samples[0])[-1] == "forty-two"


@pytest.mark.parametrize("config", ["Dockerfile", "list.yaml"])
async def test_a_configuration_of_another_kind_is_refused(config, tmp_path):
    (tmp_path / config).write_text("- FROM debian")
    with pytest.raises(ValueError, match="Give a WarmgraphConfig"):
        await WarmgraphSandboxEnvironment.sample_init("test", str(tmp_path / config), {})


async def test_an_unknown_field_is_refused_by_name():
    with pytest.raises(Refused, match="memroy_mb"):
        await WarmgraphSandboxEnvironment.sample_init("test", WarmgraphConfig(memroy_mb=1), {})


async def test_output_is_cut_at_inspects_limit_and_keeps_its_end(box):
    result = await box.exec(["sh", "-c", "head -c 11M /dev/zero; echo end"])
    assert (len(result.stdout), result.stdout[-5:]) == (10 << 20, "\0end\n")


async def test_long_binary_input_arrives_whole_while_output_flows(box):
    data = random.Random(0).randbytes(5 << 20)
    result = await box.exec(["sh", "-c", "tee /dev/stderr | sha256sum"], input=data)
    assert result.stdout.split()[0] == hashlib.sha256(data).hexdigest()


async def test_a_command_may_leave_its_input_unread(box):
    result = await box.exec(["head", "-c", "3"], input="a" * (5 << 20))
    assert (result.success, result.stdout) == (True, "aaa")


@pytest.mark.parametrize("input", [None, "a" * (2 << 20)], ids=["no input", "long input"])
async def test_a_missing_program_is_a_failed_result(box, input):
    result = await box.exec(["no-such-program"], input=input)
    assert result.returncode == 127
    assert "no-such-program" in result.stderr


async def test_a_timeout_keeps_the_output_so_far(box):
    for timeout in (1, 8):  # a busy machine may not get to the first line
        with pytest.raises(SandboxTimeoutError) as raised:
            await box.exec(["sh", "-c", "echo begun; sleep 50"], timeout=timeout)
        if raised.value.truncated_output:
            break
    assert (raised.value.reason, raised.value.truncated_output) == ("command", "begun\n")


async def test_a_timeout_of_over_an_hour_is_taken(box):
    assert (await box.exec(["true"], timeout=100_000)).success


async def test_the_default_number_of_samples_fits_in_a_default_service():
    provider = WarmgraphSandboxEnvironment
    count = provider.default_concurrency()
    opened = await asyncio.gather(*(provider.sample_init("test", None, {}) for _ in range(count)))
    results = await asyncio.gather(*(each["default"].exec(["echo", "1"]) for each in opened))
    await asyncio.gather(*(provider.sample_cleanup("test", None, each, False) for each in opened))
    assert [result.stdout for result in results] == ["1\n"] * count


async def test_a_server_outlives_the_command_that_started_it_and_its_timeout(box):
    for timeout in (1, 8):  # a busy machine may not start it in time
        with suppress(SandboxTimeoutError):
            started = await box.exec(["sh", "-c", "sleep 50 & echo $!"], timeout=timeout)
            break
    await asyncio.sleep(timeout + 0.5)
    assert (await box.exec(["sh", "-c", f"kill -0 {started.stdout}"])).success


async def test_cancelling_kills_the_command(box):
    running = asyncio.create_task(box.exec(["sleep", "500"]))
    while not await box.workspace.commands():
        await asyncio.sleep(0.02)
    running.cancel()
    while await box.workspace.commands():
        await asyncio.sleep(0.02)
    await asyncio.wait([running])
    assert running.cancelled()


async def test_the_workspaces_own_user_may_be_named(box):
    name = (await box.exec(["whoami"])).stdout
    assert (await box.exec(["whoami"], user=name.strip())).stdout == name


async def test_what_a_model_gets_wrong_is_no_fault_of_the_sample(box):
    assert "NUL" in (await box.exec(["echo", "\0"])).stderr
    with pytest.raises(PermissionError, match="/usr/new"):
        await box.write_file("/usr/new", "")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        await box.exec(["true"], cwd="nowhere")


async def test_an_ended_workspace_is_unavailable(box):
    await box.workspace.aclose()
    with pytest.raises(SandboxUnavailableError):
        await box.exec(["true"])
    with pytest.raises(SandboxUnavailableError):
        await box.read_file("a")


def test_these_tests_reach_no_other_listener(refused_addresses):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as caller:
        with pytest.raises(PermissionError):
            caller.connect(listener.getsockname())
        assert refused_addresses.pop() == listener.getsockname()
