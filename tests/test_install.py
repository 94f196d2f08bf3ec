"""warmgraph works once installed, far from its checkout. These tests need a package index."""

import os
import shutil
import socket
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from support.needs import lacking
from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
UV = find_uv_bin()
# Every hidden file but .dockerignore, which the wheel holds.
LITTER = shutil.ignore_patterns(".[!d]*", "__pycache__", "*.egg-info", "build", "dist")
AT_THE_BOUNDS = (
    "kg/endpoint/test_query_service.py::test_bad_queries_are_refused_by_name",
    "service/rest/test_connections.py",
    "service/rest/test_large_requests.py::test_every_way_in_gives_the_same_values",
    "service/snapshots/test_indexes.py::test_the_index_outranks_the_extra_ones",
)

# The first run downloads every dependency.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def run(*command, cwd, **extra_env):
    leads_back = ("WARMGRAPH_", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "PYTHONPATH")
    env = {name: value for name, value in os.environ.items() if not name.startswith(leads_back)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # uv compiles nothing, so every process would
    done = subprocess.run(
        command, cwd=cwd, env=env | extra_env, stdin=subprocess.DEVNULL, capture_output=True
    )
    said = (done.stdout[-5000:] + done.stderr).decode(errors="replace")
    assert done.returncode == 0, f"{command} failed:\n{said}"
    return done


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, since a build writes into the tree that it builds."""
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "warmgraph", ignore=LITTER)


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--sdist", "--python", sys.executable, "--out-dir", dist, source, cwd=dist)
    (sdist,) = dist.glob("*.tar.gz")
    run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", dist, sdist, cwd=dist)
    (built,) = dist.glob("*.whl")
    return built


@pytest.fixture
def git_url(source, tmp_path):
    if not shutil.which("git"):
        lacking("git is not installed")
    repository = shutil.copytree(source, tmp_path / "repository", ignore=LITTER)
    shutil.copy(ROOT / ".gitignore", repository)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    for step in (("init",), ("add", "."), (*author, "commit", "--message", "Everything")):
        run("git", *step, cwd=repository, GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")
    return f"git+{repository.as_uri()}"


@pytest.fixture
def state_dir(tmp_path):
    """Names a port on which nothing listens, so that no service of the developer's answers."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        directory = tmp_path / "state"
        directory.mkdir()
        (directory / "url").write_text(f"http://127.0.0.1:{reserved.getsockname()[1]}\n")
        yield directory


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_installed_command_runs_a_snippet(origin, request, state_dir, tmp_path):
    venv = tmp_path / "venv"
    run(UV, "venv", "--python", sys.executable, venv, cwd=tmp_path)
    install = (UV, "pip", "install", "--python", venv, "--constraint", "requirements-dev.txt")
    run(*install, request.getfixturevalue(origin), cwd=request.getfixturevalue("source"))

    command = (venv / "bin" / "warmgraph", "run", "-c", "print(1)")
    done = run(*command, cwd=tmp_path, WARMGRAPH_STATE_DIR=str(state_dir))

    assert (done.stdout, done.stderr) == (b"1\n", b"")


def test_the_oldest_allowed_dependencies_work(wheel, source, tmp_path):
    """The tests that lean hardest on each library, with every direct dependency at its bound."""
    python = tmp_path / "venv/bin/python"
    run(UV, "venv", "--python", sys.executable, python.parents[1], cwd=tmp_path)
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    install = (UV, "pip", "install", "--python", python)
    run(*install, "--resolution", "lowest-direct", wheel, *needed, cwd=tmp_path)
    run(*install, "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist", cwd=tmp_path)
    for arguments in (["--help"], ["snapshot", "create", "--help"]):
        run(python.with_name("warmgraph"), *arguments, cwd=tmp_path)
    chosen = [f"tests/{name}" for name in AT_THE_BOUNDS]
    run(python, "-m", "pytest", "-q", "-x", *chosen, cwd=source)


def test_wheel_holds_every_file_of_every_part_and_no_other(source, wheel):
    parts = ("client", "kg", "ontology", "queries", "sandboxes", "service")
    expected = {
        f"warmgraph/{path.relative_to(source)}"
        for part in parts
        for path in (source / part).rglob("*")
        if path.is_file() and path.suffix != ".md"
    }
    deployment = [source / name for name in (".dockerignore", "Dockerfile", "compose.yaml")]
    data = "-".join(wheel.name.split("-")[:2]) + ".data/data"
    expected |= {
        f"{data}/share/warmgraph/{path.relative_to(source)}"
        for path in (*deployment, *(source / "deploy").rglob("*"))
        if path.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == expected
