"""Edits of the ontology are visible, reversible, and destroy nothing."""

import json
import os
import random
import shutil
import signal
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import httpx
import pytest
import rdflib
from support.answers import output, printed, refusal
from support.needs import CHECKOUT
from support.services import RunningService, in_background, wait_for
from warmgraph.client import Client, WarmgraphError
from warmgraph.kg import OntologyError
from warmgraph.kg.core import ontology as checking
from warmgraph.service.operations import ontology_editor, ontology_file
from warmgraph.service.operations.ontology_file import OntologyFile
from warmgraph.service.operations.ontology_imports import ImportReader
from warmgraph.service.schema.refusals import Refusal, as_refusal
from warmgraph.service.settings import Settings
from warmgraph.service.state import State

PREFIXES = "@prefix : <urn:warmgraph:> . @prefix owl: <http://www.w3.org/2002/07/owl#> .\n"
BARE = f"{PREFIXES}<> owl:imports :release .\n"
MAIN = f"{BARE}<> owl:imports <teams.ttl> .\n"
TEAMS = f'{PREFIXES}:finance a :Principal ; :name "finance" ; :may :Execute, :CreateSnapshot .\n'
NAMESAKE = TEAMS.replace(":finance", ":contractor")


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    return tmp_path_factory.mktemp("repo")


@pytest.fixture(scope="module")
def running(repo):
    (repo / "wg.ttl").write_text(MAIN)
    (repo / "teams.ttl").write_text(TEAMS)
    with RunningService("--ontology", repo / "wg.ttl", log_level="warning") as started:
        started.first = started.client.ontology().etag.strip('"')
        yield started


@pytest.fixture
def service(running):
    yield running
    running.client.restore_ontology(running.first)


def member(service):
    return Client(service.url, service.client.create_token("finance"))


def save(service, file, text):
    """Save a file, and return once the service has read it."""
    file.write_text(text)
    service.client.ontology()


@pytest.mark.slow
def test_every_change_of_meaning_is_reported_logged_and_kept(service):
    added = """:agent :may :Administer ; :maxQueued 9 . <> :withholds
        [ rdf:subject :default ; rdf:predicate :requires ; rdf:object :Confined ] .
        [] a :PackageBan ; :requirement "absent-1.0" .
        :pay a :WarmSnapshot ; :derivedFrom :base ; :setup "PW = 'hunter2'" ."""
    text = f"{MAIN}@prefix rdf: <{rdflib.RDF}> .\n{added}"
    foreseen = service.client.apply_ontology(text, dry_run=True)
    changes = {
        (c["subject"], c["property"]): (c["before"], c["after"]) for c in foreseen["changes"]
    }
    assert changes[":agent", ":may"] == ([":Execute"], [":Administer", ":Execute"])
    assert changes[":agent", ":maxQueued"] == ([], ["9"])
    assert changes[":default", ":requires"] == ([":Confined", ":NativeRuntime"], [":NativeRuntime"])
    assert foreseen["bans"] == [{"requirement": "absent-1.0", "change": "added", "matches": []}]
    assert 'Did you mean "absent==1.0"?' in foreseen["warnings"][0]
    assert service.client.apply_ontology(text) == foreseen | {"applied": True}
    assert service.client.apply_ontology(f"{text}# a comment", dry_run=True)["changes"] == []

    new, old = service.client.ontology_versions()[:2]
    assert (new["author"], new["source"], new["current"]) == ("admin", "api", True)
    assert service.client.ontology_version(new["tag"]).text == text
    assert service.client.ontology_version(new["tag"], "teams.ttl").text == TEAMS
    assert service.client.ontology_changes(new["tag"], old["tag"]) == foreseen["changes"]
    assert '":Administer"' in service.log().rpartition("ontology applied")[2]
    assert "hunter2" not in service.log() + json.dumps(new)
    with member(service) as finance:
        assert refusal(finance.ontology_version, new["tag"]).status == 403
    assert refusal(service.client.restore_ontology, "0" * 32).code == "unknown_version"
    assert refusal(service.client.restore_ontology, old["tag"], old["tag"]).status == 412


