"""Running and planning code through the clients, against the real service."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

from support.services import timed_out
from warmgraph.client import AsyncClient, AsyncWorkspace, Client, Result, Workspace


def test_result_carries_output_value_and_route(wg):
    result = wg.execute("import sys; print('out'); print('err', file=sys.stderr); 6 * 7")
    assert result.ok and result.completed and not result.truncated
    assert (result.exit_code, result.stdout, result.stderr) == (0, "out\n", "err\n")
    assert (result.result, result.error) == ("42", None)
    assert result.rung == "forkserver"
    assert wg.snapshot(result.snapshot)["id"] == result.snapshot
    assert result.timings.keys() >= {"plan_ms", "queue_ms", "warm_ms", "run_ms", "total_ms"}


def test_failing_snippet_is_a_result_and_not_an_exception(wg):
    result = wg.execute("print('before'); raise KeyError('k')")
    assert not result.ok
    assert (result.status, result.exit_code, result.stdout) == ("error", 1, "before\n")
    assert result.error["type"] == "KeyError"


def test_stdin_inputs_and_env_reach_the_snippet(wg):
    result = wg.execute(
        "import os; print(input(), sum(numbers), os.environ['COLOUR'])",
        stdin="héllo\n",
        inputs={"numbers": range(4)},
        env=MappingProxyType({"COLOUR": "red"}),
        snapshot=None,
    )
    assert result.stdout == "héllo 6 red\n"


def test_bytes_that_are_not_utf8_go_in_and_come_back(wg):
    data = bytes(range(256))
    code = "import os, sys; data = sys.stdin.buffer.read(); os.write(1, data); os.write(2, data)"
    result = wg.execute(code, stdin=data)
    assert (result.stdout_bytes, result.stderr_bytes) == (data, data)


def test_text_output_is_also_there_as_bytes(wg):
    result = wg.execute("print('é')")
    assert (result.stdout_bytes, result.stderr_bytes) == ("é\n".encode(), b"")


def test_files_go_in_any_form_and_return_as_bytes(wg):
    result = wg.execute(
        "open('all.bin', 'wb').write(b''.join(open(name, 'rb').read() for name in 'abcd'))",
        files={"a": "é", "b": b"\xff", "c": {"text": "c"}, "d": {"base64": "AA=="}},
        fetch=["*.bin"],
    )
    assert result.files == {"all.bin": b"\xc3\xa9\xffc\x00"}


def test_lone_surrogate_in_code_reaches_python(wg):
    result = wg.execute("print('\udcff')")
    assert result.status == "error"
    assert "SyntaxError" in result.stderr


def test_run_may_outlast_the_clients_timeout(service):
    with Client(service.url, service.token, timeout=0.5) as wg:
        assert wg.execute("import time; time.sleep(1); print('late')").stdout == "late\n"


def test_timeout_is_a_status_and_keeps_the_output(wg):
    code = "import time; print('so far', flush=True); time.sleep(30)"
    result = timed_out(lambda s: wg.execute(code, timeout_s=s), lambda r: "\n" in r.stdout)
    assert (result.status, result.stdout) == ("timeout", "so far\n")


def test_reply_from_a_newer_service_is_read(wg):
    result = wg.execute("print(1)")
    newer = Result.from_reply({**result.raw, "novelty": 7})
    assert newer == result
    assert newer.raw["novelty"] == 7


def test_plan_names_the_rung_that_execute_uses(wg):
    code = "import json; print(json.dumps(1))"
    plan = wg.plan(code)
    assert plan["rung"] == plan["chain"][0]["rung"] == wg.execute(code).rung
    assert "local" in [step["rung"] for step in plan["rejected"]]


def test_threads_that_share_a_client_get_their_own_answers(wg):
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda n: wg.execute(f"print({n})").stdout, range(32))
    assert list(answers) == [f"{n}\n" for n in range(32)]


async def test_async_client_fans_out(service):
    async with AsyncClient(service.url, service.token) as wg:
        results = await asyncio.gather(*(wg.execute(f"print({n})") for n in range(32)))
    assert [result.stdout for result in results] == [f"{n}\n" for n in range(32)]


def test_both_clients_have_the_same_methods():
    def methods(client):
        names = {name for name in vars(client) if not name.startswith("_")} - {"close", "aclose"}
        return {name: inspect.signature(getattr(client, name)).parameters for name in names}

    assert methods(Client) == methods(AsyncClient)
    assert methods(Workspace) == methods(AsyncWorkspace)
    assert inspect.signature(Client) == inspect.signature(AsyncClient)
    assert list(methods(Client)["plan"]) == ["self", "code", "fields"]
