"""Edits to the ontology of a running service: over HTTP, on disk and from the command line."""

import pytest
from support.answers import add_turtle, column, output, printed, refusal
from support.services import RunningService, wait_for
from warmgraph.kg import shipped_text

SHIPPED = shipped_text()
REPORTS = """
# The finance team's.
:reports a :WarmSnapshot ; :name "reports" ; :derivedFrom :base ;
    :imports "sqlite3", "csv" ; :setup "RATE = 0.19" .
"""
SNAPSHOT = ':x a :WarmSnapshot ; :name "x"'
MISTAKES = {
    "syntax": (
        f"{SHIPPED}:x a :Policy\n  :name 1 .",
        f"Line {SHIPPED.count(chr(10)) + 2}, column 3",
    ),
    "misspelling": (f"{SHIPPED}{SNAPSHOT} ; :derivedfrom :base .", "mean :derivedFrom?"),
    "capability": (f"{SHIPPED}:light :requires :Magic .", "unknown capability, :Magic"),
    "no parent": (f"{SHIPPED}{SNAPSHOT} .", ":x has no parent"),
    "two parents": (f"{SHIPPED}{SNAPSHOT} ; :derivedFrom :base, :numpy .", "more than one"),
    "cycle": (f"{SHIPPED}:base :derivedFrom :numpy .", "cycle"),
    "duplicate": (f'{SHIPPED}:x a :Policy ; :name "light" .', 'Duplicate policy name "light"'),
    "rank": (SHIPPED.replace(":rank 15", ':rank "low"'), ':rank "low"'),
    "empty": ("", "is empty"),
    "no default": (SHIPPED.replace(':name "default"', ':name "x"'), 'no policy named "default"'),
}


@pytest.fixture(scope="module")
def running():
    with RunningService("--allow-unconfined") as started:
        yield started


@pytest.fixture
def service(running):
    yield running
    if running.client.ontology().text != SHIPPED:
        running.client.apply_ontology(SHIPPED)


def file_of(service):
    return service.state_dir / "ontology_capability.ttl"


def names(service):
    return [snapshot["name"] for snapshot in service.client.snapshots()]


def test_an_edit_takes_effect_and_is_kept_byte_for_byte(service):
    before = service.client.ontology()
    text = "\ufeff" + (before.text + REPORTS).replace("\n", "\r\n")
    report = service.client.apply_ontology(text, before.etag)
    assert (report["applied"], report["snapshots"]["added"]) == (True, ["reports"])
    assert output(service, "print(RATE)", snapshot="reports") == "0.19"
    assert service.http.get("/ontology").content == file_of(service).read_bytes() == text.encode()
    stale = refusal(service.client.apply_ontology, before.text, before.etag)
    assert (stale.status, stale.code) == (412, "stale_etag")
    assert "reports" in names(service)


def test_a_dry_run_reports_and_changes_nothing(service):
    before = service.client.ontology()
    text = SHIPPED.replace(":rank 30", ":rank 1").replace(':imports "pandas"', ':imports "csv"')
    text = text.replace(':name "plotting"', ':name "charts"')
    report = service.client.apply_ontology(text, dry_run=True)
    assert not report["applied"]
    assert report["routes"]["trusted"] == {
        "before": ["forkserver", "local"],
        "after": ["local", "forkserver"],
    }
    changed = {change: found for change, found in report["snapshots"].items() if found}
    assert changed == {"added": ["charts"], "rebuilt": ["pandas"], "dropped": ["plotting"]}
    assert (service.client.ontology(), file_of(service).read_text()) == (before, SHIPPED)
    assert service.execute("", policy="trusted").rung == "forkserver"
    assert service.client.apply_ontology(text) == report | {"applied": True}
    assert service.execute("", policy="trusted").rung == "local"


@pytest.mark.parametrize(("text", "message"), MISTAKES.values(), ids=MISTAKES)
@pytest.mark.slow
def test_a_mistake_is_refused_and_the_old_ontology_serves_on(service, text, message):
    refused = refusal(service.client.apply_ontology, text)
    assert (refused.status, refused.code) == (422, "invalid_ontology")
    assert message in str(refused)
    assert service.client.ontology().text == file_of(service).read_text() == SHIPPED
    assert output(service, "print(1)") == "1"