@pytest.mark.slow
def test_an_absent_principal_loses_nothing_and_a_namesake_inherits_nothing(service, repo):
    with member(service) as finance:
        payroll = finance.create_snapshot("payroll", setup="PW = 1")
        workspace = finance.workspace()
        workspace.execute("kept = 7")
        foreseen = service.client.apply_ontology(BARE, dry_run=True)
        assert foreseen["tokens"]["suspended"]["finance"] >= 1
        assert [each["id"] for each in foreseen["workspaces"]["suspended"]] == [workspace.id]

        save(service, repo / "teams.ttl", NAMESAKE)
        assert refusal(finance.execute, "").status == 401
        with member(service) as namesake:
            for ref in ("payroll", payroll["id"]):
                assert refusal(namesake.execute, "PW", snapshot=ref).code == "unknown_snapshot"
            assert refusal(namesake.attach, workspace.id).code == "unknown_workspace"
            own = namesake.create_snapshot("payroll", setup="PW = 1")
            assert own["id"] != payroll["id"]
            assert namesake.execute("PW", snapshot="payroll").snapshot == own["id"]

        report = service.client.restore_ontology(service.first)
        assert (repo / "teams.ttl").read_text() == TEAMS
        assert report["principals"] == {"added": ["finance"], "removed": ["finance"]}
        assert [each["id"] for each in report["workspaces"]["resumed"]] == [workspace.id]
        assert workspace.execute("kept").result == "7"
        assert finance.execute("PW", snapshot="payroll").snapshot == payroll["id"]
        workspace.close()
    restored, saved = service.client.ontology_versions()[:2]
    assert (restored["source"], restored["tag"]) == ("restore", service.first)
    assert (saved["source"], saved["author"]) == ("file", None)


@pytest.mark.slow
def test_a_teams_name_for_a_shared_snapshot_is_its_own(service):
    declared = f'{MAIN}:etl a :WarmSnapshot ; :name "etl" ; :derivedFrom :base ; :imports "csv" .'
    with member(service) as finance:
        made = finance.create_snapshot("etl", imports=["sqlite3"])
        assert (made["names"], made["owner"]) == (["etl"], None)
        assert "etl" in [each["name"] for each in finance.snapshots()]
        with Client(service.url, service.client.create_token("agent")) as agent:
            assert "etl" not in json.dumps(agent.snapshots())
        assert service.client.apply_ontology(declared)["snapshots"]["added"] == ["etl"]
        assert finance.execute("", snapshot="etl").snapshot == made["id"]
        finance.delete_snapshot("etl")
        assert finance.snapshot("etl")["declared"]
        assert refusal(finance.delete_snapshot, made["id"]).status == 403


@pytest.mark.slow
def test_a_ban_reports_the_workspaces_that_it_ends(service):
    text = f'{MAIN}[] a :PackageBan ; :requirement "packaging>1" .'
    id = service.client.workspace().id
    foreseen = service.client.apply_ontology(text, dry_run=True)
    assert foreseen["bans"][0]["matches"] == ["snapshot base", f"workspace {id}"]
    assert [each["id"] for each in foreseen["workspaces"]["ended"]] == [id]
    service.client.apply_ontology(text)
    stopped = service.client.attach(id)
    assert refusal(stopped.execute, "").code == "workspace_ended" and id in service.log()
    assert "are kept, but no process may start" in refusal(stopped.download, "a").detail
    lifted = printed(service, "ontology", "restore", service.first, "--dry-run")
    assert "ban packaging>1: removed. It matches snapshot base." in lifted
    assert ':requirement "packaging>1"' in printed(service, "ontology", "diff", service.first)
    assert service.first in printed(service, "ontology", "versions")

    service.stop()
    done = service.cli("run", "-c", "print(1)")
    service.start()
    assert done.returncode != 0 and b"packaging>1" in done.stderr


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:ConjunctiveGraph")
def test_other_syntaxes_are_given_and_taken_and_the_file_keeps_its_own(service, repo):
    for kind in ("application/rdf+xml", "application/ld+json"):
        given = service.http.get("/ontology", headers={"Accept": kind})
        assert given.headers["Content-Type"].startswith(kind)
        assert len(rdflib.Graph().parse(data=given.text, format=kind)) == 2
    assert service.client.apply_ontology(given.text)["changes"] == []
    assert len(rdflib.Graph().parse(repo / "wg.ttl", format="turtle")) == 2
    assert service.http.get("/ontology", headers={"Accept": "application/json"}).text.startswith(
        "@"
    )


