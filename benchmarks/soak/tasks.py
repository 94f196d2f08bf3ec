"""The soak's tasks besides single runs. Each checks that its answers hold its own number."""

import json
import threading
from collections.abc import Callable
from typing import Any

from websockets.sync.client import connect

from ..harness.launch import Service
from ..harness.light_client import LightClient, Reply

TASK_EVERY = 25
_EDIT_EVERY = 1000  # an edit takes about a second of CPU
_TIMEOUT_S = 120
_EDITED = '\n:soak a :WarmSnapshot ; :name "soak" ; :derivedFrom :base ; :setup "N = {}" .\n'
# What a task may be told if a parent that it uses is killed under it.
_AFTER_A_KILL = ("snapshot_gone", "cannot_branch", "not_started")
_one_edit = threading.Lock()

Task = Callable[[Service, LightClient, int], None]


class Flaw(Exception):
    """An answer was wrong."""


class Interrupted(Exception):
    """A task could not be finished, for a reason that only a killed parent excuses."""


def workspace(service: Service, client: LightClient, number: int) -> None:
    """Keep a variable and an uploaded file through a pause, and the file through a crash."""
    path = _open_workspace(client)
    try:
        _run(client, f"n = {number}", "", at=path)
        _body(client.put(f"{path}/files/data", b"%d" % number), 204)
        _body(client.post(f"{path}/pause", {}))
        _run(client, "print(n, open('data').read())", f"{number} {number}\n", at=path)
        _body(client.post(f"{path}/execute", {"code": "import os; os._exit(1)"}))
        _run(client, "print(open('data').read())", f"{number}\n", at=path)
    finally:
        client.delete(path)


def branches(service: Service, client: LightClient, number: int) -> None:
    """Branch a workspace, and see that each copy has its state and none has another's."""
    made = [_open_workspace(client)]
    try:
        _run(client, f"n = [{number}]", "", at=made[0])
        branched = _body(client.post(f"{made[0]}/branch", {"count": 2}))
        made += [f"/workspaces/{each['id']}" for each in branched["workspaces"]]
        copies = list(made)
        made.append(f"/snapshots/{branched['snapshot']}")
        for index, path in enumerate(copies):
            _run(client, f"n.append({index}); print(n)", f"[{number}, {index}]\n", at=path)
    finally:
        for path in made:
            client.delete(path)


def stream(service: Service, client: LightClient, number: int) -> None:
    """Stream a run's output, and serve its callback."""
    address = f"ws://127.0.0.1:{service.port}/execute/stream"
    headers = {"Authorization": f"Bearer {service.token}"}
    streamed = ""
    with connect(
        address, additional_headers=headers, proxy=None, open_timeout=_TIMEOUT_S
    ) as socket:
        socket.send(json.dumps({"code": f"print(twice({number}))", "callbacks": ["twice"]}))
        while (frame := json.loads(socket.recv(_TIMEOUT_S)))["type"] != "result":
            if frame["type"] == "call":
                answer = {"type": "return", "id": frame["id"], "value": 2 * frame["args"][0]}
                socket.send(json.dumps(answer))
            elif frame["type"] == "stdout":
                streamed += frame["data"]
    _check_run(frame, f"{2 * number}\n")
    if streamed != frame["stdout"]:
        raise Flaw(f"streamed {streamed[:40]!r}")


def batch(service: Service, client: LightClient, number: int) -> None:
    """Run a few items that share their code."""
    items = [{"inputs": {"n": [number, index]}} for index in range(4)]
    lines = _body(client.post("/execute/batch", {"items": items, "defaults": {"code": "print(n)"}}))
    replies = sorted(map(json.loads, lines.splitlines()), key=lambda reply: reply["index"])
    if [reply["index"] for reply in replies] != list(range(len(items))):
        raise Flaw(f"the lines of a batch were {lines[:200]!r}")
    for index, reply in enumerate(replies):
        _check_run(reply, f"[{number}, {index}]\n")


def failing_warm_up(service: Service, client: LightClient, number: int) -> None:
    """Ask for a snapshot whose setup raises."""
    reply = client.post("/snapshots", {"setup": f"raise RuntimeError('{number}')"})
    if _body(reply, 422)["error"]["message"] != str(number):
        raise Flaw(f"the warm-up failed with {reply.body}")


def new_snapshot(service: Service, client: LightClient, number: int) -> None:
    """Make a snapshot, run on it, and delete it."""
    id = _body(client.post("/snapshots", {"setup": f"n = {number}"}), 201)["id"]
    try:
        _run(client, "print(n)", f"{number}\n", snapshot=id)
    finally:
        _body(client.delete(f"/snapshots/{id}"), 204)


def edit(service: Service, client: LightClient, number: int) -> None:
    """Change a declared snapshot in the ontology, and see the change in a run."""
    with _one_edit:
        text = _body(client.get("/ontology")).decode().partition("\n:soak ")[0]
        _body(client.put("/ontology", (text + _EDITED.format(number)).encode()))
        _run(client, "print(N)", f"{number}\n", snapshot="soak")


FREQUENT: tuple[Task, ...] = (workspace, failing_warm_up, new_snapshot, branches, stream, batch)


def task_of(number: int) -> Task | None:
    """Return the task that goes with the run of this number, if one does."""
    if number % _EDIT_EVERY == 1:
        return edit
    turn, place = divmod(number, TASK_EVERY)
    return FREQUENT[turn % len(FREQUENT)] if place == 0 else None


def _open_workspace(client: LightClient) -> str:
    return f"/workspaces/{_body(client.post('/workspaces', {}), 201)['id']}"


def _run(client: LightClient, code: str, printed: str, at: str = "", **fields: str) -> None:
    _check_run(_body(client.post(f"{at}/execute", {"code": code, **fields})), printed)


def _check_run(reply: dict[str, Any], printed: str) -> None:
    if reply["status"] == "fault" and printed.startswith(reply["stdout"]):
        raise Interrupted(str(reply["error"]))
    if reply.get("state_lost"):
        raise Interrupted(str(reply.get("notices")))
    if (reply["status"], reply.get("stdout")) != ("ok", printed):
        raise Flaw(f"expected {printed!r}, and got {str(reply)[:400]}")


def _body(reply: Reply, status: int = 200) -> Any:
    """Return the body of a reply that has this status."""
    if reply.status == status:
        return reply.body
    is_excused = isinstance(reply.body, dict) and reply.body.get("code") in _AFTER_A_KILL
    raise (Interrupted if is_excused else Flaw)(f"HTTP {reply.status}: {reply.body}")
