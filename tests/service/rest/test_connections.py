"""What a caller who sends too much, or stalls, can make the service hold. Time is passed in."""

import asyncio
import json
from contextlib import suppress
from unittest.mock import Mock

import httpx
import pytest
from support.in_process import ScriptedRung
from support.services import until
from warmgraph.kg import ADMIN, Principal
from warmgraph.sandboxes.protocol import MIB, SandboxResult
from warmgraph.service.access.buffers import Buffers, Holding
from warmgraph.service.schema.requests import WorkspaceRequest
from warmgraph.service.server import Server, listen
from websockets import ConnectionClosed
from websockets.asyncio.client import connect

TOKEN = "secret"
POST = f"POST /execute HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"


async def let_the_server_read():
    """Many short waits, since one long one gives the loop few turns if this process is held up."""
    for _ in range(25):
        await asyncio.sleep(0.002)


class Served:
    def __init__(self, scripted, server, port):
        self.scripted, self.server, self.port = scripted, server, port
        self.service = scripted.service
        self.connections = server.server_state.connections
        # The server's own looks go by the real clock, which runs on while a test is held up.
        self.stalls, server.stalls = server.stalls, Mock()
        self.writers = []

    async def send(self, text):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(text.encode())
        self.writers.append(writer)
        return reader, writer

    async def problem(self, text):
        reader, _ = await self.send(text)
        head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 30)
        problem = json.loads(await reader.readuntil(b'"}'))
        assert head.startswith(b"HTTP/1.1 %d" % problem["status"])
        return problem["status"], problem["code"]

    async def left_after(self, seconds):
        """Return how many connections are open after this long with nothing more from callers."""
        await let_the_server_read()
        for moment in (0, seconds):
            self.stalls.look(self.connections, moment, is_stopping=False)
        for _ in range(5):  # for the connections that were dropped to close
            await asyncio.sleep(0.002)
        return len(self.connections)

    def stream(self):
        address = f"ws://127.0.0.1:{self.port}/execute/stream"
        return connect(address, additional_headers={"Authorization": f"Bearer {TOKEN}"}, proxy=None)


@pytest.fixture
async def served(scripted):
    service = scripted.service
    service.settings = service.settings.model_copy(update={"max_request_bytes": 10 * MIB})
    service.buffers = Buffers(15 * MIB)
    with listen("127.0.0.1", 0) as listener:
        server = Server(service, TOKEN)
        serving = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        yield (running := Served(scripted, server, listener.getsockname()[1]))
        for writer in running.writers:
            writer.transport.abort()
        server.stalls = running.stalls
        server.stop()
        await serving
    assert service.buffers.has_room(Holding(), 1 << 40), "something is still charged"


async def test_a_long_head_is_refused_before_it_ends_and_with_no_token(served):
    get = "GET /healthz HTTP/1.1\r\n"
    too_large = (431, "headers_too_large")
    assert await served.problem(get + "a: b\r\n" * 500_000) == too_large
    assert await served.problem(get + "a: " + "b" * 3 * MIB) == too_large
    assert await served.problem(get + "a: " + "b" * 70_000 + "\r\n\r\n") == too_large
    assert await served.problem("GET /" + "a" * 3 * MIB) == (414, "url_too_long")
    assert await served.problem(f"GET /{'a' * 60_000} HTTP/1.1\r\n\r\n") == (401, "missing_token")


@pytest.mark.parametrize(
    "endless",
    [
        f"{POST}Transfer-Encoding: chunked\r\n\r\n0\r\n" + "a: b\r\n" * 200_000,
        "GET /healthz HTTP/1.1\r\n\r\n" * 50_000,
    ],
    ids=["trailers", "pipelined requests"],
)
async def test_what_would_pile_up_ends_the_connection(served, endless):
    reader, _ = await served.send(endless)
    with suppress(ConnectionError):
        assert (await asyncio.wait_for(reader.read(), 30)).count(b"HTTP/1.1 200") <= 101


async def test_an_oversized_length_is_refused_at_once_and_the_refusal_arrives(served):
    head = f"{POST}Content-Length: {11 * MIB}\r\n"
    too_large = (413, "request_too_large")
    assert await served.problem(f"{head}\r\n") == too_large
    assert await served.problem(f"{head}Expect: 100-continue\r\n\r\n") == too_large
    reader, writer = await served.send(f"{head}Connection: close\r\n\r\n" + "x" * 11 * MIB)
    await writer.drain()  # as a client does that reads nothing until it has sent all
    assert b"request_too_large" in await reader.read()


