"""Inspect and deepagents, against a real service.

The tests themselves are in frameworks/. Each file there runs in a pytest of its own, which has the
libraries of requirements-frameworks.txt first on its path.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.manual import example
from support.needs import CHECKOUT, lacking
from support.services import RunningService

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# It has what requirements-frameworks.txt lists.
LIBRARIES = CHECKOUT / ".venv/frameworks"
TESTS = Path(__file__).with_name("frameworks")
LIMITED = """
:limited a :Principal ; :name "limited" ; :may :Execute ; :maxTimeoutS 60 .
"""


@pytest.fixture(scope="module")
def service():
    """One of their own, since they check that no workspace is left. `limited` has a quota."""
    with RunningService() as running:
        running.client.apply_ontology(running.client.ontology().text + LIMITED)
        yield running


@pytest.fixture
def outcomes_of(service, tmp_path):
    """Runs one file of frameworks/, which must not fail, and counts its tests by outcome."""
    if not (LIBRARIES / ".ready").exists():
        lacking("the frameworks are not installed: run `make frameworks`")
    # Nothing is inherited, so no key, proxy or tracing setting of the developer's is either.
    env = {
        "PATH": "/usr/bin:/bin",
        "HOME": str(tmp_path),
        "PYTHONPATH": str(LIBRARIES),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "WARMGRAPH_URL": service.url,
        "WARMGRAPH_TOKEN": service.token,
        "LIMITED_TOKEN": service.client.create_token("limited"),
    }

    def run(name):
        command = [sys.executable, "-m", "pytest", "-q", TESTS / name, f"--confcutdir={TESTS}"]
        command += ["-p", "no:cacheprovider"]
        command += ["-p", "asyncio", "-p", "timeout", "-p", "support.frameworks_plugin"]
        # deepagents' suite is imported along with others, which have these two marks.
        command += [f"--basetemp={tmp_path / 'tests'}", "-o", "markers=benchmark\nvcr"]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        counts = re.findall(r"(\d+) (passed|skipped|xfailed|xpassed)", done.stdout.splitlines()[-1])
        return {outcome: int(count) for count, outcome in counts}

    return run


def test_deepagents_own_suite_passes(outcomes_of):
    assert outcomes_of("deepagents_suite.py") == {"passed": 86}


def test_inspects_own_suite_passes_but_for_a_second_user(outcomes_of):
    assert outcomes_of("inspect_suite.py") == {"passed": 47, "xfailed": 3}


def test_deepagents_runs_the_guides_agent_and_our_own_cases(outcomes_of, tmp_path):
    (tmp_path / "guide.py").write_text(example("deepagents-agent"))
    assert outcomes_of("deepagents_cases.py").keys() == {"passed"}


def test_inspect_runs_the_guides_task_and_our_own_cases(outcomes_of, tmp_path):
    (tmp_path / "guide.py").write_text(example("inspect-task"))
    (tmp_path / "warmgraph.yaml").write_text("env: {FROM: the file}")
    assert outcomes_of("inspect_cases.py").keys() == {"passed"}
