"""`warmgraph run` behaves like `python`, and `warmgraph plan` says where it would run."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support.services import WARMGRAPH, Pause, clean_environment, is_alive, wait_for

SOURCES = {
    "byte order mark": "print('é')\n".encode("utf-8-sig"),
    "coding line": "# -*- coding: latin-1 -*-\nprint('é')\n".encode("latin-1"),
    "coding on line two": "#!/bin/python\r\n# coding=cp1252\r\nprint('€')\r\n".encode("cp1252"),
    "two-byte coding": "# coding: shift_jis\nprint('表示')\n".encode("shift_jis"),
    "coding in a string": "x = 'coding: latin-1'\nprint('é')\n".encode(),
    "coding at odds with the mark": "# coding: latin-1\nprint('é')".encode("utf-8-sig"),
    "coding with a mark": "# coding: utf-8-sig\nprint(ascii(open(__file__).read())) # é".encode(),
    "unknown coding": "# coding: nonesuch\nprint('é')".encode(),
    "CRLF": b"if True:\r\n    print(repr('''a\r\nb''' \\\r\n))\r\n",
    "CR": b"print(1)\rprint(2)\r",
    "not UTF-8": b"print('\xe9')\n",
    "UTF-16": "print(1)\n".encode("utf-16"),
    "empty": b"",
    "exit code": b"import sys; print('out'); print('err', file=sys.stderr); sys.exit(7)",
    "exit message": b"raise SystemExit('bad')",
    "traceback": b"def f():\n    1 / 0\nf()\n",
    "binary output": b"import os; os.write(1, bytes(range(256))); os.write(2, b'\\xff')",
    "final expression": b"6 * 7",
}


def outcome(done):
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("kind", SOURCES)
def test_file_gives_what_python_gives(service, kind, tmp_path):
    script = tmp_path / "main.py"
    script.write_bytes(SOURCES[kind])
    plain = subprocess.run([sys.executable, script], capture_output=True, env={"LANG": "C.UTF-8"})
    done = service.cli("run", script)
    if b"main.py" in plain.stderr:
        there = service.execute("print(__file__, end='')").stdout_bytes
        plain.stderr = plain.stderr.replace(bytes(script), there)
    assert outcome(done) == outcome(plain)


@pytest.mark.parametrize("data", ["é\r\nno end".encode(), bytes(range(256)) * 4096, b""], ids=len)
def test_piped_input_arrives_byte_for_byte(service, data):
    code = "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())"
    assert outcome(service.cli("run", "-c", code, input=data)) == (0, data, b"")


def test_a_directory_is_run_with_its_modules_and_the_arguments(service, tmp_path):
    (tmp_path / "app/pkg").mkdir(parents=True)
    (tmp_path / "app/pkg/name.py").write_text("NAME = 'n'")
    script = "import sys; from pkg.name import NAME; print(NAME, sys.argv[1:])"
    (tmp_path / "app/__main__.py").write_text(script)
    arguments = ["app", "a b", "--", "--flag", ""]
    assert service.cli("run", *arguments, cwd=tmp_path).stdout == b"n ['a b', '--flag', '']\n"


@pytest.mark.slow
def test_a_directory_is_sent_unless_a_link_leads_out_of_it(service, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a").write_text("A")
    (tmp_path / "main.py").write_text("print(open('data/a').read())")
    assert service.cli("run", "main.py", "--file", ".", cwd=tmp_path).stdout == b"A\n"
    (tmp_path / "data/out").symlink_to(tmp_path / "main.py")
    done = service.cli("run", "main.py", "--file", "data", cwd=tmp_path)
    assert (done.returncode, b"leads outside" in done.stderr) == (2, True)


def test_arguments_reach_a_new_interpreter_and_another_language(service):
    args = ["$a 'b'", "-c"]
    code = "import json, sys; print(*sys.argv[1:], sep='|')"
    for fields in ({}, {"env": {"PYTHONUTF8": "1"}}):
        assert service.execute(code, args=args, **fields).stdout == "$a 'b'|-c\n"
    assert service.execute('echo "$1|$2"', args=args, language="bash").stdout == "$a 'b'|-c\n"


def test_slow_pipe_is_awaited(service):
    with subprocess.Popen("sleep 1; echo late", shell=True, stdout=subprocess.PIPE) as slow:
        assert service.cli("run", "-c", "print(input())", stdin=slow.stdout).stdout == b"late\n"


def test_silent_pipe_does_not_hold_up_code_that_reads_nothing(service):
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w"):
        assert service.cli("run", "-c", "print(1)", stdin=stdin, timeout=30).stdout == b"1\n"


def test_endless_input_is_refused(service):
    endless = ["head", "-c", str(600 << 20), "/dev/zero"]
    with subprocess.Popen(endless, stdout=subprocess.PIPE) as source:
        done = service.cli("run", "-c", "input()", stdin=source.stdout)
    assert done.returncode == 2
    assert b"Standard input is sent whole" in done.stderr


def test_redirected_file_that_is_not_read_is_left_for_the_next_command(service, tmp_path):
    (tmp_path / "list").write_text("a\nb\n")
    with (tmp_path / "list").open() as stdin:
        assert service.cli("run", "-c", "print(1)", stdin=stdin).stdout == b"1\n"
        assert service.cli("run", "-c", "print(input())", stdin=stdin).stdout == b"a\n"


def test_dash_reads_the_code_from_standard_input(service):
    assert outcome(service.cli("run", "-", input=SOURCES["coding line"])) == (0, b"\xc3\xa9\n", b"")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "exit_code", "said"),
    [
        (["-c", "import os; os.kill(os.getpid(), 15)"], 143, b""),
        (["-c", "import time; time.sleep(30)", "--timeout", "0.2"], 124, b"timeout_s"),
        (["-c", "b'x' * 2**29", "--memory-mb", "64"], 137, b"memory_mb"),
        (["-c", "print('y' * 5_000_000)"], 0, b"was cut"),
        (["absent.py"], 2, b"Cannot read absent.py"),
        (["."], 2, b"has no __main__.py"),
        ([], 2, b"-c CODE"),
        (["-c", "", "--policy", "strict"], 2, b"HardwareIsolation"),
        (["-c", "", "--timeout", "inf"], 2, b"seconds"),
        (["-c", "", "--env", "A"], 2, b"NAME=VALUE"),
        (["-c", "", "--input", "n=word"], 2, b"not JSON"),
    ],
)
def test_exit_code_and_message(service, arguments, exit_code, said):
    done = service.cli("run", *arguments)
    assert done.returncode == exit_code
    assert said in done.stderr and b"Traceback" not in done.stderr


@pytest.mark.parametrize(
    "code",
    [
        "import os; os.write(1, b'\\xff' * 70_000); os.write(2, b'e' * 200); exit(3)",
        "import os; os.kill(os.getpid(), 15)",
        "print('y' * 5_000_000)  # " + "long " * 30,
        "class A:\n    def _repr_svg_(self): return '<svg/>'\nA()",
    ],
    ids=["bytes", "signal", "cut", "picture"],
)
@pytest.mark.slow
def test_plain_run_skips_the_libraries_and_ends_as_the_full_command_does(service, code, tmp_path):
    (tmp_path / "typer.py").write_text("raise SystemExit('typer was imported')")
    without_typer = clean_environment(WARMGRAPH_STATE_DIR=service.state_dir, PYTHONPATH=tmp_path)
    (tmp_path / "plain").mkdir()
    (tmp_path / "full").mkdir()
    plain = service.cli("run", "-c", code, cwd=tmp_path / "plain", env=without_typer)
    full = service.cli("run", "-c", code, "--timeout", "30", cwd=tmp_path / "full")
    assert outcome(plain) == outcome(full)
    assert os.listdir(tmp_path / "plain") == os.listdir(tmp_path / "full")


def test_output_that_cannot_be_written_is_a_message(service):
    with open("/dev/full", "wb") as full:
        options = {"capture_output": False, "stdout": full, "stderr": subprocess.PIPE}
        done = service.cli("run", "-c", "print(1)", **options)
    assert (done.returncode, done.stderr) == (2, b"warmgraph: [Errno 28] No space left on device\n")


def test_flags_mirror_the_fields(service, tmp_path):
    (tmp_path / "in.txt").write_text("file")
    code = (
        "import os; os.mkdir('out')\n"
        "print(n, os.environ['A'], input(), open('in.txt').read(), file=open('out/x', 'w'))"
    )
    flags = ["--input", "n=[1]", "--env", "A=b=c", "--stdin", "typed", "--file", "in.txt"]
    done = service.cli("run", "-c", code, *flags, "--fetch", "out/*", cwd=tmp_path)
    assert outcome(done) == (0, b"", b"")
    assert (tmp_path / "out/x").read_text() == "[1] b=c typed file\n"


def test_json_is_the_whole_reply_from_the_running_service(service):
    made = service.client.create_snapshot(setup="FROM = 'the command line'")
    done = service.cli("run", "-c", "print(FROM); exit(3)", "--snapshot", made["id"], "--json")
    reply = json.loads(done.stdout)
    assert (done.returncode, reply["stdout"], reply["warm"]) == (3, "the command line\n", True)


def test_plan_says_where_and_why(service):
    lines = service.cli("plan", "-c", "import numpy").stdout.decode().splitlines()
    assert lines[0].split() == ["rung:", "forkserver"]
    assert lines[2].split() == ["imports:", "numpy"]
    assert lines[-1].startswith("rejected: local.") and "Confined" in lines[-1]
    assert json.loads(service.cli("plan", "-c", "", "--json").stdout) == service.client.plan("")


@pytest.mark.parametrize("embedded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ctrl_c_stops_the_run(service, embedded, tmp_path):
    pause = Pause()
    state_dir = tmp_path / "state" if embedded else service.state_dir
    with subprocess.Popen(
        [WARMGRAPH, "run", "-c", pause.code, "--state-dir", state_dir],
        env=clean_environment(TMPDIR=tmp_path),
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        pause.reached(command if embedded else service.process)
        os.killpg(command.pid, signal.SIGINT)  # as a terminal sends it
        assert (command.communicate(timeout=20)[1], command.returncode) == (b"", 130)
    wait_for(lambda: not is_alive(pause.sleep), "the run to end", 10)
    assert list(tmp_path.iterdir()) == []
