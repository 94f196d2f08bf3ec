"""The real Dockerfile, run by Compose and with Docker's defaults, and the files in deploy/."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from contextlib import ExitStack, suppress

import pytest
from support.containers import engine, with_engine
from support.images import debian_image
from support.needs import CHECKOUT, lacking
from support.services import WARMGRAPH, in_background, wait_for
from warmgraph.client import Client, Refused, WarmgraphError

STATE = "/var/lib/warmgraph"
LITTER = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "wheels")

# The first test waits for both images.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def run(*command, **options):
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-3000:]}{done.stderr}"
    return done.stdout.strip()


def docker(*arguments):
    return run("docker", *arguments, env=os.environ | with_engine())


def download_wheels(folder):
    """With this machine's pip, which knows its index. The image has this Debian's Python."""
    version = run("/usr/bin/python3", "-c", "import platform; print(platform.python_version())")
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    wanted = project["project"]["dependencies"] + project["build-system"]["requires"]
    options = ("--only-binary", ":all:", "--python-version", version, "--dest", folder)
    pins = ("--constraint", CHECKOUT / "requirements-dev.txt")
    run(sys.executable, "-m", "pip", "download", *options, *pins, *wanted)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    engine()
    context = shutil.copytree(CHECKOUT, tmp_path_factory.mktemp("image") / "src", ignore=LITTER)
    shutil.copy(CHECKOUT / ".dockerignore", context)
    wheels = in_background(download_wheels, context / "wheels")
    arguments = ("--build-arg", f"BASE={debian_image()}", "--build-arg", "PIP_NO_INDEX=1")
    wheels.result()
    name = f"wg-test-{os.urandom(4).hex()}"
    said = docker("build", "--force-rm", "--network", "none", *arguments, "--tag", name, context)
    yield name
    # Without BuildKit, the first stage stays behind as an image with no name.
    docker("rmi", name, *re.findall(r"---> (\w+)\nStep \S+ : FROM", said))


class Deployed(ExitStack):
    """A container that is given nothing but a port on this machine's loopback."""

    def __init__(self, image, *options):
        super().__init__()
        self._create = ("create", "--publish", "127.0.0.1::8765", *options, image)

    def start(self):
        self.id = docker(*self._create)
        self.callback(docker, "rm", "--force", "--volumes", self.id)
        docker("start", self.id)
        self.url = f"http://{docker('port', self.id, '8765')}"
        self.token = docker("exec", self.id, "warmgraph", "token")
        self.client = self.enter_context(Client(self.url, self.token))
        wait_for(self._answers, "the service to start", 60)
        return self

    def _answers(self):
        assert self.state()["Running"], self.log()
        with suppress(WarmgraphError):
            return self.client.status()

    def state(self):
        return engine().inspect_container(self.id)["State"]

    def log(self):
        return engine().logs(self.id).decode()


@pytest.fixture(scope="module")
def deployed(image):
    with Deployed(image) as container:
        yield container.start()


def test_a_snippet_runs_confined(deployed):
    result = deployed.client.execute("import os; print(6 * 7, os.getuid())")
    assert (result.stdout, result.rung) == ("42 10001\n", "forkserver")
    assert "Confined" in deployed.client.status()["rungs"]["forkserver"]["capabilities"]


def test_a_wrong_token_is_refused(deployed):
    with Client(deployed.url, "wrong") as stranger, pytest.raises(Refused) as refusal:
        stranger.execute("")
    assert refusal.value.status == 401


@pytest.mark.parametrize(
    "attempt",
    [
        f"open('{STATE}/token').read()",
        f"os.listdir('{STATE}')",
        f"open('{STATE}/ontology_capability.ttl', 'a')",
        "open('/proc/1/environ').read()",
        "socket.create_connection(('127.0.0.1', 8765), 5)",
        "os.kill(1, signal.SIGCONT)",  # which does nothing to a process that is not stopped
    ],
)
def test_a_snippet_is_denied_what_the_services_user_may_do(deployed, attempt):
    code = f"import os, signal, socket\n{attempt}"
    docker("exec", deployed.id, "python3", "-c", code)
    assert deployed.client.execute(code).error["type"] == "PermissionError"


def test_a_process_pool_works(deployed):
    code = "from multiprocessing import Pool\nwith Pool(2) as pool: print(pool.map(abs, [-1, -2]))"
    result = deployed.client.execute(code)
    assert (result.stdout, result.stderr) == ("[1, 2]\n", "")