@pytest.mark.slow
def test_a_bad_file_at_the_start_leaves_the_last_good_version_serving(service, repo):
    def health():
        (check,) = [
            each for each in service.client.doctor()["checks"] if each["name"] == "ontology"
        ]
        return check["status"], "warmgraph_ontology_refused 1" in service.http.get("/metrics").text

    save(service, repo / "teams.ttl", NAMESAKE)
    with member(service) as namesake:
        namesake.create_snapshot("theirs", setup="PW = 2")
        shared = namesake.create_snapshot("alias", imports=["csv"])["id"]
    service.stop()
    (repo / "teams.ttl").write_text(f"{TEAMS}:x a :Polcy .")
    service.start()
    assert health() == ("fail", True)
    with member(service) as namesake:
        assert namesake.execute("PW", snapshot="theirs").result == "2"
        assert namesake.snapshot("alias")["id"] == shared
    service.client.restore_ontology(service.first)
    assert health() == ("ok", False)
    assert ":Polcy" in (repo / "teams.ttl.refused").read_text()
    with member(service) as finance:
        assert refusal(finance.snapshot, "theirs").code == "unknown_snapshot"


@pytest.mark.slow
def test_killing_the_service_loses_no_acknowledged_edit(service):
    texts = [f"{MAIN}:agent :maxQueued {number} ." for number in (1, 2)]
    for text in texts:  # so that the checks are cached, and the time goes to writing
        service.client.apply_ontology(text)
    chance = random.Random(17)

    def edit(acknowledged):
        with suppress(WarmgraphError, httpx.HTTPError):
            while True:
                reply = service.http.put("/ontology", content=texts[len(acknowledged) % 2])
                acknowledged.append(reply.raise_for_status().headers["ETag"].strip('"'))

    for _ in range(2):
        before, acknowledged = len(service.client.ontology_versions()), []
        editing = in_background(edit, acknowledged)
        wait_for(acknowledged.__len__, "an edit")
        time.sleep(chance.random() / 5)
        service.process.send_signal(signal.SIGKILL)
        editing.result(30)
        versions = service.restart().client.ontology_versions()[::-1][before:]
        assert [each["tag"] for each in versions][: len(acknowledged)] == acknowledged
        assert {each["author"] for each in versions} == {"admin"}
        assert service.client.ontology().etag == f'"{versions[-1]["tag"]}"'
        assert output(service, "print(1)") == "1"


@pytest.fixture
def disk(tmp_path):
    """An OntologyFile that has started on MAIN and TEAMS, and a way to start it again."""
    (tmp_path / "wg.ttl").write_text(MAIN)
    (tmp_path / "teams.ttl").write_text(TEAMS)
    settings = Settings(state_dir=tmp_path / "state", ontology=tmp_path / "wg.ttl")
    with closing(State(settings.state_dir)) as state:

        def start():
            file = OntologyFile(settings, state)
            ontology = file.read_at_start()
            file.record_start(ontology)
            return file, ontology

        yield SimpleNamespace(start=start, first=start()[1], state=state)


