"""`/run_code`, through SandboxFusion's own client and as verl calls it."""

from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import sandbox_fusion as fusion
from support.services import in_background, timed_out

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")


def address(service, token):
    return service.url.replace("://", f"://agent:{token}@")


@pytest.fixture(scope="module")
def endpoint(service):
    return address(service, service.client.create_token("agent"))


def run(endpoint, code, **fields):
    request = fusion.RunCodeRequest(code=code, language="python", **fields)
    return fusion.run_code(request, endpoint, max_attempts=1)


def as_verl(endpoint, code, **fields):
    """All eight fields, on a new connection."""
    body = {"compile_timeout": 10, "run_timeout": 10, "code": code, "stdin": None, "files": {}}
    body |= {"memory_limit_MB": 1024, "language": "python", "fetch_files": []}
    return requests.post(f"{endpoint}/run_code", json=body | fields, timeout=100)


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("print(input()); 7", ("Success", "Finished", 0, "in\n")),
        ("print(1); 1 / 0", ("Failed", "Finished", 1, "1\n")),
        ("def", ("Failed", "Finished", 1, "")),
        ("exit(3)", ("Failed", "Finished", 3, "")),
        ("import os; os.kill(os.getpid(), 9)", ("Failed", "Finished", -9, "")),
        ("print(1)\nwhile True: pass", ("Failed", "TimeLimitExceeded", None, "1\n")),
    ],
)
def test_each_ending_has_the_protocols_status(endpoint, code, outcome):
    def run_for(timeout_s):
        return run(endpoint, code, stdin="in", run_timeout=timeout_s)

    if "while" in code:
        reply = timed_out(run_for, lambda reply: reply.run_result.stdout == "1\n")
    else:
        reply = run_for(10)
    result = reply.run_result
    assert (reply.status, result.status, result.return_code, result.stdout) == outcome
    assert (reply.compile_result, reply.message) == (None, "") and result.execution_time > 0


def test_the_stack_may_grow_to_the_limit_on_memory(service, endpoint):
    limit = "import resource; print(resource.getrlimit(resource.RLIMIT_STACK)[0] >> 20)"
    code = f"""{limit}
import functools, sys
sys.setrecursionlimit(10**6)
depth = functools.lru_cache(None)(lambda n: n and 1 + depth(n - 1))
print(depth(100_000))
"""
    usual = service.execute(limit).stdout
    assert as_verl(endpoint, code).json()["run_result"]["stdout"] == "1024\n100000\n"
    assert service.execute(limit).stdout == usual != "1024\n"


async def test_files_go_in_and_come_back_under_the_names_that_were_asked_for(endpoint):
    request = fusion.RunCodeRequest(
        code="import lib.x, os\nopen('a[1].txt', 'w').write(lib.x.Y); print(os.listdir('lib'))",
        language="python",
        files={"lib/x.py": b64encode(b"Y = 'y'").decode(), "lib/IGNORE_THIS_FILE": ""},
        fetch_files=["./a[1].txt", "missing", "lib", "/etc/hostname", "*"],
    )
    reply = await fusion.run_code_async(request, endpoint, max_attempts=1)
    assert {path: b64decode(each) for path, each in reply.files.items()} == {"./a[1].txt": b"y"}
    assert "IGNORE" not in reply.run_result.stdout


def test_the_memory_limit_holds_and_is_named(endpoint):
    reply = as_verl(endpoint, "x = b'x' * (300 << 20)", memory_limit_MB=64).json()
    assert (reply["status"], reply["run_result"]["status"]) == ("Failed", "Finished")
    assert reply["run_result"]["return_code"] and "memory" in reply["run_result"]["stderr"]


def test_what_cannot_be_run_is_named_and_unknown_fields_are_ignored(service, endpoint):
    refused = as_verl(endpoint, "", language="cobol")
    assert refused.status_code == 422 and "'cobol'" in refused.json()["detail"]
    for files in ({"a": "not base64!"}, {"../a": ""}):
        reply = as_verl(endpoint, "", files=files).json()
        assert (reply["status"], reply["run_result"]) == ("SandboxError", None)
        assert "files" in reply["message"]
    bare = requests.post(
        f"{endpoint}/run_code", json={"code": "", "later": 1, "files": {"a": None}}
    )
    assert bare.json()["status"] == "Success"
    assert requests.get(f"{endpoint}/v1/ping").json() == "pong"
    assert as_verl(service.url, "").status_code == 401


def test_200_calls_64_at_a_time_each_get_their_own_answer(endpoint):
    def answer(n):
        reply = as_verl(endpoint, "print(int(input()) * 3)", stdin=str(n)).json()
        return reply["run_result"]["stdout"]

    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(answer, range(200))) == [f"{n * 3}\n" for n in range(200)]


@pytest.mark.slow
def test_with_a_full_queue_it_waits_and_sheds_only_with_504(new_service):
    service = new_service(max_running=1, max_waiting=0)
    endpoint, held = address(service, service.token), service.hold()
    assert service.http.post("/execute", json={"code": ""}).status_code == 429
    patient = in_background(as_verl, endpoint, "print(1)", compile_timeout=60)
    shed = as_verl(endpoint, "", compile_timeout=0)
    assert (shed.status_code, shed.json()["code"], patient.done()) == (504, "shed", False)
    held.end()
    assert patient.result(30).json()["run_result"]["stdout"] == "1\n"
