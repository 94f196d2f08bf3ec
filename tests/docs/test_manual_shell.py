"""The manual's shell examples run as written, but for ports, paths and what they would install."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import typer.main
from support.manual import BLOCKS, PAGES, shell
from support.needs import CHECKOUT, lacking
from support.services import RunningService
from warmgraph.service.cli.app import app
from warmgraph.service.settings import Settings, variable

PRINTS = {
    "api sh 0": '"stdout":"42\\n"',
    "callbacks sh 0": "3\n",
    "cli sh 1": "script\n42\n2\n",
    "monty sh 0": "42\n",
    "snapshots sh 0": "19\n",
    "sparql sh 0": "pandas",
    "teams sh 0": "wg_",
}
THE_READERS_FILES = {
    "script.py": "print('script')",
    "names.txt": "b\na\n",
    "count.py": "import sys; print(len(sys.stdin.readlines()))",
    "report.py": "import shutil; shutil.copy('sales.csv', 'sales.png')",
    "sales.csv": "1\n",
    "rates.csv": "de,19\n",
    "mine.rq": "ASK {}",
}
SCRIPTS = {name: block for name, block in BLOCKS.items() if " sh " in name}


class Model(BaseHTTPRequestHandler):
    """A chat endpoint that says the prompt back."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": asked["messages"][-1]}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def service():
    """Not the session's, since the examples make snapshots and revoke tokens."""
    with HTTPServer(("127.0.0.1", 0), Model) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{model.server_port}/v1"
        try:
            with RunningService(llm_url=url, llm_model="small", env={"no_proxy": "*"}) as running:
                yield running
        finally:
            model.shutdown()


@pytest.mark.parametrize("name", PRINTS)
def test_shell_example_runs(name, service, new_service, tmp_path):
    if "curl " in BLOCKS[name] and not shutil.which("curl"):
        lacking("curl is not installed")
    for file, text in THE_READERS_FILES.items():
        (tmp_path / file).write_text(text)
    parts = re.split(r"^warmgraph serve(.*)&\n", BLOCKS[name], flags=re.M)
    before, flags, after = parts if len(parts) > 1 else ("", "", BLOCKS[name])
    shell(before, tmp_path)
    flags = [tmp_path / each if each.endswith(".py") else each for each in shlex.split(flags)]
    assert PRINTS[name] in shell(after, tmp_path, new_service(*flags) if flags else service)


def test_model_example_asks_the_endpoint(service, tmp_path):
    assert shell(BLOCKS["callbacks sh 1"], tmp_path, service) == "Sum this up.\n\nA long text.\n"


def test_sandbox_fusion_example_is_all_that_its_client_needs(service, tmp_path):
    code = "from sandbox_fusion import *; asked = RunCodeRequest(code='print(42)', language="
    code += "'python'); print(run_code(asked, max_attempts=1).run_result.stdout, end='')"
    script = BLOCKS["sandbox-fusion sh 0"] + shlex.join([sys.executable, "-c", code])
    assert shell(script, tmp_path, service) == "42\n"


def test_remote_callers_example_runs_without_its_proxy(service, tmp_path):
    script = BLOCKS["deployment sh 3"].replace("https://warmgraph.example.com", service.url)
    script = script.replace("=...", f"={service.client.create_token('agent')}")
    script = re.sub(r"export SSL_CERT_FILE.*", "", script)
    assert shell(f"export XDG_STATE_HOME=$PWD\n{script}", tmp_path) == "42\n"


def test_serve_examples_start_a_service(new_service, tmp_path):
    """One for the three, since each start takes seconds."""
    data, skills = tmp_path / "data", tmp_path / "skills"
    for folder in (data, skills):
        folder.mkdir()
    (data / "kept").write_text("mounted")
    (skills / "SKILL.md").write_text(BLOCKS["skills markdown 0"])
    ours = {"9000": "0", "/opt/env/bin/python": sys.executable, "/data": data}
    ours["/opt/skills"] = skills
    flags, env = [], {}
    for name in ("cli sh 0", "settings sh 0", "skills sh 0"):
        variables, given = BLOCKS[name].split("warmgraph serve")
        env |= dict(each.split("=") for each in variables.split())
        flags += [ours.get(each, each) for each in given.split()]
    service = new_service(*flags, env=env)
    assert service.execute(f"print(open('{data}/kept').read())").stdout == "mounted\n"
    assert [each["name"] for each in service.client.skills()["skills"]] == ["word-count"]
    refused = service.http.post("/execute", json={"code": "", "packages": ["six"]})
    assert refused.json()["code"] == "packages_off"


@pytest.mark.parametrize("name", ["cli console 0", "cli console 1"])
def test_session_is_what_happens(name, service, tmp_path):
    """In what is shown, `...` is anything. Times and ids differ from one machine to the next."""

    def steady(text):
        return re.sub(r"\b[0-9a-f]{16}\b|[\d.]+ s\b", "_", text)

    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", BLOCKS[name], re.M):
        if command.startswith("cat "):
            (tmp_path / command.removeprefix("cat ")).write_text(shown)
            continue
        said = shell(f"{command} 2>&1 || test $? = 1", tmp_path, service)
        pattern = ".*".join(map(re.escape, steady(shown).split("...")))
        assert re.fullmatch(pattern, steady(said), re.S), said


@pytest.mark.parametrize("name", SCRIPTS)
def test_shell_example_parses_and_names_what_exists(name):
    """All that can be asked of those that are not run."""
    script = SCRIPTS[name]
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    script = re.sub(r" # .*", "", script)
    known = {"WARMGRAPH_URL", *map(variable, Settings.model_fields)}
    assert set(re.findall(r"WARMGRAPH_\w+", script)) <= known
    for path in re.findall(r" ((?:tests|deploy)/[\w./]+)|^(\.ci/\w+)", script, re.M):
        assert (CHECKOUT / "".join(path)).exists()
    for path in re.findall(r"ARGS=(\S+)", script):
        assert (CHECKOUT / path).exists()
    for target in re.findall(r"^make (\S+)", script, re.M):
        assert f"\n{target}:" in (CHECKOUT / "Makefile").read_text()
    for argument in re.findall(r"--build-arg (\w+)", script):
        assert re.search(rf"^ARG .*\b{argument}\b", (CHECKOUT / "Dockerfile").read_text(), re.M)
    for packages in re.findall(r"apt install (.*)", script):
        assert set(packages.split()) <= set(
            re.findall(r"[\w-]+", (CHECKOUT / ".ci/run").read_text())
        )
    for line in re.findall(r"^(?:docker exec \S+ |\S+/bin/)?warmgraph (.*)", script, re.M):
        subcommand, *words = line.split()
        command = typer.main.get_command(app).commands[subcommand]
        if words and hasattr(command, "commands"):
            command = command.commands[words[0]]
        flags = {flag for each in command.params for flag in each.opts}
        assert {word for word in words if word.startswith("--")} <= flags


def test_extras_exist_and_are_installed_from_the_checkout():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    manual = "".join(page.read_text() for page in PAGES)
    assert re.findall(r"pip install '?warmgraph.*", manual) == []
    named = ",".join(re.findall(r"'\.\[(.*?)\]'", manual)).split(",")
    assert set(named) == set(project["optional-dependencies"])
