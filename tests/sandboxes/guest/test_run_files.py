"""`files` and `fetch`. What a run leaves in its directory is read as untrusted."""

import os
from base64 import b64encode

import pytest
from support.jails import FETCH_BYTES, USERS, Mode, in_modes
from support.services import timed_out, wait_for
from warmgraph.client import Refused

pytestmark = in_modes([Mode(jail, user) for jail in ("namespaces", "landlock") for user in USERS])


def test_files_go_in_and_come_back_exactly(jailed):
    data = bytes(range(256)) * 6000
    files = {"in/ä b.bin": {"base64": b64encode(data).decode()}, "empty": {"text": ""}}
    code = "import shutil; shutil.copy2('in/ä b.bin', 'out.bin')"
    result = jailed.execute(code, files=files, fetch=["**"])
    assert result.files == {"in/ä b.bin": data, "out.bin": data, "empty": b""}


def test_globs_choose_the_files(jailed):
    files = {name: {"text": name} for name in ("a.txt", "b.csv", "d/c.txt", "d/e/f.txt")}
    for glob, names in {
        "*.txt": {"a.txt"},
        "d/*": {"d/c.txt"},
        "**/*.txt": {"a.txt", "d/c.txt", "d/e/f.txt"},
        "main.py": {"main.py"},
        "absent": set(),
    }.items():
        assert set(jailed.execute("pass", files=files, fetch=[glob]).files) == names


@pytest.mark.parametrize("path", ["../out", "a/../../out", "/out"])
def test_a_path_that_leaves_the_work_directory_is_refused(jailed, path):
    for fields in ({"files": {path: {"text": "x"}}}, {"fetch": [path]}):
        with pytest.raises(Refused, match="leaves the work directory"):
            jailed.execute("pass", **fields)


def test_links_and_fifos_are_not_followed(jailed):
    code = """
import os
open("plain", "w").write("x")
os.symlink(state + "/token", "token")
os.symlink(state, "state")
os.symlink("plain", "near")
os.symlink("loop", "loop")
os.mkfifo("fifo")
"""
    inputs = {"state": str(jailed.service.state_dir)}
    result = jailed.execute(code, inputs=inputs, fetch=["**", "state/token", "fifo"])
    assert (result.status, result.files, result.truncated) == ("ok", {"plain": b"x"}, False)
    assert set(result.raw["files_omitted"]) == {"token", "state", "near", "loop", "fifo"}


def test_a_file_replaces_the_snapshots_module_and_its_bytecode(jailed):
    # Unchecked bytecode, which is what that of a file with the same size and second amounts to.
    setup = """
import helper, py_compile
py_compile.compile("helper.py", invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
"""
    snapshot = jailed.snapshot(setup, files={"helper.py": "X = 1"})
    code = "import helper; print(helper.X)"
    assert jailed.output(code, snapshot=snapshot, files={"helper.py": "X = 2"}) == "2\n"


def test_a_work_directory_swapped_for_a_link_is_not_followed(jailed):
    code = "import os; w = os.getcwd(); os.rename(w, w + '2'); os.symlink(state, w)"
    result = jailed.execute(code, inputs={"state": str(jailed.service.state_dir)}, fetch=["**"])
    assert (result.status, result.files) == ("ok", {})
    assert (jailed.service.state_dir / "token").exists()


def test_a_sparse_giant_is_left_out_by_name(jailed, mode):
    # Without a tmpfs of its own, no one file may be longer than the disk limit.
    size = 2**31 if mode.jail == "namespaces" else 4 * FETCH_BYTES
    code = f"open('giant', 'w').truncate({size}); open('small', 'w').write('x')"
    result = jailed.execute(code, fetch=["*"])
    assert (result.status, result.truncated, result.files) == ("ok", True, {"small": b"x"})
    assert str(size) in result.raw["files_omitted"]["giant"]


def test_the_cap_is_on_all_files_together(jailed):
    code = f"for name in 'abc': open(name, 'w').truncate({FETCH_BYTES // 2})"
    result = jailed.execute(code, fetch=["*"])
    assert (set(result.files), set(result.raw["files_omitted"])) == ({"a", "b"}, {"c"})


def test_files_come_back_after_a_timeout(jailed):
    code = "import time; print('so far', file=open('log', 'w'), flush=True); time.sleep(20)"
    result = timed_out(
        lambda s: jailed.execute(code, fetch=["log"], timeout_s=s),
        lambda result: result.files.get("log"),
    )
    assert (result.status, result.files) == ("timeout", {"log": b"so far\n"})


def test_a_name_that_is_not_utf8_is_escaped(jailed):
    result = jailed.execute("open(b'a\\xff', 'w').write('x')", fetch=["*"])
    assert result.files == {"a\\udcff": b"x"}


def wait_until_removed(jailed, name):
    def is_gone():
        return not any(name in folders for _, folders, _ in os.walk(jailed.service.tmp_dir))

    wait_for(is_gone, "the run's directory to be emptied", within_s=20)


def test_a_very_deep_tree_is_survived_and_removed(jailed, mode):
    code = """
import os
open("top", "w").write("x")
for name in ["deep-tree"] + ["d"] * 600:
    os.mkdir(name); os.chdir(name)
open("bottom", "w").close()
"""
    result = jailed.execute(code, fetch=["**"])
    assert result.files == {"top": b"x"}
    assert result.ok or (mode.jail, result.error["type"]) == ("landlock", "DiskLimit")
    wait_until_removed(jailed, "deep-tree")


def test_files_without_permissions_are_accounted_for_and_removed(jailed):
    code = """
import os
os.makedirs("locked/inner")
for name in ("locked/inner/file", "shut"):
    open(name, "w").write("x")
for name in ("shut", "locked/inner", "locked", "."):
    os.chmod(name, 0)
"""
    result = jailed.execute(code, fetch=["**"])
    assert result.ok
    assert {*result.files, *result.raw.get("files_omitted", ())} == {"locked/inner/file", "shut"}
    wait_until_removed(jailed, "locked")
