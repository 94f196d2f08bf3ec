"""The official MCP client, over both transports."""

import json
import re
import socket
from base64 import b64decode, b64encode
from contextlib import asynccontextmanager
from functools import partial

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from support.services import WARMGRAPH, Pause, clean_environment, is_alive, wait_for

PLOT = "import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()"
SANDBOX_TOOLS = {
    "run_python",
    "run_code",
    "run_command",
    "check_command",
    "write_file",
    "read_file",
}


@asynccontextmanager
async def over_http(service, token=None, mode="auto"):
    headers = {"Authorization": f"Bearer {token or service.token}"}
    async with httpx2.AsyncClient(headers=headers, timeout=100, trust_env=False) as http:
        transport = streamable_http_client(f"{service.url}/mcp", http_client=http)
        async with Client(transport, mode=mode) as client:
            yield client


def over_stdio(state_dir, mode="auto", **variables):
    env = clean_environment(WARMGRAPH_STATE_DIR=state_dir, **variables)
    return Client(StdioServerParameters(command=WARMGRAPH, args=["mcp"], env=env), mode=mode)


async def said(client, tool, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert bool(result.is_error) == fails, result
    return result.content[0].text


async def tools(client):
    return {tool.name for tool in (await client.list_tools()).tools}


@pytest.mark.parametrize(
    "way", ["http", "http, with the older handshake", pytest.param("stdio", marks=pytest.mark.slow)]
)
async def test_each_tool_and_resource_works(service, way):
    mode = "auto" if way == "http" else "legacy"
    opened = (
        over_stdio(service.state_dir, mode) if way == "stdio" else over_http(service, mode=mode)
    )
    async with opened as client:
        assert await tools(client) == {*SANDBOX_TOOLS, "sparql", "graph_sandbox"}
        assert await said(client, "run_python", code="print('grüß'); 6 * 7") == "grüß\n[result]\n42"
        (_, image) = (await client.call_tool("run_python", {"code": PLOT})).content
        assert (image.mime_type, b64decode(image.data)[:4]) == ("image/png", b"\x89PNG")
        query = "SELECT ?name { :pandas :parent/:name ?name }"
        assert (await said(client, "sparql", query=query)).split() == ["name", "numpy"]
        status = json.loads(await said(client, "graph_sandbox", action="status"))
        assert status["rungs"]["forkserver"] == service.client.status()["rungs"]["forkserver"]
        uris = {each.uri for each in (await client.list_resources()).resources}
        assert {"warmgraph://ontology", "warmgraph://queries/ancestors"} <= uris
        (ontology,) = (await client.read_resource("warmgraph://ontology")).contents
        assert ontology.text == service.client.ontology().text
        assert (await client.list_resource_templates()).resource_templates == []
        with pytest.raises(MCPError, match="no resource"):
            await client.read_resource("warmgraph://nothing")
        with pytest.raises(MCPError, match=r"no tool 'nothing'.*run_python") as unknown:
            await client.call_tool("nothing", {})
        assert unknown.value.code == -32602


async def test_a_workspace_keeps_state_and_a_lost_one_says_how_to_go_on(service):
    async with over_http(service) as client:
        first = await said(client, "run_python", code="x = 1", workspace="new")
        (id,) = re.findall(r"workspace: (\w+)", first)
        assert "[result]\n2" in await said(client, "run_python", code="x + 1", workspace=id)
        assert "NameError" in await said(client, "run_python", True, code="x")
        ending = "import os; os._exit(3)"
        assert "are lost" in await said(client, "run_python", True, code=ending, workspace=id)
        await said(client, "run_python", code="squares = (n * n for n in [1])", workspace=id)
        service.http.post(f"/workspaces/{id}/pause").raise_for_status()
        woken = await said(client, "run_python", code="", workspace=id, close=True)
        assert "lost in a pause: squares" in woken
        assert '"new"' in await said(client, "run_python", True, code="x", workspace=id)
        before = len(service.client.workspaces())
        await said(client, "run_python", True, code="#" * (2 << 20), workspace="new")
        await said(client, "run_python", code="1", workspace="new", close=True)
        assert len(service.client.workspaces()) == before


async def test_output_is_cut_and_what_is_no_picture_is_not_sent_as_one(service):
    fake = "class Fake:\n    def _repr_png_(self): return b'junk'\n"
    async with over_http(service) as client:
        text = await said(client, "run_python", code="print('start', 'x' * 10**6, 'end')")
        assert len(text) < 11_000 and text.startswith("start") and text.endswith("end")
        (only,) = (await client.call_tool("run_python", {"code": f"{fake}Fake()"})).content
        assert "not shown" in only.text


async def test_files_go_in_and_come_out_and_commands_work_on_them(service):
    binary = b"%PDF-\xff\0"
    async with over_http(service) as client:
        first = await said(client, "write_file", path="in/a.csv", text="a\n" + "é\n" * 15_000)
        (id,) = re.findall(r"workspace: (\w+)", first)
        call = partial(said, client, workspace=id)
        await call("write_file", path="/tmp/b.pdf", base64=b64encode(binary).decode())
        assert (await call("run_command", command="wc -l <a.csv", cwd="in")).startswith("15001\n")
        assert "exit code 3" in await call("run_command", True, command="exit 3")
        assert (await call("read_file", path="in")).split() == ["file", "45002", "in/a.csv"]
        assert (await call("read_file", path="in/a.csv")).endswith("offset 20000.]")
        assert await call("read_file", path="in/a.csv", offset=30_000) == "é\n"
        read = await client.call_tool("read_file", {"workspace": id, "path": "/tmp/b.pdf"})
        attached = read.content[1].resource
        assert (attached.mime_type, b64decode(attached.blob)) == ("application/pdf", binary)
        await call("run_command", command=r"printf '\x89PNG' >c; truncate -s 9M large")
        (image,) = (await client.call_tool("read_file", {"workspace": id, "path": "c"})).content
        assert image.mime_type == "image/png"
        assert "Take a part" in await call("read_file", True, path="large")
        assert "no such file" in await call("read_file", True, path="absent")
        assert "base64" in await call("write_file", True, path="empty")
    async with over_http(service, service.client.create_token("agent")) as client:
        for tool, given in (("read_file", {"path": "c"}), ("run_command", {"command": "true"})):
            assert '"new"' in await said(client, tool, True, workspace=id, **given)
    service.client.attach(id).close()


async def test_a_stopped_workspace_runs_nothing_and_only_its_owner_reads_its_files(service):
    snapshot = service.client.create_snapshot(setup="revoked = 'under MCP'")["id"]
    with service.client.workspace(snapshot=snapshot) as workspace:
        workspace.upload("a", "kept")
        service.client.revoke(snapshot)
        given = {"workspace": workspace.id}
        async with over_http(service) as client:
            assert "was stopped" in await said(client, "run_python", True, code="1", **given)
            assert await said(client, "read_file", path="a", **given) == "kept"
        async with over_http(service, service.client.create_token("agent")) as client:
            assert "no workspace" in await said(client, "read_file", True, path="a", **given)


async def test_another_language_runs_alone_or_on_a_workspaces_files(service):
    async with over_http(service) as client:
        run = partial(said, client, "run_code")
        assert await run(language="bash", code="echo $((6 * 7))") == "42"
        assert "cpp" in await run(True, language="cobol", code="")
        first = await said(client, "write_file", path="a", text="kept")
        (id,) = re.findall(r"workspace: (\w+)", first)
        text = await run(language="bash", code="cat a", workspace=id, close=True)
        assert text == "kept\n[The workspace is closed.]"


async def test_a_background_command_can_be_checked_and_stopped(service):
    async with over_http(service) as client:
        started = await said(client, "run_command", command="echo up; sleep 50", background=True)
        id, workspace = re.findall(r": (\w+)", started)
        check = partial(said, client, "check_command", workspace=workspace, id=id)
        while (text := await check(wait_s=0.05)) == "[It is still running.]":
            pass
        assert text == "up\n[It is still running.]"
        assert (await check(stop=True)).endswith("[It has ended.]")
        await said(client, "run_command", command="true", workspace=workspace, close=True)


async def test_a_table_comes_as_text_with_all_its_columns(service):
    code = """import pandas as pd
display(pd.DataFrame({'a': [7]}))
pd.DataFrame({f'a_long_name_{n}': [n] for n in range(12)})"""
    async with over_http(service) as client:
        displayed, result = (await said(client, "run_python", code=code)).split("[result]")
    assert displayed.split() == ["[displayed]", "a", "0", "7"]
    assert all(f"| a_long_name_{n}" in result for n in range(12))


async def test_memory_can_be_asked_for_and_a_new_workspace_keeps_it(service):
    code = "len(b'x' * (100 << 20))"
    async with over_http(service) as client:
        assert "memory_mb" in await said(client, "run_python", True, code=code, memory_mb=32)
        first = await said(client, "run_python", code="", workspace="new", memory_mb=32)
        (id,) = re.findall(r"workspace: (\w+)", first)
        assert "32 MiB" in await said(
            client, "run_python", True, code=code, workspace=id, close=True
        )


async def test_a_failure_and_a_refusal_are_results_with_the_cause(service):
    async with over_http(service) as client:
        for timeout_s in (0.3, 2, 8):  # a busy guest may not get to its first line
            spin = {"code": "print(1)\nwhile True: pass", "timeout_s": timeout_s}
            if (text := await said(client, "run_python", True, **spin)).startswith("1"):
                break
        assert text.startswith("1\n[timeout")
        assert 'Did you mean "code"' in await said(client, "run_python", True, cod="1")
        assert "no field" in await said(client, "graph_sandbox", True, code="print(1)")
        assert "only queries" in await said(client, "sparql", True, query="CLEAR ALL")


async def test_an_agent_is_offered_and_allowed_only_the_sandbox(service):
    async with over_http(service, service.client.create_token("agent")) as client:
        assert await tools(client) == SANDBOX_TOOLS
        assert (await client.list_resources()).resources == []
        for tool, arguments in (("sparql", {"query": "ASK {}"}), ("graph_sandbox", {})):
            assert "may not" in await said(client, tool, True, **arguments)
        with pytest.raises(MCPError, match="may not"):
            await client.read_resource("warmgraph://ontology")


def test_hanging_up_ends_the_run(service):
    pause = Pause()
    call = {"name": "run_python", "arguments": {"code": pause.code}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call})
    head = f"Host: localhost\r\nAuthorization: Bearer {service.token}\r\nAccept: */*\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
    with socket.create_connection(("127.0.0.1", int(service.url.rpartition(":")[2]))) as caller:
        caller.sendall(f"POST /mcp HTTP/1.1\r\n{head}\r\n{body}".encode())
        pause.reached(service.process)
    wait_for(lambda: not is_alive(pause.sleep), "the run to end", 10)


@pytest.mark.slow
async def test_with_no_service_it_has_its_own_and_run_python_can_be_left_off(tmp_path):
    async with over_stdio(tmp_path, WARMGRAPH_MCP_RUN_PYTHON=0) as client:
        assert await tools(client) == {"sparql", "graph_sandbox"}
        with pytest.raises(MCPError, match="turned off"):
            await client.call_tool("run_python", {"code": "1"})
        assert "true" in await said(client, "sparql", query="ASK { :base a :WarmSnapshot }")
