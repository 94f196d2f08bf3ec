"""The manual's examples run as written, except for ports, paths and what they would install.

A Python or shell example prints what its `# prints: TEXT` comments say, and nothing else. A console
example shows its output under each command. In both, `...` stands for any text.
"""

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
from mcp import Client, StdioServerParameters
from support.answers import refusal
from support.differential import in_python, in_service
from support.manual import BLOCKS, environment, example, shell
from support.needs import CHECKOUT, lacking, slow_unless
from support.services import RunningService, wait_for
from support.wheels import build_wheel, only_from
from warmgraph.service.settings import Settings

UNMARKED = [block for block in BLOCKS if not block.name and not block.reason_not_run]
SERVE = re.compile(r"^warmgraph serve(.*)&\n", re.M)
CONSOLE_STEP = re.compile(r"^\$ (.*\n(?:    .*\n)*)((?:(?!\$ ).*\n)*)", re.M)
THE_READERS_FILES = {
    "script.py": "print('hello')",
    "names.txt": "b\na\n",
    "count.py": "import sys; print(len(sys.stdin.readlines()))",
    "report.py": "import shutil; shutil.copy('sales.csv', 'sales.png')",
    "sales.csv": "1\n",
    "rates.csv": "de,19\n",
}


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
def service(tmp_path_factory):
    """A service of its own, which the examples change, with the manual's skill and a model."""
    skill = tmp_path_factory.mktemp("skill")
    (skill / "SKILL.md").write_text(example("word-count-skill"))
    (skill / "count.py").write_text("import sys; print(len(sys.stdin.read().split()))")
    with HTTPServer(("127.0.0.1", 0), Model) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        settings = {"llm_url": f"http://127.0.0.1:{model.server_port}/v1", "llm_model": "small"}
        try:
            with RunningService("--skills", skill, env={"no_proxy": "*"}, **settings) as running:
                yield running
        finally:
            model.shutdown()


@pytest.fixture
def folder(tmp_path):
    """The reader's directory, with the files that the examples name."""
    for name, text in THE_READERS_FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def examples_in(language):
    """The unmarked blocks of a language. Those that start a service of their own are slow."""
    return [
        pytest.param(
            block,
            id=str(block),
            marks=slow_unless(not re.search("embedded_client|serve --", block.text)),
        )
        for block in UNMARKED
        if block.language == language and block.page != "bad-package"
    ]


def matches(shown, printed):
    """Whether an output is the one shown, apart from column widths, ids and times."""

    def steady(text):
        text = re.sub(r"\b[0-9a-f]{16}\b|\b[\d.]+ s\b", "_", text)
        return "\n".join(" ".join(line.split()) for line in text.splitlines())

    pattern = ".*".join(map(re.escape, steady(shown).split("...")))
    return bool(re.fullmatch(pattern, steady(printed), re.S))


def promised_output(block):
    return "\n".join(re.findall(r"# prints: (.*)", block.text))