@pytest.mark.slow
async def test_an_oversized_frame_is_answered_with_1009(served):
    async with served.stream() as socket:
        with pytest.raises(ConnectionClosed) as closed:
            await socket.send("x" * 11 * MIB)
            await socket.recv()
    assert closed.value.rcvd.code == 1009


async def test_silent_and_half_sent_requests_are_dropped(served):
    for text in ("", "GET /hea", f"{POST}Content-Length: 9\r\n\r\n{{", "GET /" + "a" * MIB):
        await served.send(text)
    await served.problem("POST /execute HTTP/1.1\r\nContent-Length: 9\r\n\r\n")
    served.writers[-1].write(b"{")
    assert await served.left_after(50) == 5
    assert await served.left_after(61) == 0


async def test_a_long_run_and_a_body_that_keeps_coming_are_not_dropped(served, monkeypatch):
    monkeypatch.setattr(ScriptedRung, "run_forked", lambda *_: asyncio.Event().wait())
    await served.send(f'{POST}Content-Length: 12\r\n\r\n{{"code": ""}}')
    _, writer = await served.send(f"{POST}Content-Length: {MIB}\r\n\r\n")
    for _ in range(3):
        writer.write(b" " * 20_000)
        assert await served.left_after(59) == 2
    assert await served.left_after(10_000) == 1


@pytest.mark.slow
async def test_an_unread_reply_is_dropped(served, monkeypatch):
    async def flood(*_):
        return SandboxResult("ok", 0, stdout=bytearray(b"\1" * 9 * MIB))

    monkeypatch.setattr(ScriptedRung, "run_forked", flood)
    await served.send(f'{POST}Content-Length: 12\r\n\r\n{{"code": ""}}')
    await until(lambda: any(each.transport.get_write_buffer_size() for each in served.connections))
    await asyncio.sleep(0.3)  # until the kernel's buffers have stopped growing
    assert not served.service.buffers.has_room(Holding(), 7 * MIB)
    assert await served.left_after(50) == 1
    assert await served.left_after(61) == 0


@pytest.mark.slow
async def test_a_body_waits_for_room_and_a_stalled_one_soon_gives_way(served):
    await served.send(f"{POST}Content-Length: {9 * MIB}\r\n\r\n")
    assert await served.left_after(10) == 1
    body = json.dumps({"code": "", "stdin": "x" * 7 * MIB})
    reader, _ = await served.send(f"{POST}Content-Length: {len(body)}\r\n\r\n{body}")
    await until(lambda: served.service.buffers.is_short)
    async with served.stream() as socket:
        with pytest.raises(ConnectionClosed) as closed:
            await socket.send(body)
            await socket.recv()
    assert closed.value.rcvd.code == 1013
    assert served.scripted.first.jobs == []
    assert await served.left_after(6) == 1
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"


async def test_a_stalled_upload_gives_way_to_another_change(served):
    class Worker:
        """It asks for an upload's data, and completes any other order."""

        def send(self, message, blob=b""):
            self.asks = message["op"] == "write_file"

        async def receive(self):
            return {"op": "more" if self.asks else "complete"}, b""

        def close(self):
            pass

    async def connect(kind):
        return Worker()

    workspace = await served.service.workspace_executor.open(WorkspaceRequest(), ADMIN)
    workspace.resident.connect = connect
    path = f"/workspaces/{workspace.id}"
    await served.send(
        POST.replace("POST /execute", f"PUT {path}/files/a") + "Content-Length: 9\r\n\r\n"
    )
    assert await served.left_after(10) == 1
    async with httpx.AsyncClient(auth=("", TOKEN), trust_env=False, timeout=30) as http:
        removal = asyncio.create_task(http.delete(f"http://127.0.0.1:{served.port}{path}/files/b"))
        await until(lambda: workspace.users == 2)
        await served.left_after(6)
        assert (await removal).status_code == 204


def test_a_team_leaves_half_of_the_budget_to_the_others():
    buffers = Buffers(100)
    buffers.charge(Holding("a"), 40)
    assert not buffers.has_room(Holding("a"), 20, Principal("a", frozenset()))
    assert buffers.has_room(Holding("b"), 60, Principal("b", frozenset()))
    assert not buffers.has_room(Holding("b"), 61, Principal("b", frozenset()))
