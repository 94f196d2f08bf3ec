"""A request that is parsed in the worker process, or answered in pieces, gives the same result."""

import asyncio
import json
import os
from base64 import b64decode, b64encode

import pytest
from support.agents import refused, strict_json, taken, value_of
from warmgraph.service.schema.parsing import LARGE_BODY, Parser
from warmgraph.service.schema.reading import read_json
from warmgraph.service.schema.refusals import Refusal
from warmgraph.service.schema.requests import ExecuteRequest
from warmgraph.service.schema.values import JsonText, add_unparsed

PADDING = b" " * LARGE_BODY
ODD = 'é😀"\\\n\udc80'
SHOW = """import os, sys
a, os.environ["V"], sys.stdin.buffer.read(), open("d/f", "rb").read(), open("g", "rb").read()"""
FIELDS = {
    "code": SHOW,
    "inputs": {"a": [ODD, 2**70, 1.5, None, {"k": [True]}]},
    "env": {"V": 'é"', "W": ""},
    "stdin": ODD,
    "files": {"./d/f": {"text": ODD}, "g": {"base64": "AP8="}},
}
ODD_BYTES = ODD.encode(errors="surrogateescape")
SHOWN = (FIELDS["inputs"]["a"], 'é"', ODD_BYTES, ODD_BYTES, b"\0\xff")


def post_large(host, path, fields):
    return host.http.post(path, content=json.dumps(fields).encode() + PADDING)


def test_every_way_in_gives_the_same_values(host):
    assert value_of(taken(host.http.post("/execute", content=json.dumps(FIELDS)))) == SHOWN
    assert value_of(taken(post_large(host, "/execute", FIELDS))) == SHOWN
    call = f"/workspaces/{host.open().id}/execute"
    assert value_of(taken(post_large(host, call, FIELDS))) == SHOWN
    for batch in ({"items": [FIELDS]}, {"items": [{}], "defaults": FIELDS}):
        assert value_of(taken(post_large(host, "/execute/batch", batch))) == SHOWN
    with host.stream(**FIELDS | {"inputs": FIELDS["inputs"] | {"b": "x" * (2 << 20)}}) as stream:
        assert value_of(stream.until("result")) == SHOWN


@pytest.mark.slow
def test_very_many_inputs_and_large_variables_arrive(host):
    inputs = {f"v{number}": number for number in range(50_000)}
    assert host.value("v49999", inputs=inputs) == 49_999
    env = {f"V{number}": "é" * 60_000 for number in range(20)}
    code = "import os; [len(os.environ[f'V{number}']) for number in range(20)]"
    space = host.open(env=env)
    assert host.value(code, env=env) == space.value(code) == [60_000] * 20
    command = host.http.post(f"{space.path}/commands", json={"command": "true"})
    assert "environment variables are too large" in command.text


@pytest.mark.slow
def test_a_large_request_to_run_code_is_translated(host):
    fields = {
        "code": "print(input())",
        "stdin": "é",
        "files": {"f": "AP8="},
        "fetch_files": ["./f"],
    }
    reply = taken(post_large(host, "/run_code", fields))
    assert (reply["run_result"]["stdout"], reply["files"]) == ("é\n", {"./f": "AP8="})
    wrong = taken(post_large(host, "/run_code", fields | {"files": {"..": ""}}))
    assert wrong["status"] == "SandboxError"
    refused(
        post_large(host, "/run_code", fields | {"memory_limit_MB": False}), 422, "invalid_request"
    )


@pytest.mark.slow
def test_a_large_snapshot_has_its_files(host):
    made = taken(post_large(host, "/snapshots", {"files": FIELDS["files"]}))
    assert host.value("open('d/f', 'rb').read()", snapshot=made["id"]) == ODD_BYTES


def test_a_large_request_is_refused_as_a_small_one_is(host):
    for fields in ({"cod": ""}, {"code": 1}, {"code": "", "files": {"..": {"text": ""}}}, []):
        assert post_large(host, "/execute", fields).json() == (
            host.http.post("/execute", json=fields).json()
        )
    refused(host.http.post("/execute", content=b"{" + PADDING), 400, "malformed_json")
    refused(host.post("#" * (2 << 20)), 413, "code_too_large")


def test_an_item_and_the_defaults_must_make_one_request(host):
    batch = {"items": [{}, {"code": "", "stdin_base64": ""}], "defaults": {"stdin": "a"}}
    lines = host.http.post("/execute/batch", json=batch).text.splitlines()
    assert [strict_json(line)["problem"]["code"] for line in lines] == ["invalid_request"] * 2


@pytest.mark.slow
def test_a_large_reply_is_whole(host):
    data = os.urandom(3_000_001)
    code = "import sys; print('é😀\\\\' * 400_000); sys.stderr.buffer.write(open('f', 'rb').read())"
    fields = {"code": code, "files": {"f": {"base64": b64encode(data).decode()}}, "fetch": ["f"]}
    for path, body in (("/execute", fields), ("/execute/batch", {"items": [fields]})):
        reply = taken(host.http.post(path, json=body))
        assert reply["stdout"] == "é😀\\" * 400_000 + "\n"
        assert b64decode(reply["stderr_base64"]) == b64decode(reply["files"]["f"]["base64"]) == data