def replay(block, folder, service):
    """Run a console example and check its output. Return each command, output and exit code."""
    steps = CONSOLE_STEP.findall(block.text)
    assert "".join(f"$ {command}{shown}" for command, shown in steps) == block.text
    codes = []
    for command, shown in steps:
        if command.startswith("cat "):
            (folder / command.split()[1]).write_text(shown)
        done = subprocess.run(
            command,
            shell=True,
            cwd=folder,
            env=environment(service),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert matches(shown, done.stdout), command + done.stdout
        codes.append((command, shown, done.returncode))
    return codes


def test_every_block_is_run_or_named_or_has_a_reason():
    runnable = ("python", "sh", "console")
    assert [str(block) for block in UNMARKED if block.language not in runnable] == []


def test_every_named_example_is_read_by_a_test():
    tests = "".join(path.read_text() for path in CHECKOUT.glob("tests/**/test_*.py"))
    read = set(re.findall(r'\bexample\(\s*"([\w-]+)"', tests))
    assert sorted(block.name for block in BLOCKS if block.name) == sorted(read)


@pytest.mark.parametrize(
    ("shown", "printed"), [("", "1\n"), ("1", ""), ("1", "1\n2\n"), ("a...c", "abd\n")]
)
def test_other_output_than_is_shown_does_not_match(shown, printed):
    assert not matches(shown, printed)


@pytest.mark.parametrize("block", examples_in("python"))
def test_python_example_prints_what_it_says(block, service):
    command = [sys.executable, "-c", block.text]
    done = subprocess.run(command, env=environment(service), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert matches(promised_output(block), done.stdout), done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("block", examples_in("sh"))
def test_shell_example_prints_what_it_says(block, service, new_service, folder):
    if "curl " in block.text and not shutil.which("curl"):
        lacking("curl is not installed")
    script = block.text
    if serve := SERVE.search(script):
        shell(script[: serve.start()], folder)
        script = script[serve.end() :]
        if flags := shlex.split(serve[1]):
            service = new_service(*(folder / each if ".py" in each else each for each in flags))
    printed = shell(script, folder, service)
    assert matches(promised_output(block), printed), printed


@pytest.mark.slow
@pytest.mark.parametrize("block", examples_in("console"))
def test_console_example_is_what_happens(block, service, folder):
    for command, shown, exit_code in replay(block, folder, service):
        assert exit_code == (1 if "1 error" in shown else 0), command


@pytest.mark.slow
def test_bad_package_page_is_what_happens(new_service, tmp_path):
    wheels = tmp_path / "wheels"
    for version in ("1.0", "1.1"):
        build_wheel(wheels, "leftpad", version)
        build_wheel(wheels, "invoicer", version, requires=[f"leftpad=={version}"])
    service = new_service(env=only_from(wheels))
    blocks = [block for block in BLOCKS if block.page == "bad-package"]
    assert blocks
    for block in blocks:
        for command, shown, exit_code in replay(block, tmp_path, service):
            is_refused = "warmgraph run" in command and "banned" in shown
            assert exit_code == (2 if is_refused else 0), command


def test_example_refusal_is_the_real_one(service):
    response = service.http.post("/execute", json={"code": "", "policy": "strikt"})
    assert response.json() == json.loads(example("refusal"))


def test_model_example_asks_the_endpoint(service, tmp_path):
    assert shell(example("rlm-query"), tmp_path, service) == "Sum this up.\n\nA long text.\n"


def test_sandbox_fusion_example_is_all_that_its_client_needs(service, tmp_path):
    code = "from sandbox_fusion import *; asked = RunCodeRequest(code='print(42)', language="
    code += "'python'); print(run_code(asked, max_attempts=1).run_result.stdout, end='')"
    script = example("sandbox-fusion-endpoint") + shlex.join([sys.executable, "-c", code])
    assert shell(script, tmp_path, service) == "42\n"


def test_netrc_example_lets_in_a_caller_that_uses_requests(service, tmp_path):
    code = "import requests; print(requests.post('http://127.0.0.1:8765/run_code', "
    code += "json={'code': ''}).json()['status'])"
    script = "export HOME=$PWD\n" + example("sandbox-fusion-netrc")
    assert (
        shell(script + shlex.join([sys.executable, "-c", code]), tmp_path, service) == "Success\n"
    )


def test_remote_callers_example_runs_without_its_proxy(service, tmp_path):
    script = example("remote-caller").replace("https://warmgraph.example.com", service.url)
    script = script.replace("=...", f"={service.client.create_token('agent')}")
    script = re.sub(r"export SSL_CERT_FILE.*", "", script)
    assert shell(f"export XDG_STATE_HOME=$PWD\n{script}", tmp_path) == "42\n"


@pytest.mark.slow
def test_serve_examples_start_a_service(new_service, tmp_path):
    """The three examples start one service, since each start takes seconds."""
    data, skills = tmp_path / "data", tmp_path / "skills"
    for folder in (data, skills):
        folder.mkdir()
    (data / "kept").write_text("mounted")
    (skills / "SKILL.md").write_text(example("word-count-skill"))
    ours = {"9000": "0", "/opt/env/bin/python": sys.executable, "/data": data}
    ours["/opt/skills"] = skills
    flags, env = [], {}
    for script in (
        example("serve-with-flags"),
        example("serve-with-variables"),
        example("serve-with-skills"),
    ):
        variables, given = script.split("warmgraph serve")
        env |= dict(each.split("=") for each in variables.split())
        flags += [ours.get(each, each) for each in given.split()]
    service = new_service(*flags, env=env)
    assert service.execute(f"print(open('{data}/kept').read())").stdout == "mounted\n"
    assert [each["name"] for each in service.client.skills()["skills"]] == ["word-count"]
    refused = service.http.post("/execute", json={"code": "", "packages": ["six"]})
    assert refused.json()["code"] == "packages_off"


@pytest.mark.slow
async def test_mcp_configuration_starts_a_server(service):
    (server,) = json.loads(example("mcp-configuration"))["mcpServers"].values()
    async with Client(StdioServerParameters(**server, env=environment(service))) as client:
        result = await client.call_tool("run_python", {"code": "print(6 * 7)"})
    assert result.content[0].text.strip() == "42"


def test_log_line_has_the_real_fields(service):
    def form(line):
        return re.sub(r"\d", "0", re.sub(r"=\S+", "=", line.strip()))

    id = service.execute("").id
    line = wait_for(lambda: re.search(f".*run ended.*{id}.*\n", service.log()), "the line")
    assert form(line[0]) == form(example("log-line"))


def test_ontology_refusal_is_the_real_one(service):
    text = "@prefix : <urn:warmgraph:> .\n:x a :WarmSnapshot ;\n   :derivedfrom :base ."
    refused = refusal(service.client.apply_ontology, text, dry_run=True)
    assert f"{refused.detail} {refused.fix}\n" == example("ontology-refusal")


def test_example_case_agrees_with_python(service):
    (case,) = tomllib.loads(example("same-as-python-case"))["case"]
    assert in_service(service, case) == in_python(case)


def test_proxy_example_names_the_default_address():
    host, port = (Settings.model_fields[name].default for name in ("host", "port"))
    assert f"proxy_pass http://{host}:{port};" in example("nginx-proxy")
