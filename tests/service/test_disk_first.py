"""With each write to the disk failing in turn, every reply is true, before and after a restart.

A change is tried with its first call to the disk failing, then with its second, and so on until it
works. After each try, the service is compared with what a new one would read from the disk.
"""

import errno
import os
from contextlib import closing, contextmanager
from itertools import count

import httpx
import pytest
from support.in_process import scripted_service
from warmgraph.kg import KnowledgeGraph
from warmgraph.service.rest.app import create_app
from warmgraph.service.snapshots.archive import Archive
from warmgraph.service.state import State

REFUSALS = {errno.ENOSPC: "disk_full", errno.EIO: "state_not_writable"}
PARENT = {"name": "parent", "setup": "x = 1", "files": {"data": {"text": "a"}}}
CHILD = {"name": "child", "parent": "parent", "setup": "y = 2"}
CHANGES = [
    ("POST", "/snapshots", PARENT),
    ("POST", "/snapshots", PARENT | {"name": "alias"}),
    ("POST", "/snapshots", CHILD),
    ("POST", "/snapshots/child/revoke", None),
    ("POST", "/snapshots/parent/revoke", None),
    ("POST", "/snapshots/parent/reinstate", None),  # two files, both or neither
    ("POST", "/snapshots/numpy/revoke", None),
    ("POST", "/snapshots/numpy/reinstate", None),
    ("DELETE", "/snapshots/alias", None),
    ("DELETE", "/snapshots/child", None),
    ("DELETE", "/snapshots/parent", None),
]


@contextmanager
def failing(step, number):
    """Make one of the calls that change the disk fail. Yield a list that then has its name."""
    calls = count()
    failed = []

    def unreliable(function):
        def call(*arguments, **keywords):
            if next(calls) == step:
                failed.append(function.__name__)
                raise OSError(number, os.strerror(number))
            return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("open", "fsync", "replace", "unlink", "mkdir"):
            patch.setattr(os, name, unreliable(getattr(os, name)))
        yield failed


def snapshots_of(graph):
    return {each.id: (each.names, each.state == "revoked") for each in graph.snapshots()}


def in_memory(service):
    return snapshots_of(service.graph)


def after_restart(service):
    """Return what a service would hold if it started from the state directory as it is now."""
    written = service.state.place_for("format").parent
    with closing(State(written, overlay=written.with_name("restarted"))) as state:
        graph = KnowledgeGraph(service.graph.ontology)
        archive = Archive(state, graph)
        archive.load()
        for snapshot in graph.snapshots():
            for name, digest in snapshot.recipe.files:
                assert os.path.exists(archive.path_of(digest, name))
        return snapshots_of(graph)


@pytest.fixture
async def served(tmp_path):
    async with scripted_service(tmp_path) as scripted:
        transport = httpx.ASGITransport(create_app(scripted.service, None))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            yield scripted.service, http


@pytest.mark.parametrize("number", REFUSALS)
async def test_a_change_is_whole_and_lasting_or_refused_and_absent(served, number):
    service, http = served
    for method, path, body in CHANGES:
        before = in_memory(service)
        for step in count():
            with failing(step, number):
                reply = await http.request(method, path, json=body)
            if reply.status_code != 503:
                break
            assert reply.json()["code"] == REFUSALS[number]
            assert in_memory(service) == before == after_restart(service), (path, step)
        assert reply.is_success, (path, step, reply.text)
        assert step or reply.status_code == 202, "no failure reached it"
        await service.state.save_deferred()
        assert before != in_memory(service) == after_restart(service), (path, step)


async def test_a_revocation_holds_says_if_it_is_unsaved_and_is_saved_later(served):
    service, http = served
    await http.post("/snapshots", json=PARENT)
    for step in count():
        before = in_memory(service)
        with failing(step, errno.ENOSPC) as failed:
            reply = await http.post("/snapshots/parent/revoke")
        is_saved = reply.json()["saved"]
        assert reply.status_code == (200 if is_saved else 202)
        assert bool(service.operations.status()["unsaved"]) != is_saved
        assert after_restart(service) == (in_memory(service) if is_saved else before)
        run = await http.post("/execute", json={"code": "1", "snapshot": "parent"})
        assert run.json()["code"] == "snapshot_revoked"
        await service.state.save_deferred()
        assert before != after_restart(service) == in_memory(service)
        await http.post("/snapshots/parent/reinstate")
        if not failed:
            break
    assert step > 3


async def test_an_unsaved_revocation_that_is_undone_is_not_saved_later(served):
    service, http = served
    before = in_memory(service)
    with failing(0, errno.ENOSPC):
        assert (await http.post("/snapshots/numpy/revoke")).status_code == 202
    assert (await http.post("/snapshots/numpy/reinstate")).status_code == 200
    await service.state.save_deferred()
    assert after_restart(service) == before


async def test_a_run_needs_no_disk_for_its_imports_but_a_promise_to_keep_them_does(served):
    service, http = served
    with failing(0, errno.ENOSPC):
        run = await http.post("/execute", json={"code": "1", "imports": ["wave"]})
    assert run.json()["status"] == "ok"
    assert run.json()["snapshot"] not in after_restart(service)
    with failing(0, errno.ENOSPC):
        assert (await http.post("/snapshots", json={"imports": ["wave"]})).status_code == 503
    assert (await http.post("/snapshots", json={"imports": ["wave"]})).status_code == 200
    assert run.json()["snapshot"] in after_restart(service)
