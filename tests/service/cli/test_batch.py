"""`warmgraph batch` gives each line a result, and says which lines failed."""

import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

import pytest
from support.services import WARMGRAPH, Pause, clean_environment, in_background, is_alive, wait_for

TWO = '{"code": "\'é\u2028\'[0]"}\n\n  \n{"code": "2"}\n'


def by_line(output):
    return {record["line"]: record for record in map(json.loads, output.splitlines())}


@pytest.mark.parametrize(
    "content",
    [
        TWO.encode(),
        TWO.replace("\n", "\r\n").rstrip().encode("utf-8-sig"),
        TWO.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["plain", "Notepad", "PowerShell"],
)
def test_each_result_has_its_index_and_line(service, content):
    done = service.cli("batch", "-", input=content)
    found = {line: (each["index"], each["result"]) for line, each in by_line(done.stdout).items()}
    assert (done.returncode, found) == (0, {1: (0, "'é'"), 4: (1, "2")})
    assert done.stderr.startswith(b"warmgraph: 2 items in ") and done.stderr.endswith(b": 2 ok\n")


def test_bad_line_fails_alone_and_is_named(service):
    lines = {
        b'{"code": "1"': "malformed_json",
        b'{"code": "\xe9"}': "malformed_json",
        b"[" * 100_000: "malformed_json",
        b'"print(1)"': "invalid_request",
        b'{"code": "", "inputs": {"x": NaN}}': "invalid_request",
        b'{"code": "", "files": [1]}': "invalid_request",
        b'{"cod": "1"}': "unknown_field",
        b'{"code": "1 / 0"}': "error",
        b'{"code": "1"}': "ok",
    }
    done = service.cli("batch", "-", input=b"\n".join(lines))
    records = [record for _, record in sorted(by_line(done.stdout).items())]
    found = [each["problem"]["code"] if "problem" in each else each["status"] for each in records]
    assert (done.returncode, found) == (1, list(lines.values()))
    *named, summary = done.stderr.decode().splitlines()
    assert [each.split(": ")[1] for each in named] == [f"line {n}" for n in range(1, 9)]
    assert summary.endswith("1 ok, 1 error, 7 refused")


def test_flags_are_defaults_and_results_go_to_a_file(service, tmp_path):
    (tmp_path / "in").write_text('{"code": "n"}\n{"code": "n", "inputs": {"n": 2}}\n')
    done = service.cli("batch", "in", "--input", "n=1", "--output", "out", cwd=tmp_path)
    results = by_line((tmp_path / "out").read_text())
    assert (done.stdout, results[1]["result"], results[2]["result"]) == (b"", "1", "2")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent"], b"Cannot read absent"),
        (["in", "--output", "./in"], b"is the input"),
        (["in", "--timeout", "9999"], b"timeout_s"),
    ],
)
@pytest.mark.slow
def test_batch_that_cannot_start_exits_with_2(service, tmp_path, arguments, said):
    (tmp_path / "in").write_bytes(TWO.encode())
    done = service.cli("batch", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, b"") and said in done.stderr
    assert (tmp_path / "in").read_bytes() == TWO.encode()


@pytest.mark.slow
def test_terminal_gets_a_bar_and_the_pipe_only_results(service):
    def read_screen():
        shown = b""
        with suppress(OSError):  # which is how a terminal ends
            while chunk := os.read(screen, 4096):
                shown += chunk
        return shown

    screen, terminal = pty.openpty()
    shown = in_background(read_screen)
    env = clean_environment(WARMGRAPH_STATE_DIR=service.state_dir, TERM="xterm")
    options = {"capture_output": False, "stdout": subprocess.PIPE, "stderr": terminal, "env": env}
    done = service.cli("batch", "-", input=TWO.encode(), **options)
    os.close(terminal)
    assert b"2/2" in shown.result() and by_line(done.stdout).keys() == {1, 4}
    os.close(screen)


@pytest.mark.slow
def test_ctrl_c_ends_the_runs_and_keeps_what_was_done(service, tmp_path):
    pause = Pause()
    (tmp_path / "in").write_text(f'{json.dumps({"code": pause.code})}\n{{"code": "1"}}')
    with subprocess.Popen(
        [WARMGRAPH, "batch", tmp_path / "in", "--state-dir", service.state_dir],
        env=clean_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        assert json.loads(command.stdout.readline())["line"] == 2
        pause.reached(service.process)
        command.send_signal(signal.SIGINT)
        assert command.stderr.read().endswith(b" unfinished\n") and command.wait() == 130
    wait_for(lambda: not is_alive(pause.sleep), "the run to end", 10)
