"""`packages`: layers built from wheels that the tests make."""

import os

import pytest
from support.answers import add_turtle, asking_if_preloaded, column, output, refusal, rows
from support.services import RunningService, clean_environment, in_background, wait_for
from support.wheels import build_wheel, only_from

VERSION = "import leaf; print(leaf.VERSION)"


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages") / "wheels"
    for version in ("1.0", "2.0"):
        build_wheel(folder, "leaf", version)
        build_wheel(folder, "py-odd", version, {"oddity/__init__.py": f"VERSION = {version}"})
    build_wheel(folder, "app", "1.0", requires=["leaf<2"])
    build_wheel(folder, "other", "1.0")
    build_wheel(folder, "packaging", "0.1")
    return folder


@pytest.fixture(
    scope="module", params=["namespaces", pytest.param("landlock", marks=pytest.mark.slow)]
)
def jailed(request, wheels):
    with RunningService(env=only_from(wheels), jail=request.param) as started:
        yield started


@pytest.fixture(scope="module")
def service(wheels):
    with RunningService(env=only_from(wheels)) as started:
        yield started


@pytest.mark.slow
def test_a_layer_is_built_once_and_is_read_only(jailed):
    before = set(jailed.state_dir.glob("layers/*"))
    runs = [in_background(jailed.execute, VERSION, packages=["app"]) for _ in range(4)]
    assert {run.result(60).stdout for run in runs} == {"1.0\n"}
    assert jailed.execute(VERSION, packages=["app"]).warm
    assert output(jailed, VERSION, packages=["leaf==1.0", "App"]) == "1.0"
    (layer,) = set(jailed.state_dir.glob("layers/*")) - before
    for name in ("leaf.py", "new.py"):
        result = jailed.execute(f"open('{layer}/{name}', 'w')", packages=["app"])
        assert result.error["type"] in ("OSError", "PermissionError")


@pytest.mark.slow
def test_a_request_sees_only_the_layer_that_it_asked_for(jailed):
    for version in ("1.0", "2.0", "1.0"):
        assert output(jailed, VERSION, packages=[f"leaf=={version}"], imports=["leaf"]) == version
    path = output(jailed, "import leaf; print(leaf.__file__)", packages=["leaf"], imports=["wave"])
    for fields in ({}, {"packages": ["other"]}):
        result = jailed.execute(f"import wave\n{VERSION}", **fields)
        assert result.error["type"] == "ModuleNotFoundError"
        assert not jailed.execute(f"open('{path}')", **fields).ok


def test_a_layer_comes_before_the_interpreter_also_in_a_subprocess(jailed):
    code = "import packaging; print(packaging.VERSION, flush=True)"
    again = f"{code}\nimport subprocess, sys; subprocess.run([sys.executable, '-c', {code!r}])"
    assert output(jailed, again, packages=["packaging==0.1"]).split() == ["0.1", "0.1"]


def test_a_layers_start_up_code_runs_only_in_the_jail(jailed, wheels, tmp_path):
    escaped = tmp_path / "escaped"
    hook = f"import sys\nsys.hooked = True\ntry: open('{escaped}', 'w')\nexcept OSError: pass\n"
    files = dict.fromkeys(["hook.py", "sitecustomize.py", "compileall.py", "py_compile.py"], hook)
    name = f"hooked-{tmp_path.name[-1]}"
    build_wheel(wheels, name, "1.0", files | {"hook.pth": "import hook\n"})
    assert output(jailed, "import sys; print(sys.hooked)", packages=[name]) == "True"
    assert not escaped.exists()


def test_a_url_a_path_or_an_option_is_refused(service, wheels):
    wheel = wheels / "leaf-1.0-py3-none-any.whl"
    texts = [str(wheel), wheel.name, f"leaf @ {wheel.as_uri()}", ".", "-e .", "leaf\n--no-deps", ""]
    for text in texts:
        refused = refusal(service.execute, "", packages=[text])
        assert refused.status == 422 and "version specifiers" in str(refused)


@pytest.mark.slow
def test_resolved_versions_are_in_the_graph_and_stay_as_they_were(service, wheels):
    build_wheel(wheels, "moving", "1.0")
    made = service.client.create_snapshot("pinned", packages=["moving", "app"])
    assert made["resolved"] == {"app": "1.0", "leaf": "1.0", "moving": "1.0"}
    (holder,) = rows(service.client.query("holders", package="Moving"))
    assert (holder["id"], holder["held"], holder["source"]) == (made["id"], "1.0", "layer")
    build_wheel(wheels, "moving", "1.1")
    assert service.restart().execute("", packages=["app", "moving"]).snapshot == made["id"]