@pytest.mark.slow
def test_a_callbacks_large_answer_arrives_unless_it_is_too_large(host):
    code = "got = len(ask())\ntry: ask()\nexcept ValueError as error: got = got, str(error)\ngot"
    with host.stream(code, callbacks=["ask"]) as stream:
        for size in (1 << 20, 5 << 20):
            stream.send(type="return", id=stream.until("call")["id"], value="x" * size)
        size, error = value_of(stream.until("result"))
    assert size == 1 << 20 and "the limit is" in error


def test_a_file_where_the_snapshot_has_a_directory_is_refused_and_the_parent_stays(host):
    setup = "import os; os.mkdir('data'); open('plain', 'w'); os.symlink('.', 'link')\n"
    setup += "N = os.urandom(8)"
    snapshot = host.snapshot(setup)
    before = host.value("N", snapshot=snapshot)
    for path in ("data", "plain/inner", "link/inner"):
        files = {path: {"text": ""}}
        assert (
            path
            in refused(host.post("", snapshot=snapshot, files=files), 422, "invalid_path")["detail"]
        )
        derived = host.http.post("/snapshots", json={"parent": snapshot, "files": files})
        refused(derived, 422, "invalid_path")
    assert host.value("N", snapshot=snapshot) == before


@pytest.mark.parametrize("action", ["", "/{id}/branch", "/{id}/execute", "/{id}/rollback"])
def test_openapi_calls_a_body_required_only_if_it_is(host, action):
    described = taken(host.http.get("/openapi.json"))["paths"][f"/workspaces{action}"]["post"]
    reply = host.http.post(f"/workspaces{action}".format(id=host.open().id))
    assert described["requestBody"]["required"] == reply.is_client_error


def test_allow_names_every_method_of_a_path(host):
    assert host.http.patch("/snapshots").headers["allow"] == "GET, POST"
    assert host.http.patch("/advisories").headers["allow"] == "GET, POST"
    assert host.http.patch("/workspaces/a/files/b").headers["allow"] == "DELETE, GET, PUT"


@pytest.mark.slow
async def test_a_worker_that_dies_or_is_abandoned_is_replaced():
    parser = Parser(100)
    body = b'{"code": "1"}' + PADDING
    with pytest.raises(Refusal) as lost:
        await parser.parse(exec, b"import os; os._exit(1)" + PADDING)
    assert (lost.value.status, lost.value.code) == (503, "overloaded")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(parser.parse(exec, b"import time; time.sleep(50)" + PADDING), 0.1)
    assert (await parser.parse(read_json, body, ExecuteRequest)).code == "1"
    parser.close()


MANY_VALUES = """
class Shown:
    def _repr_html_(self): return "<td>1,2</td>" * 50_000
rows = [{"n": n, "odd": odd} for n in range(20_000)]
FINAL_VAR("first", 1)
FINAL_VAR("rows", rows)
FINAL_VAR("text", odd * 50_000)
FINAL_VAR("last", None)
Shown()
"""


def test_large_values_arrive_whole_and_in_order_by_every_way_out(host):
    fields = {"code": MANY_VALUES, "inputs": {"odd": ODD}}
    call = f"/workspaces/{host.open().id}/execute"
    replies = [
        taken(host.http.post(path, content=json.dumps(body)))
        for path, body in (
            ("/execute", fields),
            (call, fields),
            ("/execute/batch", {"items": [fields]}),
        )
    ]
    with host.stream(**fields) as stream:
        replies.append(stream.until("result"))
    rows = [{"n": n, "odd": ODD} for n in range(20_000)]
    wanted = {"first": 1, "rows": rows, "text": ODD * 50_000, "last": None}
    for reply in replies:
        assert (reply["status"], reply["truncated"]) == ("ok", False)
        assert list(reply["vars"].items()) == list(wanted.items())
        assert [each["text/html"] for each in reply["outputs"]] == ["<td>1,2</td>" * 50_000]


@pytest.mark.parametrize("sent", [b"[1,", b"1e999", b"NaN", b"\xff", b'1,"id":2', b"[" * 9999])
async def test_a_large_value_that_is_no_json_is_left_out(sent):
    reply = {"vars": {"bad": None, "good": None}, "outputs": [{}, {}, {}], "truncated": False}
    unparsed = {"bad": sent, "good": b"[1,\n 2]", 0: b'{"a": [%b]}' % sent, 1: b"[]", 2: b"{}"}
    await add_unparsed(reply, unparsed, Parser(1000))
    assert reply == {"vars": {"good": JsonText("[1,2]")}, "outputs": [{}], "truncated": True}