@pytest.mark.parametrize("is_crash", [True, False])
@pytest.mark.slow
def test_a_restore_that_is_cut_short_is_finished_or_undone(disk, tmp_path, monkeypatch, is_crash):
    (tmp_path / "wg.ttl").write_text(f"{MAIN}# later")
    (tmp_path / "teams.ttl").write_text(NAMESAKE)
    file, later = disk.start()

    def fail(contents, mode):
        if is_crash:
            (tmp_path / "teams.ttl").write_text(TEAMS)
            raise KeyboardInterrupt
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt if is_crash else Refusal):
        patch.setattr(ontology_file, "change_files", fail)
        file.save(file.new_version(later, disk.first, "restore"), disk.first, later)
    file, serving = disk.start()
    assert serving.etag == (disk.first if is_crash else later).etag
    sources = [each.source for each in file.versions.newest_first()]
    assert sources == (["restore", "start", "start"] if is_crash else ["start", "start"])


@pytest.mark.slow
def test_a_file_that_the_first_release_served_still_serves(tmp_path):
    shutil.copytree(CHECKOUT / "tests/promises/state-1", tmp_path / "state")
    with (tmp_path / "state/ontology_capability.ttl").open("a") as text:
        text.write('[] a :PackageBan ; :requirement "six==1,==2" .')
    with closing(State(tmp_path / "state")) as state:
        for _ in range(2):
            file = OntologyFile(Settings(state_dir=state.path), state)
            file.record_start(ontology := file.read_at_start())
            assert "six==1,==2" in ontology.bans and "can match no version" in str(file.fault)


def test_a_text_sent_to_the_service_imports_only_rdf_files_beside_the_ontology(tmp_path):
    folder = tmp_path / "repo"
    (folder / "more").mkdir(parents=True)
    for name in ("outside.ttl", "repo/more/teams.ttl", "repo/token", "repo/wg.ttl"):
        (tmp_path / name).write_text(name)
    (folder / "link.ttl").symlink_to(tmp_path / "outside.ttl")
    (folder / "secret.ttl").symlink_to(folder / "token")
    os.mkfifo(folder / "pipe.ttl")
    sent = ImportReader(folder / "wg.ttl", already_imported=())
    outside = ("../outside.ttl", "../absent.ttl", str(tmp_path / "outside.ttl"), "link.ttl")
    for name in (*outside, "token", "secret.ttl"):
        with pytest.raises(OntologyError, match="may not import"):
            sent(name)
    for name in ("absent.ttl", "pipe.ttl", "nul\0.ttl"):
        with pytest.raises(OntologyError, match="cannot be read"):
            sent(name)
    assert (sent("more/teams.ttl"), sent("wg.ttl")) == (b"repo/more/teams.ttl", b"")
    for known in (None, ["../outside.ttl"]):
        assert ImportReader(folder / "wg.ttl", known)("../outside.ttl") == b"outside.ttl"


def test_a_killed_checker_is_a_503(monkeypatch):
    monkeypatch.setattr(checking, "worker_command", lambda *_: ["sh", "-c", "kill -9 $$"])
    with pytest.raises(checking.CheckerLost) as caught:
        checking.Ontology.parse("# never checked before")
    assert as_refusal(caught.value).status == 503


@pytest.mark.slow
async def test_a_saved_file_is_tried_again_if_the_index_was_down(scripted, monkeypatch):
    editor, graph = scripted.service.editor, scripted.service.graph

    async def unreachable(*_, strict):
        raise Refusal("index_unreachable", "It is down.", "Wait.")

    monkeypatch.setattr(ontology_editor, "_RETRY_S", 0)
    editor.file.path.write_text(BARE)
    with monkeypatch.context() as patch:
        patch.setattr(ontology_editor, "resolve_declared", unreachable)
        await editor.follow_file()
    assert editor.file.fault and graph.ontology.text != BARE
    await editor.follow_file()
    assert editor.file.fault is None and graph.ontology.text == BARE
