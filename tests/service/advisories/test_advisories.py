"""Advisories and bills of materials, on a real service with real packages."""

import json

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from packageurl import PackageURL
from support.answers import column, printed, refusal
from support.osv import affected, record
from support.services import RunningService
from support.wheels import Interpreter, build_wheel, only_from

LEFTPAD = affected("LeftPad", "introduced 0", "fixed 1.1")
BAD = record(LEFTPAD, summary='It "steals" keys')


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advisories")
    for version in ("1.0", "1.1", "2.0"):
        build_wheel(folder / "wheels", "leftpad", version)
    guests = Interpreter(folder / "python")
    guests.install("own-tool", "1!2.0+cpu")
    with RunningService("--python", guests.python, env=only_from(folder / "wheels")) as service:
        service.client.create_snapshot("old", packages=["leftpad==1.0"])
        service.client.create_snapshot("child", parent="old", setup="1")
        service.client.create_snapshot("new", packages=["leftpad==1.1"])
        yield service


@pytest.fixture
def wg(running):
    yield running.client
    for each in running.client.advisories():
        running.client.delete_advisory(each["id"])


def names(snapshots):
    return [each["name"] for each in snapshots]


def outcome(wg, content):
    (described,) = wg.apply_advisories(content)["advisories"]
    return described["outcome"], wg.snapshot("old")["state"]


def test_a_record_revokes_snapshots_ends_workspaces_and_keeps_the_version_out(wg):
    exposed = wg.workspace()
    exposed.execute("import leftpad", packages=["leftpad==1.0"])
    spared = wg.workspace(snapshot="new")
    spared.execute("import leftpad")
    both = record(affected("leftpad", "introduced 0"), affected("own-tool", "introduced 0"))
    assert wg.apply_advisories(both, dry_run=True)["exposed_runs"] == 2  # each counts once
    dry = wg.apply_advisories(BAD, dry_run=True)
    assert wg.advisories() == [] and wg.snapshot("old")["state"] == "ready"

    report = wg.apply_advisories(BAD)
    assert report == dry | {"applied": True}
    admin = {"principal": "admin", "runs": 1, "iri": "urn:warmgraph:principal:admin"}
    assert (report["exposed_runs"], report["exposed"]) == (1, [admin])
    assert report["bans"] == ["leftpad<=1.1,!=1.1"]
    assert names(report["revoked"]) == ["old", "child"]
    assert report["workspaces"] == [{"id": exposed.id, "owner": "admin"}]
    reason = "leftpad 1.0 is banned by advisory x_TEST-1"
    for denied in (
        refusal(wg.execute, "", snapshot="child"),
        refusal(wg.execute, "", packages=["leftpad==1.0"]),
        refusal(wg.reinstate, "old"),
        refusal(exposed.execute, ""),
    ):
        assert reason in denied.detail
    assert not wg.snapshot("old")["live"] and spared.execute("import leftpad").ok
    in_graph = wg.sparql("SELECT ?why { ?ban a :Advisory, :PackageBan ; rdfs:comment ?why }")
    assert column(in_graph, "why") == [BAD["summary"]]

    assert names(wg.delete_advisory("x_TEST-1")["reinstated"]) == ["old", "child"]
    assert wg.execute("", snapshot="child").ok
    assert refusal(wg.delete_advisory, "x_TEST-1").code == "unknown_advisory"


@pytest.mark.slow
def test_runs_are_counted_though_nothing_holds_their_version_any_more(wg):
    with wg.workspace() as workspace:
        workspace.execute("import leftpad", packages=["leftpad==2.0"])
    report = wg.apply_advisories(record(affected("leftpad", versions=["2.0"])))
    assert (report["revoked"], report["workspaces"], report["exposed_runs"]) == ([], [], 1)


@pytest.mark.slow
def test_the_latest_modification_of_a_record_is_the_one_in_force(wg):
    narrower = record(affected("leftpad", versions=["0.9"]), modified="2026-01-02T00:00:00.5Z")
    withdrawn = record(LEFTPAD, modified="2026-01-03T00:00:00Z", withdrawn="2026-01-03T00:00:00Z")
    assert outcome(wg, record(affected("leftpad", "introduced 0", ecosystem="npm"))) == (
        "ignored",
        "ready",
    )
    assert outcome(wg, BAD) == ("added", "revoked")
    assert outcome(wg, BAD) == ("unchanged", "revoked")
    assert outcome(wg, narrower) == ("updated", "ready")
    assert outcome(wg, BAD) == ("outdated", "ready")
    assert outcome(wg, BAD | {"modified": "2026-01-02T01:00:00Z"}) == ("updated", "revoked")
    assert outcome(wg, withdrawn) == ("withdrawn", "ready")
    assert outcome(wg, BAD) == ("outdated", "ready")


@pytest.mark.slow
def test_a_list_with_one_bad_record_changes_nothing(wg, running):
    denied = refusal(wg.apply_advisories, [BAD, {"id": "x_TEST-2", "modified": "Monday"}])
    assert denied.code == "invalid_request" and "1.modified" in denied.detail
    assert running.http.post("/advisories", content=b"{").json()["code"] == "malformed_json"
    assert wg.advisories() == []


@pytest.mark.slow
def test_a_record_on_the_interpreters_package_says_that_it_stops_everything(wg):
    report = wg.apply_advisories(record(affected("own_tool", versions=["1!2"])))
    assert "base" in names(report["revoked"]) and "nothing can run" in report["warnings"][-1]
    assert refusal(wg.execute, "").code == "snapshot_revoked"


def test_a_bill_of_materials_passes_its_schema_and_has_what_a_run_sees(wg, running):
    text = printed(running, "snapshot", "sbom", "child")
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    purls = [PackageURL.from_string(each["purl"]) for each in json.loads(text)["components"]]
    code = "import importlib.metadata as m\n"
    code += "print(sorted((d.name, d.version) for d in m.distributions()))"
    seen = wg.execute(code, snapshot="child").stdout.strip()
    assert str([(each.name, each.version) for each in purls]) == seen
    assert [each.name for each in purls] == ["leftpad", "own-tool"]
    assert "cyclonedx" in running.http.get("/snapshots/base/sbom").headers["Content-Type"]


@pytest.mark.slow
def test_advisories_outlast_an_older_ontology_a_restart_and_the_service_itself(running, tmp_path):
    older = running.client.ontology().text
    (tmp_path / "bad.json").write_text(json.dumps(BAD))
    assert "snapshot old" in printed(running, "advisory", "apply", tmp_path)
    running.client.apply_ontology(f"{older}# as it was\n")
    assert running.client.snapshot("old")["state"] == "revoked"
    running.stop()
    alone = running.cli("run", "--snapshot", "old", "-c", "print('ran')")
    assert alone.returncode == 2 and b"banned by advisory" in alone.stderr
    running.start()
    assert running.client.snapshot("old")["state"] == "revoked"
    assert "leftpad<=1.1" in printed(running, "advisory", "list")
    assert "reinstated" in printed(running, "advisory", "delete", "x_TEST-1")
