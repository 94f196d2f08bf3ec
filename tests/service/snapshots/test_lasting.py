"""What outlasts a restart, a crash, an export, and a change of the guests' interpreter."""

import itertools
import random
import shutil
import signal
import time

import pytest
from support.answers import add_turtle, column, output, refusal
from support.services import in_background, wait_for
from support.wheels import Interpreter
from warmgraph.client import ConnectionLost, Unreachable
from warmgraph.kg import shipped_text

AWKWARD = 'TEXT = """a\\\\b \\"\'\r\n é"""\n'


def summary(service):
    fields = ("id", "name", "parent", "imports", "state", "policy")
    return sorted([each[field] for field in fields] for each in service.client.snapshots())


def plant(service):
    create = service.client.create_snapshot
    create('"top"', setup=AWKWARD, files={"d/data": b"\0\1"}, policy="light")
    create("leaf", parent='"top"', imports=["csv"])
    create("gone", setup="1")
    create("bad", setup="2")
    service.client.delete_snapshot("gone")
    service.client.revoke("bad")
    service.client.revoke("plotting")
    return summary(service), output(service, "print(ascii(TEXT))", snapshot="leaf")


@pytest.mark.slow
def test_snapshots_survive_a_restart_and_a_damaged_file(new_service):
    service = new_service()
    planted, text = plant(service)
    (service.state_dir / "files" / ("0" * 64)).write_text("left by a crash")
    assert summary(service.restart()) == planted
    assert len(list(service.state_dir.glob("files/*"))) == 1
    (service.state_dir / "snapshots" / "cut.ttl").write_text("@prefix : <")
    assert summary(service.restart()) == planted
    assert "cut.ttl is damaged" in service.log()
    assert output(service, "print(ascii(TEXT))", snapshot="leaf") == text
    assert output(service, "print(list(open('d/data', 'rb').read()))", snapshot="leaf") == "[0, 1]"


@pytest.mark.slow
def test_an_export_applies_here_and_elsewhere(new_service):
    first, second = new_service(), new_service()
    planted, text = plant(first)
    export = first.client.ontology(include_snapshots=True).text
    for service in (first, second):
        service.client.apply_ontology(export)
        assert summary(service) == planted
    # The file would only revoke it again at the next start.
    assert refusal(second.client.reinstate, "bad").code == "snapshot_declared"
    assert refusal(second.execute, "", snapshot="leaf").code == "snapshot_file_missing"
    shutil.copytree(first.state_dir / "files", second.state_dir / "files")
    assert output(second, "print(ascii(TEXT))", snapshot="leaf") == text


@pytest.mark.slow
def test_a_changed_interpreter_replaces_parents_and_keeps_ids(new_service, tmp_path):
    guests = Interpreter(tmp_path / "venv")
    guests.install("rates", "1.0")
    service = new_service("--python", guests.python)
    made = service.client.create_snapshot("mine", imports=["rates"], setup="import rates")
    add_turtle(
        service,
        """:later a :WarmSnapshot ; :name "later" ; :derivedFrom :base ; :imports "later" .
        [] a :PackageBan ; :requirement "rates==3.0" .""",
    )
    assert refusal(service.execute, "", snapshot="later").code == "snapshot_unavailable"
    assert service.execute("import pandas").error["type"] == "ModuleNotFoundError"

    def held():
        return set(column(service.client.query("holders", package="rates"), "held"))

    assert held() == {"1.0"}
    guests.install("later", "1.0")
    guests.install("rates", "2.0")
    wait_for(lambda: held() == {"2.0"}, "the change to be seen")
    result = service.execute("print(rates.VERSION)", snapshot="mine")
    assert (result.stdout, result.snapshot) == ("2.0\n", made["id"])
    assert service.execute("", snapshot="later").ok
    guests.install("rates", "3.0")
    wait_for(lambda: held() == {"3.0"}, "the banned version to be seen")
    assert refusal(service.execute, "", snapshot="mine").status == 410
    shutil.rmtree(tmp_path / "venv")
    wait_for(lambda: "was not found" in service.log(), "the loss to be seen")
    Interpreter(tmp_path / "venv").install("rates", "4.0")
    wait_for(lambda: held() == {"4.0"}, "the new interpreter to be seen")
    assert output(service, "print(rates.VERSION)", snapshot="mine") == "4.0"


def until_killed(step, numbers):
    """The numbers whose step was acknowledged."""
    done = []
    with pytest.raises((ConnectionLost, Unreachable)):
        for number in numbers:
            step(number)
            done.append(number)
    return done


@pytest.mark.timeout(400)  # it starts the service seven times
@pytest.mark.slow
def test_kill_9_loses_nothing_that_was_acknowledged(new_service):
    service, chance = new_service(), random.Random(4)
    texts = [f"{shipped_text()}# edition {number}\n" for number in range(3)]
    for text in texts:  # once checked, an edit is quick, so that kills land among its writes
        service.client.apply_ontology(text)
    numbers, made, edition = itertools.count(), [], 2

    def create(number):
        service.client.create_snapshot(
            f"s{number}", setup=f"N = {number}", files={"f": f"{number}"}
        )
        if number % 3 == 1:
            service.client.revoke(f"s{number}")
        elif number % 3 == 2:
            service.client.delete_snapshot(f"s{number}")

    def edit(number):
        service.client.apply_ontology(texts[number % 3])

    create(next(numbers))  # on a slow machine, no kill may leave time for one
    made.append(0)
    for _ in range(6):
        creating = in_background(until_killed, create, numbers)
        editing = in_background(until_killed, edit, itertools.count(edition + 1))
        time.sleep(chance.uniform(0.2, 1.2))
        service.process.send_signal(signal.SIGKILL)
        made += creating.result(60)
        last = [edition, *editing.result(60)][-1]
        service.restart(signal.SIGKILL)
        edition = texts.index(service.client.ontology().text)
        assert edition in (last % 3, (last + 1) % 3)
        states = {each["name"]: each["state"] for each in service.client.snapshots()}
        expected = [("ready", "revoked", None)[number % 3] for number in made]
        assert [states.get(f"s{number}") for number in made] == expected
    assert "damaged" not in service.log()
    newest = max(number for number in made if number % 3 == 0)
    code = "print(N, open('f').read())"
    assert output(service, code, snapshot=f"s{newest}") == f"{newest} {newest}"


@pytest.mark.slow
def test_own_modules_and_remaining_names_outlast_a_restart(new_service):
    service = new_service()
    recipe = {"files": {"helper.py": "X = 1"}, "imports": ["helper"]}
    for name in ("kept", "scratch"):
        service.client.create_snapshot(name, **recipe)
    service.client.delete_snapshot("scratch")
    service.restart()
    assert service.client.snapshot("kept")["names"] == ["kept"]
    assert service.execute("import helper; print(helper.X)", snapshot="kept").stdout == "1\n"
