"""Starting a service, by `warmgraph serve` or embedded; its state directory and its token."""

import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.services import WARMGRAPH, clean_environment
from warmgraph.client import Refused
from warmgraph.service.embedded import embedded_client
from warmgraph.service.settings import Settings, unknown_variables


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def warmgraph(tmp_path, state):
    (tmp_path / "tmp").mkdir()

    def run(*arguments, **variables):
        usual = {"TMPDIR": tmp_path / "tmp", "WARMGRAPH_STATE_DIR": state, "WARMGRAPH_PORT": 0}
        return subprocess.run(
            [WARMGRAPH, *arguments],
            cwd=tmp_path,
            env=clean_environment(**usual | variables),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )

    yield run
    assert list((tmp_path / "tmp").iterdir()) == []


def assert_refused(done, *words):
    assert done.returncode == 2, done.stderr
    assert "Traceback" not in done.stderr
    message = done.stderr.partition("warmgraph: ")[2]
    assert [word for word in words if word not in message] == [], done.stderr


def contents(directory):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [directory, *directory.rglob("*")]
    }


@pytest.mark.slow
def test_port_in_use(warmgraph):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert_refused(warmgraph("serve", "--port", port), port, "in use", "--port")


@pytest.mark.parametrize("command", [["serve"], ["run", "-c", "print(1)"]])
@pytest.mark.slow
def test_ontology_that_does_not_parse(warmgraph, tmp_path, command):
    (tmp_path / "bad.ttl").write_text("@prefix : <urn:warmgraph:> .\n\n:a :b ; .\n")
    assert_refused(warmgraph(*command, WARMGRAPH_ONTOLOGY="bad.ttl"), "bad.ttl", "Line 3")


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        # With no interpreter, so that nothing is served even if the check is lost.
        (["--no-auth", "--host", "0.0.0.0", "--python", "absent"], {}, ["--host 127.0.0.1"]),
        (["--host", "::", "--python", "absent"], {"WARMGRAPH_NO_AUTH": "1"}, ["--no-auth"]),
        (["--ontology", "absent.ttl"], {}, ["absent.ttl", "ontology show"]),
        (["--python", "absent"], {}, ["absent", "--python"]),
        (["--mount", "absent"], {}, ["--mount absent"]),
        (["--mount", "."], {}, ["guests can read"]),
        (["--state-dir", "/dev/null/state"], {}, ["Not a directory", "--state-dir"]),
        (["--port", "70000"], {}, ["port", "65535"]),
        ([], {"WARMGRAPH_JAIL": "chroot"}, ["WARMGRAPH_JAIL", "landlock"]),
        ([], {"WARMGRAPH_MAX_CODE_BYTES": "1MB"}, ["WARMGRAPH_MAX_CODE_BYTES", "integer"]),
    ],
)
@pytest.mark.slow
def test_bad_setting(warmgraph, flags, variables, words):
    assert_refused(warmgraph("serve", *flags, **variables), *words)


@pytest.mark.slow
def test_misspelt_variable_is_pointed_out(new_service):
    assert "WARMGRAPH_MAX_WAITNG is not a setting" in new_service(max_waitng=1).log()


def test_the_variables_of_a_kubernetes_service_are_ignored(monkeypatch):
    for service in ("WARMGRAPH", "WARMGRAPH_RAY"):
        for name, value in {
            "PORT": "tcp://192.0.2.1:80",
            "PORT_80_TCP": "tcp://192.0.2.1:80",
            "PORT_80_TCP_ADDR": "192.0.2.1",
            "SERVICE_HOST": "192.0.2.1",
            "SERVICE_PORT": "80",
            "SERVICE_PORT_HTTP": "80",
        }.items():
            monkeypatch.setenv(f"{service}_{name}", value)
    assert Settings.load().port == 8765
    assert not [name for name in unknown_variables() if "PORT" in name or "HOST" in name]
    monkeypatch.setenv("WARMGRAPH_PORT", "9000")
    assert Settings.load().port == 9000


