"""`pip install` in a workspace goes through the service's installer. Elsewhere it fails at once."""

import pytest
from support.agents import MODES, Host, taken
from support.answers import add_turtle, rows
from support.commands import output
from support.jails import in_modes
from support.wheels import build_wheel, only_from

pytestmark = pytest.mark.slow

VERSION = "import leaf; print(leaf.VERSION)"
BY_SUBPROCESS = (
    "import subprocess, sys; subprocess.run([sys.executable, '-m', 'pip', {}]).returncode"
)
BACKEND = """
import os, zipfile
def build_editable(folder, settings=None, metadata=None):
    import leaf
    with zipfile.ZipFile(f'{folder}/mine-1-py3-none-any.whl', 'w') as wheel:
        wheel.writestr('mine.pth', os.path.abspath('src'))
        needs = 'Requires-Dist: app; extra == "more"\\nRequires-Dist: absent; extra == "other"\\n'
        about = f'Metadata-Version: 2.1\\nName: mine\\nVersion: 1\\n{needs}'
        wheel.writestr('mine-1.dist-info/METADATA', about)
        wheel.writestr('mine-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n')
        wheel.writestr('mine-1.dist-info/RECORD', '')
    return 'mine-1-py3-none-any.whl'
"""


@pytest.fixture
def space(host):
    return host.open()


def test_a_package_can_be_used_by_the_command_or_call_that_installs_it(hosts, space):
    script = {"greeter-1.0.dist-info/entry_points.txt": "[console_scripts]\ngreet = greeter:main"}
    build_wheel(hosts.wheels, "greeter", "1.0", script | {"greeter.py": "def main(): print('hi')"})
    assert (
        output(space, "pip install greeter && greet") == "Successfully installed greeter-1.0\nhi\n"
    )
    install = BY_SUBPROCESS.format("'install', '-q', 'app'")
    assert space.output(f"{install}\n{VERSION}") == "2.0\n"
    assert space.output("%pip install leaf") == "Requirement already satisfied: leaf\n"


@in_modes(MODES)
def test_pip_and_packages_replace_each_others_versions(space):
    in_python = f"python -c '{VERSION}'"
    space.output("%pip install leaf>=1,<2")
    assert output(space, in_python) == "1.0\n"
    space.output("", packages=["leaf==2.0"])
    assert output(space, f"{in_python}; ls ~/.packages | grep info") == "2.0\nleaf-2.0.dist-info\n"
    assert space.output(f"%pip install -q leaf==1.0\n{VERSION}") == "1.0\n"
    assert space.output("%pip install -U leaf") == "Successfully installed leaf-2.0\n"


def test_an_upgrade_does_not_change_what_packages_gives_others(hosts, host, space):
    code = "import moving; moving.VERSION"
    build_wheel(hosts.wheels, "moving", "1.0")
    assert host.value(code, packages=["moving"]) == "1.0"
    build_wheel(hosts.wheels, "moving", "2.0")
    assert space.value(f"%pip install -U moving\n{code}") == "2.0"
    assert host.value(code, packages=["moving"]) == "1.0"


def test_packages_and_the_notebooks_state_outlast_a_pause_and_pip_outlasts_a_crash(space):
    space.output("%pip install -q --no-deps app\nimport app")
    space.value("from __future__ import annotations\nclass A: x: Later\n42")
    taken(space.host.http.post(f"{space.path}/pause"))
    code = "import inspect\ndef f(x: Missing): pass\n_, app.VERSION, inspect.getsource(A)"
    assert space.value(code) == (42, "1.0", "class A: x: Later\n")
    assert space.run("import os; os._exit(1)")["state_lost"]
    assert space.output(f"%pip install -q leaf\nimport app; {VERSION}") == "2.0\n"


