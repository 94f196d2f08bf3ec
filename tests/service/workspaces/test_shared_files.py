"""Branches of a workspace with many or large files share them, and still cannot see each other."""

import pytest
from support.agents import NAMESPACES, Host
from support.jails import MIB, require_mechanism
from support.services import RunningService
from warmgraph.sandboxes.jail.plan import SHARED_FROM_FILES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("shared_files")]
DISK_BYTES = 128 * MIB
FILES = """
import os, shutil
os.makedirs('src/lib'); os.chmod('src/lib', 0o750)
for path in ('src/a', 'src/lib/b', '/tmp/t', '/mnt/data/d'): open(path, 'w').write('0')
with open('large', 'wb') as file: os.posix_fallocate(file.fileno(), 0, 64 << 20)
def tree(top):
    paths = (f'{folder}/{name}' for folder, _, names in os.walk(top) for name in names)
    return {path: open(path).read() for path in paths}
"""
IS_SHARED = "' /sandbox overlay ' in open('/proc/self/mounts').read()"


@pytest.fixture(scope="module")
def roomy_host(tmp_path_factory):
    mounted = tmp_path_factory.mktemp("mounted")  # as a rule under /tmp, which the overlay covers
    (mounted / "file").write_text("mounted")
    with RunningService(
        "--mount", mounted, jail="namespaces", max_disk_bytes=DISK_BYTES, share_directories=1
    ) as service:
        require_mechanism(host := Host(service), NAMESPACES)
        host.mounted = mounted
        if not host.value(IS_SHARED, snapshot=host.snapshot(FILES)):
            release = tuple(map(int, host.value("import os; os.uname().release").split(".")[:2]))
            assert release < (6, 6) or "overlay" not in open("/proc/filesystems").read()  # noqa: SIM115
            pytest.skip("this kernel cannot make an overlay of a tmpfs")
        yield host


@pytest.fixture
def space(roomy_host):
    opened = roomy_host.open()
    opened.value(FILES)
    yield opened
    roomy_host.close_workspaces()


def test_branches_hold_only_what_they_change_and_see_only_their_own_changes(space):
    point, *branches = space.branch(2)
    everyone = dict(zip("abc", [space, *branches], strict=True))
    for mark, each in everyone.items():
        each.value(
            f"for path in ('src/a', '/tmp/t', '/mnt/data/d'): open(path, 'a').write('{mark}')"
        )
    look = "{open(path).read() for path in ('src/a', '/tmp/t', '/mnt/data/d')}"
    for mark, each in everyone.items():
        assert each.value(look) == {f"0{mark}"}
        assert each.value("os.path.getsize('large')") == 64 * MIB
        assert each.look().json()["memory_bytes"] < 32 * MIB
        assert each.value(f"open('{space.host.mounted}/file').read()") == "mounted"
    for _ in range(3):  # so that a cell is used again
        code = f"found = {look}; open('src/a', 'w').close(); found"
        assert space.host.value(code, snapshot=point) == {"0"}


def test_changes_and_removals_last_through_branches_of_branches(space):
    steps = [
        "os.remove('src/a')",
        "shutil.rmtree('src/lib'); os.mkdir('src/lib'); open('src/lib/c', 'w').write('1')",
        "open('src/lib/c', 'a').write('2')",
        "open('src/new', 'w').write('3')",
    ]
    for step in steps:
        space = space.branch()[1]
        space.value(step)
    space = space.branch()[1]
    assert space.value(f"tree('src'), {IS_SHARED}") == ({"src/lib/c": "12", "src/new": "3"}, True)
    assert space.get("src/lib/c").content == b"12"


def test_python_renames_a_directory_that_is_shared(space):
    branch = space.branch()[1]
    branch.value("""
import pathlib
os.chdir('src/lib'); pathlib.Path('/sandbox/work/src').rename('/sandbox/work/moved')
here = os.getcwd(); os.chdir('/sandbox/work')""")
    look = "tree('moved'), os.stat('moved/lib').st_mode & 0o777, here, sorted(os.listdir())"
    files = {"moved/a": "0", "moved/lib/b": "0"}
    assert branch.value(look) == (files, 0o750, "/sandbox/work/moved/lib", ["large", "moved"])
    assert space.value("sorted(tree('src'))") == ["src/a", "src/lib/b"]


