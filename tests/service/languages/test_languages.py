"""Programs in other languages, through a real service and real compilers."""

import os
import shutil

import pytest
from support.agents import LANDLOCK, NAMESPACES, refused
from support.answers import rows
from support.jails import CONTAINER, in_modes, unique_sleep, wait_until_gone
from support.manual import example
from support.needs import lacking, slow_unless
from warmgraph.client import Client
from warmgraph.kg import Ontology, OntologyError, shipped_text

DOUBLE = {
    "bash": "read n; echo $((n * 2)); exit 3",
    "javascript": "console.log(require('fs').readFileSync(0) * 2); process.exitCode = 3",
    "c": """#include <stdio.h>
        int main() { int n; scanf("%d", &n); printf("%d\\n", 2 * n); return 3; }""",
    "cpp": """#include <iostream>
        int main() { int n; std::cin >> n; std::cout << 2 * n << std::endl; return 3; }""",
    "java": """public class Main { public static void main(String[] a) {
        System.out.println(new java.util.Scanner(System.in).nextInt() * 2); System.exit(3); } }""",
}
TOOLS = {"bash": "bash", "javascript": "node", "c": "gcc", "cpp": "g++", "java": "javac"}
OWN = """
:absent a :Language ; :name "absent" ; :sourceFile "main.x" ; :runCommand "no-such-tool" .
:stamp a :Language ; :name "stamp" ; :sourceFile "main.sh" ; :runCommand 'cat "$BUILD/out"' ;
    :compileCommand 'sh "$SOURCE" > "$BUILD/out"' .
"""
RANDOM = "head -c 9 /dev/urandom | base64"  # as a program in "stamp", it tells compilations apart


@pytest.fixture(autouse=True)
def gcc():
    if not shutil.which("gcc"):
        lacking("gcc is not installed")


@pytest.fixture
def client(host):
    return host.service.client


@pytest.fixture
def with_own_languages(client):
    before = client.ontology().text
    client.apply_ontology(before + OWN + example("language-in-turtle"))
    yield
    client.apply_ontology(before)


@in_modes([NAMESPACES, LANDLOCK, CONTAINER])
@pytest.mark.parametrize(
    "language", [pytest.param(name, marks=slow_unless(name in ("bash", "c"))) for name in DOUBLE]
)
def test_a_program_has_its_own_input_output_and_exit_code(host, language):
    if not shutil.which(TOOLS[language]):
        lacking(f"{TOOLS[language]} is not installed")
    for place in (host, host.open()):
        reply = place.run(DOUBLE[language], language=language, stdin="21\n", compile_timeout_s=99)
        assert (reply["stdout"], reply["stderr"], reply["exit_code"]) == ("42\n", "", 3)
        assert (reply["status"], reply["error"]) == ("error", None)
        assert ("compile" in reply) == (language in ("c", "cpp", "java"))


def test_a_compile_error_is_told_apart_from_a_failed_run(host, client):
    for place in (host, host.open()):
        reply = place.run("int main() { oops }", language="c")
        assert (reply["status"], reply["error"]["type"]) == ("error", "CompileError")
        assert reply["compile"]["exit_code"] == 1 and "main.c:1:" in reply["stderr"]
    *output, result = client.stream("int main() { oops }", language="c")
    assert "".join(each.text for each in output) == result.stderr != ""
    crash = client.execute("int main() { __builtin_abort(); }", language="c")
    assert (crash.status, crash.exit_code, crash.compile["status"]) == ("killed", -6, "ok")


def test_a_batch_compiles_once_and_each_case_has_its_own_answer(client):
    code = f"{DOUBLE['c']} // {os.urandom(8).hex()}"
    results = client.map([{"code": code, "stdin": str(n)} for n in range(12)], language="c")
    assert [each.stdout for each in results] == [f"{2 * n}\n" for n in range(12)]
    assert [each.compile["cached"] for each in results].count(False) == 1


def test_files_reach_the_compiler_and_the_program_and_only_its_own_come_back(client):
    code = '#include <stdio.h>\n#include "n.h"\nint main() { fputs(N, fopen("out", "w")); }'
    for text in ("a", "b"):
        files = {"n.h": f'#define N "{text}"'}
        result = client.execute(code, language="c", files=files, fetch=["**"], memory_mb=8)
        assert result.completed and set(result.files) == {"n.h", "out"}
        assert result.files["out"] == text.encode()


def test_a_script_starts_as_it_would_from_a_shell(client):
    result = client.execute(
        "ls -A; yes | head -1; echo $# $A$SOURCE", language="bash", env={"A": "a"}
    )
    assert (result.stdout, result.stderr) == ("main.sh\ny\n0 a\n", "")


def test_a_workspace_keeps_its_files_and_variables_and_gains_none(host):
    space = host.open()
    space.value("import os; code = 1; open('main.c', 'w').write('mine')")
    space.run("int main() {}", language="c")
    space.run("oops", language="c")
    command = unique_sleep()
    for timeout_s in (0.3, 3, 20):  # a busy machine may not get to its first line
        stuck = space.run(
            f"echo a > b; {' '.join(command)}; :", language="bash", timeout_s=timeout_s
        )
        if space.value("os.path.exists('b')"):
            break
    assert (stuck["status"], stuck["state_lost"]) == ("timeout", False)
    wait_until_gone(command)
    look = "code, open('main.c').read(), sorted(os.listdir())"
    assert space.value(look) == (1, "mine", ["b", "main.c"])
    assert space.value("[name for name in os.listdir('/tmp') if 'program' in name]") == []


