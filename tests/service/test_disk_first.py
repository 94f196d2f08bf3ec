"""With each write to the disk failing in turn, every reply is true, before and after a restart.

A change is tried with its first call to the disk failing, then with its second, and so on until it
works. After each try, the service is compared with what a new one would read from the disk.
"""

import errno
import os
import shutil
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pytest
from support.in_process import scripted_service
from support.osv import affected, record
from warmgraph.kg import KnowledgeGraph
from warmgraph.service import app
from warmgraph.service.access.in_flight import InFlightRequests
from warmgraph.service.access.tokens import Tokens
from warmgraph.service.advisories.manager import AdvisoryManager
from warmgraph.service.operations.ontology_file import OntologyFile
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


def held(graph, tokens, file):
    """Return all that should outlast a restart."""
    return {
        "snapshots": {each.id: (each.names, each.state == "revoked") for each in graph.snapshots()},
        "tokens": [token["id"] for token in tokens.listing()],
        "advisories": list(graph.tree.advisories.by_id),
        "ontology": graph.ontology.etag,
        "versions": [version.tag for version in file.versions.newest_first()],
    }


def in_memory(service):
    return held(service.graph, service.tokens, service.editor.file)


def after_restart(service):
    """Return what a service would hold if it started from a copy of the state directory."""
    with TemporaryDirectory() as folder:
        copy = shutil.copytree(service.state.place_for("format").parent, Path(folder, "state"))
        with closing(State(copy)) as state:
            file = OntologyFile(service.settings, state)
            graph = KnowledgeGraph(file.read_at_start())
            archive = Archive(state, graph)
            archive.load()
            for snapshot in graph.snapshots():
                for name, digest in snapshot.recipe.files:
                    assert os.path.exists(archive.path_of(digest, name))
            AdvisoryManager(state, graph, None, None, None, None)
            tokens = Tokens(state, graph.ontology, InFlightRequests())
            return held(graph, tokens, file)


@pytest.fixture
async def served(tmp_path, monkeypatch):
    monkeypatch.setattr(app, "_chores", lambda *_: {})  # so that only the test saves what is late
    async with scripted_service(tmp_path) as scripted:
        transport = httpx.ASGITransport(create_app(scripted.service, None))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            yield scripted.service, http


async def change_despite_failures(served, number, method, path, **body):
    """Make a change, with each step failing in turn until its reply says that it was made."""
    service, http = served
    before = in_memory(service)
    for step in count():
        with failing(step, number):
            reply = await http.request(method, path, **body)
        if reply.is_success:
            break
        assert reply.json()["code"] in (REFUSALS[number], "ontology_not_writable"), reply.text
        assert in_memory(service) == before == after_restart(service), (path, step)
    assert step or reply.status_code == 202, "no failure reached it"
    if reply.status_code == 202:
        assert after_restart(service) == before
        await service.state.save_deferred()
    assert before != in_memory(service) == after_restart(service), (path, step)


@pytest.mark.parametrize("number", [errno.ENOSPC, pytest.param(errno.EIO, marks=pytest.mark.slow)])
async def test_a_change_to_snapshots_is_whole_and_lasting_or_refused_and_absent(served, number):
    for method, path, body in CHANGES:
        await change_despite_failures(served, number, method, path, json=body)


@pytest.mark.parametrize("number", REFUSALS)
@pytest.mark.slow
async def test_so_is_a_change_to_the_ontology_tokens_or_advisories(served, number):
    service, http = served
    change = partial(change_despite_failures, served, number)
    first = service.graph.ontology
    text = f'{first.text}\n:team a :Principal ; :name "team" ; :may :Execute .'
    await http.put("/ontology?dry_run=1", content=text)  # so that no failure is the checker's
    await change("PUT", "/ontology", content=text)
    await change("POST", "/tokens", json={"principal": "team"})
    await change("DELETE", "/tokens/team")
    await change("POST", "/advisories", json=record(affected("leaf", "introduced 0"), id="A-1"))
    await change("DELETE", "/advisories/A-1")
    edited = service.graph.ontology.etag
    await http.put("/ontology", content=first.text)
    await change("POST", f"/ontology/versions/{edited}/restore")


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
    assert run.json()["snapshot"] not in after_restart(service)["snapshots"]
    with failing(0, errno.ENOSPC):
        assert (await http.post("/snapshots", json={"imports": ["wave"]})).status_code == 503
    assert (await http.post("/snapshots", json={"imports": ["wave"]})).status_code == 200
    assert run.json()["snapshot"] in after_restart(service)["snapshots"]