def test_state_directory_of_a_later_release_is_left_alone(warmgraph, state):
    state.mkdir()
    (state / "format").write_text("99\n")
    before = contents(state)
    assert_refused(warmgraph("serve"), "'99'", "Upgrade")
    assert contents(state) == before


def test_second_service_on_a_state_directory_is_refused(service, warmgraph):
    done = warmgraph("serve", "--state-dir", service.state_dir)
    assert_refused(done, f"process {service.process.pid}", "--state-dir")
    assert (service.state_dir / "url").read_text().strip() == service.url
    assert service.execute("print(1)").stdout == "1\n"


def test_token_prints_the_running_services(service):
    assert service.cli("token").stdout.decode() == f"{service.token}\n"


@pytest.mark.slow
def test_token_asked_for_by_many_at_once_is_one_token(warmgraph, state):
    with ThreadPoolExecutor(4) as pool:
        printed = {done.stdout for done in pool.map(warmgraph, ["token"] * 4)}
    assert printed == {(state / "token").read_text()}


@pytest.mark.slow
def test_token_can_be_made_while_a_service_holds_the_directory(new_service):
    service = new_service("--no-auth")
    assert service.cli("token").stdout == (service.state_dir / "token").read_bytes()


def test_empty_token_file_is_replaced_by_a_private_one(warmgraph, state):
    state.mkdir()
    (state / "token").touch(0o644)
    assert len(warmgraph("token").stdout) > 32
    assert stat.S_IMODE((state / "token").stat().st_mode) == 0o600


@pytest.mark.slow
def test_embedded_run_makes_no_state_directory(warmgraph, state):
    done = warmgraph("run", "-c", "print(1)")
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")
    assert not state.exists()


def test_run_never_goes_round_the_service_that_the_variable_names(warmgraph):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        done = warmgraph("run", "-c", "print(1)", WARMGRAPH_URL=url)
    assert_refused(done, "No warmgraph service answers", url)


@pytest.mark.slow
def test_embedded_runs_at_once_read_the_state_directory_and_leave_only_a_gap(
    new_service, warmgraph
):
    service = new_service()
    service.client.create_snapshot("rates", setup="RATE = 10")
    service.stop()
    before = contents(service.state_dir)

    def run(n):
        flags = ["--snapshot", "rates", "--import", "csv", "--state-dir", service.state_dir]
        done = warmgraph("run", "-c", f"print(RATE * {n})", *flags)
        return done.stdout, done.stderr

    with ThreadPoolExecutor(6) as pool:
        outputs, notes = zip(*pool.map(run, range(6)), strict=True)
    assert outputs == tuple(f"{10 * n}\n" for n in range(6))
    assert all(note.startswith("warmgraph: No service is running") for note in notes)
    asked = warmgraph("query", "exposure", "package=six", "--state-dir", service.state_dir)
    assert "an embedded service made runs then" in asked.stderr
    after = contents(service.state_dir)
    changed = {path for path in {*before, *after} if before.get(path) != after.get(path)}
    history = service.state_dir / "history"
    assert changed == {history, *history.glob("embedded-*")}


@pytest.mark.slow
def test_embedded_run_with_no_jail_says_how_to_go_on(warmgraph):
    run = ("run", "-c", "print(1)")
    assert_refused(warmgraph(*run, WARMGRAPH_JAIL="none"), "--allow-unconfined", "trusted")
    done = warmgraph(*run, "--allow-unconfined", "--policy", "trusted", WARMGRAPH_JAIL="none")
    assert done.stdout == "1\n"


def test_embedded_service_takes_a_setting_that_is_false(state, monkeypatch):
    monkeypatch.setenv("WARMGRAPH_ALLOW_UNCONFINED", "1")
    with (
        embedded_client(state_dir=state, allow_unconfined=False) as wg,
        pytest.raises(Refused, match="--allow-unconfined"),
    ):
        wg.plan("pass", policy="trusted", rung="local")