def test_a_new_capability_and_policy_route_with_no_python(service):
    add_turtle(
        service,
        """:Logged a :Capability . :Audited a :Capability ; :implies :Logged .
        :local :hasCapability :Audited .
        :logged a :Policy ; :name "logged" ; :requires :Logged .""",
    )
    assert service.execute("", policy="logged").rung == "local"
    assert refusal(service.execute, "", requires=["Logged"]).code == "no_rung"


def test_running_work_outlasts_its_snapshot_and_its_rung(service):
    add_turtle(service, REPORTS)
    run = service.hold(snapshot="reports")
    service.client.apply_ontology(SHIPPED.replace("15 ; :enabled true", "15 ; :enabled false"))
    assert refusal(service.execute, "").code == "no_rung"
    run.end()
    assert (run.reply.result(60).status, run.reply.result().stdout) == ("ok", "before\nafter\n")


def test_a_changed_recipe_is_warmed_anew_and_the_rest_stay(service):
    add_turtle(service, REPORTS)
    old = service.execute("", snapshot="reports").snapshot
    root = service.client.snapshot("base")["parents"]
    service.client.apply_ontology(SHIPPED + REPORTS.replace("0.19", "0.2"))
    assert output(service, "print(RATE)", snapshot="reports") == "0.2"
    assert old not in column(service.client.query("live_parents"), "id")
    assert service.client.snapshot("base")["parents"] == root != []


def test_the_file_is_reloaded_and_a_broken_one_is_not_lost(service):
    file, broken = file_of(service), SHIPPED + ":half a"
    file.write_text(SHIPPED + REPORTS)
    wait_for(lambda: "reports" in names(service), "the reload")
    file.write_text(broken)
    assert service.client.ontology().text == SHIPPED + REPORTS
    assert "the old ontology serves on. Line" in service.log()
    service.client.apply_ontology(SHIPPED)
    assert file.with_suffix(".ttl.refused").read_text() == broken


def test_an_edit_on_disk_makes_an_etag_stale(service):
    before = service.client.ontology()
    file_of(service).write_text(SHIPPED + REPORTS)
    assert refusal(service.client.apply_ontology, SHIPPED, before.etag).status == 412


@pytest.mark.slow
def test_a_ban_on_the_interpreters_own_package_revokes_everything_until_lifted(service):
    ban, everything = '[] a :PackageBan ; :requirement "packaging>1" .', names(service)
    foreseen = add_turtle(service, ban, dry_run=True)
    assert foreseen["snapshots"]["revoked"] == everything
    assert 'banned by "packaging>1"' in foreseen["reasons"]["base"]
    assert output(service, "print(1)") == "1"
    assert add_turtle(service, ban) == foreseen | {"applied": True}
    assert column(service.client.query("live_parents"), "id") == []
    assert refusal(service.client.reinstate, "base").code == "package_banned"
    assert service.client.ontology(include_snapshots=True).text == SHIPPED + ban
    refused = refusal(service.restart().execute, "")
    assert refused.status == 410 and "packaging>1" in refused.detail
    assert service.client.apply_ontology(SHIPPED)["snapshots"]["reinstated"] == everything
    assert output(service, "print(1)") == "1"


@pytest.mark.slow
def test_the_commands_show_check_and_apply(service, tmp_path):
    file = tmp_path / "mine.ttl"
    file.write_text(printed(service, "ontology", "show") + REPORTS)
    assert "5 snapshots" in printed(service, "ontology", "check", file)
    assert "reports: added" in printed(service, "ontology", "apply", "--dry-run", file)
    assert "reports" not in names(service)
    printed(service, "ontology", "apply", file)
    assert "reports" in names(service)
    file.write_text(MISTAKES["syntax"][0])
    for command in ("check", "apply"):
        done = service.cli("ontology", command, file)
        assert done.returncode == 2 and MISTAKES["syntax"][1] in done.stderr.decode()


@pytest.mark.slow
def test_the_root_serves_without_imports_that_cannot_be_done_ahead(service):
    add_turtle(service, ':base :imports "this", "not_installed" .')
    assert output(service, "print(1)") == "1"
    assert output(service, "import this").startswith("The Zen of Python")
    assert service.execute("import not_installed").error["type"] == "ModuleNotFoundError"
