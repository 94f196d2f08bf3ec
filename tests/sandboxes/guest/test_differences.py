"""Where a guest is knowingly not plain Python, and where the two jails differ. See the docs."""

import pytest
from support.attempts import Targets, managed
from support.jails import JAILS, Mode, in_modes
from warmgraph.client import Refused


@in_modes(JAILS)
def test_output_is_written_at_once_and_input_is_a_file(jailed):
    code = "import os, sys; print('a'); os.write(1, b'b'); print(sys.stdin.seekable())"
    assert jailed.output(code) == "a\nbTrue\n"


@in_modes(JAILS)
def test_numeric_libraries_are_held_to_one_thread(jailed):
    code = "import os; print(os.environ['OMP_NUM_THREADS'], os.environ['OPENBLAS_NUM_THREADS'])"
    assert jailed.output(code) == "1 1\n"
    assert jailed.output(code, env={"OMP_NUM_THREADS": "2"}) == "2 1\n"


@in_modes(JAILS)
def test_a_start_up_variable_is_refused_after_setup_code(jailed):
    with pytest.raises(Refused) as refusal:
        jailed.execute("pass", snapshot=jailed.snapshot("X = 1"), env={"PYTHONOPTIMIZE": "1"})
    assert refusal.value.code == "env_too_late"


@in_modes(JAILS)
def test_what_only_namespaces_give(jails, jailed, mode):
    tried = [
        "name = '/tmp/' + os.path.basename(hidden); open(name, 'x').close(); os.unlink(name)",
        "os.listdir('/dev/shm')",
        "with_socket('AF_INET', 'SOCK_STREAM', lambda s: s.bind(('127.0.0.1', 0)))",
        "for fd in os.openpty(): os.close(fd)",
        "run('cat', '/proc/self/status')",
        "import pwd; read('/etc/passwd'); pwd.getpwuid(os.getuid())",
        "os.close(c('inotify_init'))",
        "if os.getppid(): raise OSError",
    ]
    with Targets(jails, mode) as targets:
        done = managed(jailed, "snippet", tried, targets.names)
    assert done == ([] if mode.jail == "landlock" else tried)


@in_modes(JAILS)
def test_what_only_namespaces_hide(jails, jailed, mode):
    by_any = ["os.stat(hidden + '/file')", "os.stat(f'/proc/{service}')"]
    by_setup = ["read(f'/proc/{service}/cmdline')"]
    with Targets(jails, mode) as targets:
        done = [managed(jailed, r, by_any + by_setup, targets.names) for r in ("snippet", "setup")]
    assert done == ([by_any, by_any + by_setup] if mode.jail == "landlock" else [[], []])


@in_modes([Mode("landlock", abi=1)], quick=[])
def test_the_first_landlock_cannot_move_a_file_between_directories(jailed):
    code = "import os; os.mkdir('d'); open('f', 'w').close(); os.rename('f', 'd/f')"
    assert "cross-device" in jailed.execute(code).error["message"]


@in_modes(JAILS)
@pytest.mark.parametrize("call", ["open('/dev/tty')", "socket.socketpair(type=socket.SOCK_DGRAM)"])
def test_a_denied_call_is_an_error_that_can_be_caught(jailed, call):
    code = f"import os, socket\ntry:\n    {call}\nexcept OSError:\n    print('denied')"
    assert jailed.output(code) == "denied\n"