@pytest.mark.slow
def test_in_a_workspace_a_script_imports_the_files_there(host):
    space = host.open()
    files = {"n.js": {"text": "exports.n = 7"}, "main.js": {"text": "mine"}}
    assert space.output("console.log(require('./n').n)", language="js", files=files) == "7\n"
    assert space.value("import os; sorted(os.listdir())") == ["main.js", "n.js"]


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"language": "cobol"}, "unsupported_language", "python, bash, c, cpp, java, javascript"),
        ({"language": "bash", "inputs": {"a": 1}}, "invalid_request", "only for Python"),
        ({"language": "c", "files": {"main.c": {"text": ""}}}, "invalid_request", "main.c is"),
    ],
)
def test_a_bad_request_is_refused_with_the_cause(host, fields, code, words):
    problem = refused(host.post("", **fields), 422, code)
    assert words in problem["detail"] + problem["fix"]


def test_the_route_passes_over_rungs_that_cannot_run_it(client):
    plan = client.plan("echo", language="bash", policy="light")
    assert plan["rung"] == "forkserver"
    assert "forkserver" in next(
        row["rungs"] for row in rows(client.query("languages")) if row["name"] == "bash"
    )


@pytest.mark.slow
def test_an_engineer_adds_languages_in_turtle(host, client, with_own_languages):
    assert client.execute("print uc <STDIN>", language="perl", stdin="a").stdout == "A"
    problem = refused(host.post("", language="absent"), 422, "no_rung")
    assert "no-such-tool" in problem["detail"] and "Install" in problem["fix"]
    slow = client.execute("sleep 30", language="stamp", compile_timeout_s=0.2)
    assert (slow.status, slow.error["type"]) == ("timeout", "CompileError")
    assert "compile_timeout_s" in slow.error["message"]


@pytest.mark.slow
def test_no_principal_is_given_anothers_compilation(host, client, with_own_languages):
    token = host.http.post("/tokens", json={"principal": "agent"}).json()["token"]
    with Client(host.service.url, token) as agent:
        made = [who.execute(RANDOM, language="stamp").stdout for who in (client, agent) * 2]
    assert made[:2] == made[2:] and made[0] != made[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "words"),
    [
        (':name "c++" ; :sourceFile "a" ; :runCommand "a"', "Duplicate language name"),
        (':name "python" ; :sourceFile "a" ; :runCommand "a"', "built in"),
        (':name "a" ; :sourceFile "../a" ; :runCommand "a"', "plain name"),
    ],
)
def test_a_bad_language_is_refused(statement, words):
    with pytest.raises(OntologyError, match=words):
        Ontology.parse(f"{shipped_text()}:mine a :Language ; {statement} .")


def test_run_code_has_a_compile_result(host):
    def post(code):
        body = {"code": code, "language": "c", "stdin": "4", "compile_timeout": 99}
        return host.http.post("/run_code", json=body).json()

    ran, broken = post(DOUBLE["c"]), post("oops")
    assert (ran["compile_result"]["status"], ran["compile_result"]["return_code"]) == (
        "Finished",
        0,
    )
    assert (ran["run_result"]["stdout"], ran["run_result"]["return_code"]) == ("8\n", 3)
    assert (broken["status"], broken["run_result"]) == ("Failed", None)
    assert broken["compile_result"]["return_code"] == 1
    assert "oops" in broken["compile_result"]["stderr"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "code", "status"),
    [
        ("nodejs", "process.exit(0)", "Success"),
        ("pytest", "def test_it(): assert 1", "Success"),
        ("pytest", "def test_it(): assert 0", "Failed"),
    ],
)
def test_run_code_takes_sandbox_fusions_names(host, language, code, status):
    body = {"code": code, "language": language, "run_timeout": 99}
    reply = host.http.post("/run_code", json=body).json()
    assert (reply["status"], reply["compile_result"]) == (status, None)


def test_a_file_may_be_main_py_unless_the_code_is(client):
    fields = {"language": "bash", "files": {"main.py": "mine"}}
    items = ["cat main.py; ls -A", {"code": "", "language": "python"}]
    script, python = client.map(items, **fields)
    assert (script.stdout, python.code) == ("minemain.py\nmain.sh\n", "invalid_request")
    item = {"code": "cat main.py", "files": fields["files"]}
    assert [each.stdout for each in client.map([item], language="bash")] == ["mine"]
    assert [each.code for each in client.map([item])] == ["invalid_request"]


@pytest.mark.slow
def test_the_command_line_gives_a_program_its_input_and_shows_compile_errors(host):
    ran = host.service.cli("run", "--language", "c", "-c", DOUBLE["c"], input=b"21")
    assert (ran.stdout, ran.returncode) == (b"42\n", 3)
    broken = host.service.cli("run", "--language", "c", "-c", "oops")
    assert broken.returncode == 1 and b"main.c:1:" in broken.stderr