def test_by_default_only_files_outside_directories_are_shared_so_any_program_can_rename(roomy_host):
    large = "with open('large', 'wb') as file: os.posix_fallocate(file.fileno(), 0, 64 << 20)"
    git_mv = "git init -q . && git add src && git mv src moved && git ls-files"
    with RunningService("--mount", roomy_host.mounted, jail="namespaces") as service:
        space = Host(service).open()
        space.value(f"import os, subprocess\n{large}")
        space = space.branch()[1]
        assert space.value(IS_SHARED)
        space.value("os.mkdir('src'); open('src/a', 'w').close()")
        point, branch = space.branch()
        code = f"subprocess.getoutput('{git_mv}'), os.path.getsize('large')"
        for found in (
            space.value(code),
            branch.value(code),
            space.host.value(code, snapshot=point),
        ):
            assert found == ("moved/a", 64 * MIB)


def test_hard_links_stay_one_file(space):
    space.value("os.link('src/a', 'src/lib/same')")
    assert (
        space.branch()[1].value("open('src/a', 'a').write('1'); open('src/lib/same').read()")
        == "01"
    )


def test_shared_files_count_against_the_disk_limit(space):
    branch = space.branch()[1]
    fill = "with open('more', 'wb') as file: os.posix_fallocate(file.fileno(), 0, {} << 20)"
    assert "No space left" in branch.run(fill.format(65))["stderr"]
    branch.value(fill.format(56) + "\nos.remove('large')")
    # So little room is left that the next branch is a copy, which frees the removed file's.
    assert branch.branch()[1].value(f"{fill.format(120)}\n{IS_SHARED}") is False


def test_a_private_path_that_has_become_a_link_is_not_followed(roomy_host):
    setup = FILES + "os.rename('../data', '../old'); os.symlink('/proc', '../data')"
    response = roomy_host.http.post("/snapshots", json={"setup": setup})
    if response.is_success:
        assert roomy_host.value("os.listdir('/mnt/data')", snapshot=response.json()["id"]) == []
    else:
        assert "data" in response.json()["detail"]


def test_an_open_database_goes_on_in_each_branch(space):
    space.value("import sqlite3; db = sqlite3.connect('a.db'); _ = db.execute('CREATE TABLE t(x)')")
    code = "db.execute('INSERT INTO t VALUES (1)'); db.commit(); [*db.execute('SELECT * FROM t')]"
    assert [each.value(code) for each in (space.branch()[1], space)] == [[(1,)], [(1,)]]


def test_shared_files_and_changes_to_them_outlast_a_crash_and_a_pause(space):
    branch = space.branch()[1]
    branch.value(
        "os.remove('src/a'); os.rename('src', 'moved'); open('moved/lib/b', 'a').write('1')"
    )
    assert branch.run("os.kill(os.getpid(), 9)")["state_lost"]
    look = "import os; sorted(os.listdir()), os.listdir('moved'), open('moved/lib/b').read()"
    expected = (["large", "moved"], ["lib"], "01")
    assert branch.value(look) == expected
    assert space.host.http.post(f"{branch.path}/pause").is_success
    assert branch.value(look) == expected
    assert branch.value("os.path.getsize('large'), open('/tmp/t').read()") == (64 * MIB, "0")


def test_many_small_files_are_shared_too(roomy_host):
    space = roomy_host.open()
    space.value(f"import os\nfor number in range({SHARED_FROM_FILES}): os.mknod(str(number))")
    assert space.branch()[1].value(f"len(os.listdir()), {IS_SHARED}") == (SHARED_FROM_FILES, True)
    roomy_host.close_workspaces()


def test_workspace_that_has_reused_the_room_of_its_snapshots_files_wakes(roomy_host):
    fill = "with open('{}', 'wb') as file: os.posix_fallocate(file.fileno(), 0, {} << 20)\n"
    write = "with open('{}', 'wb') as file: file.writelines([b'x' * (1 << 20)] * {})\n"
    space = roomy_host.open(snapshot=roomy_host.snapshot(FILES))
    space.value(fill.format("more", 56) + "os.remove('large')")
    branch = space.branch()[1]  # a copy, in which the removed file takes no room
    branch.value(write.format("more", 90))
    assert roomy_host.http.post(f"{branch.path}/pause").is_success
    assert branch.value("os.path.getsize('more'), os.path.exists('large')") == (90 * MIB, False)
    assert "No space left" in branch.run(fill.format("rest", 39))["stderr"]
    branch.value(fill.format("rest", 36))
    assert branch.branch()[1].value("os.path.getsize('more')") == 90 * MIB
    roomy_host.close_workspaces()