def test_the_log_is_json_with_the_execution_id_and_neither_code_nor_token(deployed):
    word = os.urandom(8).hex()
    result = deployed.client.execute(f"print({word!r}); raise ValueError({word!r})")
    assert result.stdout == f"{word}\n"
    wait_for(lambda: result.id in deployed.log(), "the run's line")
    log = deployed.log()
    assert result.id in [json.loads(line).get("execution") for line in log.splitlines()]
    assert word not in log
    assert deployed.token not in log


def test_the_health_check_passes(deployed):
    wait_for(lambda: deployed.state()["Health"]["Status"] == "healthy", "a health check")


def test_it_stops_cleanly_and_its_volume_serves_the_next_container(image):
    with Deployed(image) as first:
        docker("stop", first.start().id)
        assert first.state()["ExitCode"] == 0
        with Deployed(image, "--volumes-from", first.id) as second:
            assert second.start().token == first.token
            assert second.client.execute("print(1)").stdout == "1\n"


@pytest.fixture(scope="module")
def compose(image, tmp_path_factory):
    """Runs Compose on the real file, with only the image and the host's port changed."""
    command = compose_command()
    override = tmp_path_factory.mktemp("compose") / "override.yaml"
    override.write_text(
        f"services:\n  warmgraph:\n    image: {image}\n    ports: !override ['127.0.0.1::8765']\n"
    )
    command += ["--project-name", image, "--file", CHECKOUT / "compose.yaml", "--file", override]

    def call(*arguments):
        return run(*command, *arguments, env=os.environ | with_engine())

    yield call
    call("down", "--volumes", "--timeout", "20")


def compose_command():
    for command in (["docker", "compose"], [str(CHECKOUT / ".venv/compose/bin/docker-compose")]):
        with suppress(OSError):
            if subprocess.run([*command, "version"], capture_output=True).returncode == 0:
                return command
    lacking("Docker Compose 2 or later is not installed")


def test_under_compose_the_jail_is_whole_and_a_workspace_branches(compose):
    compose("up", "--detach", "--no-build", "--wait")
    url = f"http://{compose('port', 'warmgraph', '8765')}"
    with Client(url, compose("exec", "-T", "warmgraph", "warmgraph", "token")) as client:
        assert "namespaces, Landlock" in client.status()["rungs"]["forkserver"]["detail"]
        assert client.execute("", requires=["PrivatePaths", "Loopback", "Terminals"]).ok
        with client.workspace() as workspace:
            workspace.execute("x = [1]; open('/tmp/kept', 'w').close()")
            first, second = workspace.branch(2)
            first.execute("x.append(2)")
            assert second.execute("open('/tmp/kept').close(); x").result == "[1]"
    status = compose("exec", "-T", "warmgraph", "cat", "/proc/self/status")
    assert f"CapBnd:\t{0:016}" in status


def test_the_limit_and_confinement_suites_pass_under_compose(compose, tmp_path):
    """They run inside the container, as its user. pytest and pandas come from our own packages."""
    (tmp_path / "ours.pth").write_text("/libraries\n")
    site = "/opt/warmgraph/lib/python{}.{}/site-packages".format(*sys.version_info)
    mounts = {
        CHECKOUT / "tests": "/src/tests",
        CHECKOUT / "pyproject.toml": "/src/pyproject.toml",
        sysconfig.get_path("purelib"): "/libraries",
        tmp_path / "ours.pth": f"{site}/ours.pth",
    }
    options = [f"--volume={source}:{target}:ro" for source, target in mounts.items()]
    options += ["--rm", "-T", "--workdir", "/src", "--env", "CI=true"]
    suites = ("tests/sandboxes/jail", "tests/sandboxes/guest/test_limits.py")
    modes = "(auto-ordinary or namespaces-watchdog) and not container_fork"
    pytest_there = ("python3", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", modes, *suites)
    summary = compose("run", *options, "warmgraph", *pytest_there).splitlines()[-1]
    assert "skipped" not in summary
    assert int(re.search(r"(\d+) passed", summary)[1]) > 70


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        lacking("systemd-analyze is not installed")
    unit = tmp_path / "warmgraph.service"
    text = (CHECKOUT / "deploy" / unit.name).read_text()
    unit.write_text(text.replace("/opt/warmgraph/bin/warmgraph", WARMGRAPH))  # it must exist
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # An unknown key or a bad value is only a warning.
    assert (done.returncode, unit.name in done.stderr) == (0, False), done.stderr