def test_a_branch_has_what_was_installed_and_can_install_more(space):
    space.output("%pip install --no-deps app")
    branch = space.branch()[1]
    assert branch.output(f"%pip install -q leaf\nimport app; {VERSION}") == "2.0\n"
    assert space.run("import leaf")["error"]["type"] == "ModuleNotFoundError"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_requirements_file_is_read_as_pip_reads_it(space, encoding):
    text = "# é\r\n-r sub/more.txt\r\nabsent; python_version < '3'\r\n\r\napp  # why\r\n"
    space.put("r.txt", text.encode(encoding))
    space.put("sub/more.txt", "-r ../r.txt\nleaf \\\n  <2")
    assert space.output("%pip install -r r.txt") == "Successfully installed app-1.0 leaf-1.0\n"


def test_a_project_is_built_in_the_workspace_with_what_it_needs(space):
    system = 'requires = ["leaf"]\nbuild-backend = "backend"\nbackend-path = ["."]'
    space.put("pyproject.toml", f"[build-system]\n{system}")
    space.put("backend.py", BACKEND)
    space.put("src/mine.py", "print('mine')")
    assert space.output("%pip install -q -e .[more]\nimport mine, app") == "mine\n"
    assert output(space, "cd / && python -c 'import mine'") == "mine\n"


def test_options_may_come_before_the_command(space):
    assert output(space, "pip --timeout 60 install leaf") == "Successfully installed leaf-2.0\n"


def test_a_target_gets_even_what_the_workspace_has(space):
    space.output("%pip install -q leaf\n%pip install -q -t here app")
    assert output(space, "ls here/*.py") == "here/app.py\nhere/leaf.py\n"
    assert space.run("import app")["status"] == "error"


def test_what_cannot_be_done_is_said_and_the_workspace_goes_on(space):
    for arguments, said in [
        ("install absent", "absent was not found"),
        ("install 'a b'", "names and its own files"),
        ("install 'leaf @ file:///leaf.whl'", "names and its own files"),
        ("install -r nowhere.txt", "No such file"),
        ("install --dry-run leaf", "does not take --dry-run"),
        ("install --pre leaf", "does not take --pre"),
        ("uninstall -y leaf", "install another version"),
    ]:
        assert said in space.output(f"%pip {arguments}")
        assert space.value("_exit_code") == 1
    output(space, "echo '{' > ../pip/request; yes | head -c 1000 > ../pip-wanted")
    output(space, "while [ -e ../pip/request ]; do sleep 0.01; done")  # until the service takes it
    assert space.output(f"%pip install -q leaf\n{VERSION}") == "2.0\n"


def test_bans_the_allow_list_and_the_record_hold(hosts, new_service):
    service = new_service(env=only_from(hosts.wheels), package_allow_list="leaf")
    space = Host(service).open()
    add_turtle(service, '[] a :PackageBan ; :requirement "leaf==1.0" .')
    assert "allow-list" in space.output("%pip install app")
    assert "leaf 1.0" in space.output("%pip install leaf==1.0")
    assert space.run("import leaf")["status"] == "error"
    reply = space.run(f"%pip install -q leaf\n{VERSION}")
    assert reply["stdout"] == "2.0\n"
    exposed = rows(service.client.query("exposure", package="leaf"))
    assert [row["execution"] for row in exposed] == [reply["id"]]
    add_turtle(service, '[] a :PackageBan ; :requirement "leaf==2.0" .')
    assert space.post("1").status_code == 410


def test_in_a_one_shot_run_pip_fails_and_names_packages(host):
    reply = host.run(BY_SUBPROCESS.format("'install', 'leaf'"))
    assert reply["result"] == "1" and "`packages`" in reply["stderr"]
    assert "`packages`" in host.run("pip install leaf", language="bash")["stderr"]
    assert host.value(BY_SUBPROCESS.format("'install', 'leaf'"), packages=["leaf"]) == 0
    assert (
        host.value("import os; 'pi' 'p' in os.listdir('..') or 'PI' 'P_PYTHON' in os.environ")
        is False
    )
