"""Runs a program both in a service and in plain Python, so that the two can be compared."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest

_PROGRAMS = Path(__file__).parents[1] / "sandboxes" / "programs"


class Outcome(NamedTuple):
    stdout: str
    stderr: str
    exit_code: int


def cases(name):
    return tomllib.loads((_PROGRAMS / f"{name}.toml").read_text(encoding="utf-8"))["case"]


def interpreters():
    """Ours, and one of each other version that is on PATH or installed beside ours."""
    found = {sys.version_info[1]: sys.executable}
    folders = [*Path(sys.base_prefix).parent.glob("3.*/bin"), *map(Path, os.get_exec_path())]
    for minor in range(10, 20):
        for path in (folder / f"python3.{minor}" for folder in folders):
            if minor not in found and os.access(path, os.X_OK):
                ask = [path, "-c", "import ctypes, sys; print(sys.executable)"]
                if answer := subprocess.run(ask, capture_output=True, text=True).stdout.strip():
                    found[minor] = answer
    return [pytest.param(path, id=f"3.{minor}") for minor, path in sorted(found.items())]


def request_fields(case):
    files = {path: {"text": text} for path, text in case.get("files", {}).items()}
    fields = {"stdin": case.get("stdin", ""), "env": case.get("env", {}), "files": files}
    return fields | ({"args": case["args"]} if "args" in case else {})


def in_service(service, case, **fields):
    result = service.execute(case["code"], **request_fields(case), **fields)
    return _outcome(result.stdout_bytes, result.stderr_bytes, result.exit_code)


def in_python(case, python=sys.executable):
    """As `python -u main.py < file`, since a guest writes at once and its input is a file."""
    with tempfile.TemporaryDirectory(prefix="wg-") as home:
        work, stdin = Path(home, "work"), Path(home, "stdin")
        for name, text in {"main.py": case["code"], **case.get("files", {})}.items():
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).write_bytes(text.encode())
        stdin.write_bytes(case.get("stdin", "").encode())
        env = {"LANG": "C.UTF-8", "HOME": home, "TMPDIR": home, "PATH": "/usr/bin:/bin"}
        with stdin.open("rb") as file:
            ended = subprocess.run(
                [python, "-u", "main.py", *case.get("args", ())],
                cwd=work,
                env=env | case.get("env", {}),
                stdin=file,
                capture_output=True,
                start_new_session=True,
                preexec_fn=default_signals,
                timeout=60,
            )
    return _outcome(ended.stdout, ended.stderr, ended.returncode)


def default_signals():
    """A shell has its background jobs ignore these, and the tests may be one."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


def _outcome(stdout, stderr, exit_code):
    return Outcome(_comparable(stdout), _comparable(stderr), exit_code)


def _comparable(output):
    """Without the work directory's place and objects' addresses, which differ in any two runs."""
    text = re.sub(r"/[\w./-]*/work\b", "<work>", output.decode(errors="backslashreplace"))
    return re.sub(r"0x[0-9a-f]{8,}", "<address>", text)
