"""What pip installs from a workspace's own files is checked against the bans, and recorded."""

import pytest
from support.agents import Host, taken
from support.answers import add_turtle, rows
from support.wheels import build_wheel

pytestmark = pytest.mark.slow

PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
BACKEND = """
import os, shutil
def build_editable(folder, settings=None, metadata=None):
    return os.path.basename(shutil.copy('own/leaf-1.0-py3-none-any.whl', folder))
"""


@pytest.fixture
def service(new_service):
    service = new_service(packages=False)
    add_turtle(service, '[] a :PackageBan ; :requirement "leaf==1.0" .')
    return service


def open_with_wheels(service, folder):
    space = Host(service).open()
    for version in ("1.0", "2.0"):
        wheel = build_wheel(folder, "leaf", version)
        space.put(f"own/{wheel.name}", wheel.read_bytes())
    return space


def test_a_banned_version_is_refused_however_it_is_named(service, tmp_path):
    space = open_with_wheels(service, tmp_path)
    space.put("pyproject.toml", PROJECT)
    space.put("backend.py", BACKEND)
    space.put("Leaf-1.0.tar.gz", "A build of this would fail for another reason.")
    space.put("leaf-1.x.y.tar.gz", "")
    for arguments, said in [
        ("own/leaf-1.0-py3-none-any.whl", "leaf 1.0 is banned"),
        ("Leaf-1.0.tar.gz", "leaf 1.0 is banned"),
        ("-e .", "leaf 1.0 is banned"),
        ("--no-index -f own leaf==1.0", "leaf 1.0 is banned"),
        ("--no-index -f own -t here leaf==1.0", "leaf 1.0 is banned"),
        ("--no-index -f own --prefix here leaf==1.0", "leaf 1.0 is banned"),
        ("leaf-1.x.y.tar.gz", "Invalid version"),
    ]:
        assert said in space.output(f"%pip install -q {arguments}"), arguments
        assert space.value("_exit_code") == 1
    assert space.output("!find . ~ -name leaf.py") == ""
    assert rows(service.client.query("exposure", package="leaf")) == []


def test_another_version_is_on_record_through_a_pause_and_a_later_ban_holds(service, tmp_path):
    spaces, expected = [], []
    for arguments, source in [
        ("own/leaf-2.0-py3-none-any.whl", "workspace"),
        ("--no-index -f own -t here leaf", "directory"),
    ]:
        spaces.append(space := open_with_wheels(service, tmp_path))
        installing = space.run(f"%pip install -q {arguments}")
        taken(space.host.http.post(f"{space.path}/pause"))
        using = space.run("import sys; sys.path.append('here'); import leaf; print(leaf.VERSION)")
        assert using["stdout"] == "2.0\n", installing
        expected += [(run["id"], "2.0", source) for run in (installing, using)]
    exposed = rows(service.client.query("exposure", package="leaf"))
    assert [(row["execution"], row["version"], row["source"]) for row in exposed] == expected[::-1]

    taken(space.host.http.post(f"{space.path}/pause"))
    add_turtle(service, '[] a :PackageBan ; :requirement "leaf==2.0" .')
    for space in spaces:
        assert "leaf 2.0 is banned" in space.post("1").json()["detail"]
