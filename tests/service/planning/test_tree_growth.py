"""The tree grows by itself, and imports that cannot be done ahead are left to each child."""

import subprocess

import pytest
from support.answers import add_turtle, asking_if_preloaded, column, output, refusal, rows
from support.services import RunningService, in_background, wait_for
from support.wheels import Interpreter

SLOW = "import time; time.sleep(0.15)\n"
MODULES = {
    "slow": SLOW,
    "slower": f"import slow\n{SLOW}",
    "apart": SLOW,
    "quick": "",
    "bulky": f"{SLOW}DATA = b'x' * (100 << 20)",
    "prints": f"{SLOW}print('hello')",
    "warns": f"{SLOW}import warnings; warnings.warn('old')",
    "fails": f"{SLOW}raise ImportError('broken')",
    "threads": f"{SLOW}import threading\n"
    "threading.Thread(target=time.sleep, args=[30], daemon=True).start()",
    "noisy": "print('noise')",
    "loud": "print('loud')",
    "asks": "import subprocess; subprocess.run(['true'])",
    "breaks": "import os; os.system('sleep 9 &')",
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    guests = Interpreter(tmp_path_factory.mktemp("guests"))
    guests.install("modules", "1.0", {f"{name}.py": code for name, code in MODULES.items()})
    return guests.python


@pytest.fixture(scope="module")
def service(python):
    with RunningService("--python", python) as started:
        yield started


def is_preloaded(service, module):
    return output(service, asking_if_preloaded(module)) == "True"


def grow(service, module):
    wait_for(lambda: is_preloaded(service, module), f"a snapshot for {module}")
    return service.client.snapshot(service.execute(f"import {module}").snapshot)


def unpreloadable(service):
    found = rows(service.client.query("unpreloadable"))
    return {row["module"]: row["reason"] for row in found if not row["layer"]}


def grown(service):
    return [each["imports"] for each in service.client.snapshots() if not each["declared"]]


@pytest.mark.slow
def test_slow_imports_earn_snapshots_under_their_dependencies(new_service, python):
    service = new_service("--python", python)
    assert not any(is_preloaded(service, "quick") for _ in range(10))
    slow, apart, slower = (grow(service, module) for module in ("slow", "apart", "slower"))
    assert slow["parent"] == apart["parent"] == service.client.snapshot("base")["id"]
    assert slower["parent"] == slow["id"]
    assert grown(service) == [["slow"], ["apart"], ["slower"]]
    assert service.execute("import slow, json").snapshot == slow["id"]


@pytest.mark.slow
def test_growth_stays_within_the_memory_budget_and_evicts_nothing(new_service, python):
    service = new_service("--python", python, parents_memory_mb=80)
    slow = grow(service, "slow")
    assert not any(is_preloaded(service, "bulky") for _ in range(10))
    assert grown(service) == [["slow"]]
    assert service.client.snapshot(slow["id"])["parents"] == slow["parents"]
    assert grow(service, "apart")["live"]


@pytest.mark.slow
def test_growth_can_be_turned_off_and_imports_still_warms(new_service, python):
    service = new_service("--python", python, grow="false")
    assert not any(is_preloaded(service, "slow") for _ in range(6))
    assert [service.execute("", imports=["slow"]).warm for _ in range(2)] == [False, True]
    assert is_preloaded(service, "slow")


def test_an_import_that_starts_a_program_is_preloaded(service):
    assert service.execute("", imports=["asks"]).ok
    assert is_preloaded(service, "asks")


def test_a_declared_snapshot_that_cannot_become_a_parent_is_passed_over(service):
    add_turtle(service, ':b a :WarmSnapshot ; :name "b" ; :derivedFrom :base ; :imports "breaks" .')
    assert output(service, "import breaks; print(1)") == "1"
    assert "breaks" in unpreloadable(service)


def test_a_snapshot_with_setup_is_used_only_by_name(service):
    made = service.client.create_snapshot("mine", imports=["quick"], setup="x = 1")
    assert service.execute("import quick").snapshot != made["id"]
    assert {service.execute("import slow", snapshot="mine").snapshot for _ in range(5)} == {
        made["id"]
    }


@pytest.mark.parametrize(
    ("module", "reason"),
    [("prints", "hello"), ("warns", "prints or warns"), ("fails", "broken"), ("threads", "thread")],
)
def test_an_unfit_import_is_recorded_and_behaves_as_in_python(service, python, module, reason):
    code = f"import {module}, threading; print(threading.active_count())"
    plain = subprocess.run([python, "-c", code], capture_output=True, text=True)

    def run_and_look():
        result = service.execute(code)
        assert (result.exit_code, result.stdout) == (plain.returncode, plain.stdout)
        assert result.stderr.splitlines()[-1:] == plain.stderr.splitlines()[-1:]
        return unpreloadable(service).get(module)

    assert reason in wait_for(run_and_look, "the record")
    assert run_and_look()
    assert [module] not in grown(service)


def test_callers_who_ask_for_an_unfit_import_together_all_get_their_run(service):
    runs = [in_background(output, service, "import noisy", imports=["noisy"]) for _ in range(6)]
    assert [run.result(60) for run in runs] == ["noise"] * 6


def test_a_declared_snapshot_with_an_unfit_import_is_passed_over(service):
    add_turtle(service, ':l a :WarmSnapshot ; :name "l" ; :derivedFrom :base ; :imports "loud" .')
    assert output(service, "import loud") == "loud"
    assert "loud" in refusal(service.execute, "", snapshot="l").detail


def test_setup_that_breaks_an_import_does_not_count_against_it_elsewhere(service):
    made = service.client.create_snapshot(setup="import sys; sys.modules['apart'] = None")
    assert output(service, "print(1)", snapshot=made["id"], imports=["apart"]) == "1"
    assert "apart" in column(service.client.query("unpreloadable"), "module")
    assert "apart" not in unpreloadable(service)
