"""`warmgraph run` passes output on as it is written, calls helpers and saves pictures."""

import json
import subprocess

import pytest
from support.services import WARMGRAPH, Pause, clean_environment, is_alive, wait_for

PICTURE = "class Picture:\n    def _repr_png_(self): return b'pixels'\ndisplay(Picture(), 'text')\n"


def start(service, code):
    return subprocess.Popen(
        [WARMGRAPH, "run", "-c", code, "--timeout", "60", "--state-dir", service.state_dir],
        env=clean_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def test_output_comes_while_the_run_goes_on(service):
    pause = Pause()
    with start(service, pause.code) as command:
        assert command.stdout.readline() == b"before\n"
        pause.reached(service.process).end()
        assert (command.stdout.read(), command.wait()) == (b"after\n", 0)


def test_closed_pipe_ends_the_run_quietly(service):
    first, second = Pause(), Pause()
    code = second.code.replace("subprocess.run", "subprocess.Popen") + first.code + "while 1: pass"
    with start(service, code) as command:
        first.reached(service.process)
        second.reached(service.process)
        command.stdout.close()
        first.end()
        assert (command.stderr.read(), command.wait()) == (b"", 141)
    wait_for(lambda: not is_alive(second.sleep), "the run to end", 10)


@pytest.mark.slow
def test_embedded_service_takes_helpers(service, tmp_path):
    (tmp_path / "tools.py").write_text("def add(a, b):\n    return a + b\n")
    flags = ["--helpers", "tools.py", "--callback", "add", "--state-dir", tmp_path / "state"]
    done = service.cli("run", "-c", "print(add(1, 2))", *flags, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"3\n", b"")


def test_pictures_take_names_that_are_free(service, tmp_path):
    (tmp_path / "figure-1.png").write_text("mine")
    (tmp_path / "figure-2.png").symlink_to("elsewhere")
    code = f"{PICTURE}import matplotlib.pyplot as plt; plt.plot([1, 2])"
    done = service.cli("run", "-c", code, cwd=tmp_path)
    said = [f"warmgraph: saved a picture as figure-{n}.png" for n in (3, 4)]
    assert (done.returncode, done.stderr.decode().splitlines()[-2:]) == (0, said)
    saved = {path.name: path.read_bytes()[:6] for path in tmp_path.iterdir() if path.exists()}
    assert saved == {
        "figure-1.png": b"mine",
        "figure-3.png": b"pixels",
        "figure-4.png": b"\x89PNG\r\n",
    }


@pytest.mark.slow
def test_pictures_go_where_they_are_told_or_it_is_said_why_not(service, tmp_path):
    service.cli("run", "-c", PICTURE, "--pictures", "a/b", cwd=tmp_path)
    assert (tmp_path / "a/b/figure-1.png").read_bytes() == b"pixels"
    done = service.cli("run", "-c", PICTURE, "--pictures", "a/b/figure-1.png", cwd=tmp_path)
    assert done.returncode == 0 and b"cannot save a picture" in done.stderr


def test_json_has_the_pictures_and_saves_none(service, tmp_path):
    done = service.cli("run", "-c", PICTURE, "--json", cwd=tmp_path)
    assert "image/png" in json.loads(done.stdout)["outputs"][0]
    assert list(tmp_path.iterdir()) == []