@pytest.mark.slow
def test_a_changed_version_does_not_derive_from_a_parent_that_imported_it(service):
    create = service.client.create_snapshot
    old = create("old", packages=["leaf==1.0"], imports=["leaf"])
    assert create(parent="old", packages=["other"])["parent"] == old["id"]
    new = create(parent="old", packages=["leaf==2.0"])
    assert (new["parent"], new["imports"]) == (old["parent"], ["leaf"])
    assert output(service, VERSION, snapshot="old", packages=["leaf==2.0"]) == "2.0"


def test_setup_that_imported_a_package_keeps_its_version(service):
    create = service.client.create_snapshot
    used = create(packages=["py-odd==1.0"], setup="__import__('odd' + 'ity')")["id"]
    assert refusal(create, parent=used, packages=["py-odd==2.0"]).code == "version_conflict"
    unused = create(packages=["leaf==1.0"], setup="leaf = 'only a word'")["id"]
    code = f"print(leaf); {VERSION}"
    assert output(service, code, snapshot=unused, packages=["leaf==2.0"]) == "only a word\n2.0"


def test_the_tree_grows_on_a_layer_for_those_who_ask_for_it(service, wheels):
    build_wheel(wheels, "slow", "1.0", {"slow.py": "import time; time.sleep(0.2)"})
    code = asking_if_preloaded("slow")
    wait_for(lambda: output(service, code, packages=["slow"]) == "True", "a snapshot")
    assert service.execute(code).error["type"] == "ModuleNotFoundError"


def test_the_command_shows_progress_on_a_terminal(service):
    screen, terminal = os.openpty()
    with open(screen, "rb", 0) as shown, open(terminal, "wb") as stderr:
        env = clean_environment(WARMGRAPH_STATE_DIR=service.state_dir, TERM="xterm")
        command = ("snapshot", "create", "--package", "other")
        run = in_background(service.cli, *command, env=env, capture_output=False, stderr=stderr)
        seen = bytearray()
        wait_for(lambda: seen.extend(shown.read(4096)) or b"Installing other" in seen, "progress")
        assert run.result(60).returncode == 0


@pytest.mark.slow
def test_a_ban_revokes_holders_and_refuses_new_ones_until_lifted(new_service, wheels):
    service = new_service(env=only_from(wheels))
    create = service.client.create_snapshot
    add_turtle(service, ':d a :WarmSnapshot ; :name "d" ; :derivedFrom :base ; :package "leaf<2" .')
    assert output(service, VERSION, snapshot="d") == "1.0"
    create("uses", packages=["app"])
    create("heir", parent="uses", setup="1")
    create("also bad", parent="uses", setup="2")
    fine = create("fine", packages=["leaf"])
    before = service.client.ontology().text
    report = add_turtle(service, '[] a :PackageBan ; :requirement "Leaf<2" .')
    assert report["snapshots"]["revoked"] == ["d", "uses", "heir", "also bad"]
    assert set(column(service.client.query("live_parents"), "name")) == {"base", "fine"}
    assert refusal(service.execute, "", snapshot="heir").status == 410
    for packages in (["leaf==1.0"], ["app"], ["app", "other"]):
        for refused in (
            refusal(create, packages=packages),
            refusal(service.execute, "", packages=packages),
        ):
            assert refused.code == "package_banned" and "leaf 1.0" in refused.detail
    assert service.execute("", packages=["leaf"]).snapshot == fine["id"]
    service.client.revoke("also bad")
    lifted = service.restart().client.apply_ontology(before)
    assert sorted(lifted["snapshots"]["reinstated"]) == ["d", "heir", "uses"]
    assert output(service, VERSION, snapshot="heir") == "1.0"


@pytest.mark.slow
def test_the_operator_can_allow_some_packages_or_none(new_service, wheels):
    listed = new_service(env=only_from(wheels), package_allow_list="App, other")
    assert output(listed, VERSION, packages=["app"]) == "1.0"
    assert refusal(listed.execute, "", packages=["app", "leaf"]).code == "package_not_allowed"
    off = new_service(env=only_from(wheels), packages="false")
    assert refusal(off.execute, "", packages=["app"]).code == "packages_off"
    assert refusal(off.client.create_snapshot, packages=["app"]).code == "packages_off"
