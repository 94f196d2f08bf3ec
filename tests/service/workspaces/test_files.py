"""A workspace's files by any path, its listings, and its directories as tar."""

import io
import os
import tarfile
import time
from tarfile import CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, SYMTYPE

import pytest
from support.agents import DISK_BYTES, MODES, refused, taken
from support.commands import call, output, tar
from support.jails import LIMITED, MIB, in_modes
from support.services import in_background, wait_for

in_each_jail = in_modes(MODES)


@pytest.fixture
def space(host):
    return host.open()


def put(space, path, content):
    return call(space, "PUT", "files", content, path=path)


def get(space, path):
    return call(space, "GET", "files", path=path)


def names(space, path="", depth=9):
    return [each["path"] for each in taken(call(space, "GET", "entries", path=path, depth=depth))]


def link(target):
    return {"type": SYMTYPE, "linkname": target}


def test_any_path_that_the_guest_can_write_can_be_used(space):
    work = space.value("import os; os.getcwd()")
    for top in ("/tmp", "/var/tmp", "/home/user", "/workspace", "/mnt/data", work, "../work"):
        assert put(space, f"{top}/é d/a?b", top.encode()).status_code == 204
        assert output(space, ["cat", f"{top}/é d/a?b"]) == get(space, f"{top}/é d/a?b").text == top
    assert refused(put(space, "/usr/a", b""), 403, "permission_denied")["errno"] == "EROFS"
    for path in ("a\0", "x" * 256, "a/" * 101):
        refused(get(space, path), 422, "invalid_path")


def test_a_name_that_is_not_utf8_is_listed_and_read(space):
    output(space, r"echo raw > $'\xff'")
    assert names(space) == ["\udcff"]
    assert space.host.http.get(f"{space.path}/files?path=%FF").text == "raw\n"


@in_each_jail
def test_an_upload_keeps_the_mode_and_a_mode_binds(space):
    output(space, "touch run.sh locked secret; chmod 755 run.sh; chmod 444 locked; chmod 0 secret")
    put(space, "run.sh", b"#!/bin/sh\necho new")
    assert output(space, ["./run.sh"]) == "new\n"
    refused(put(space, "locked", b"x"), 403, "permission_denied")
    refused(get(space, "secret"), 403, "permission_denied")


def test_an_edit_of_the_same_size_is_not_hidden_by_old_bytecode(space):
    for value in "12":
        put(space, "lib.py", f"print({value})".encode())
        assert output(space, "touch -d @9 lib.py; python3 -c 'import lib'") == f"{value}\n"


@in_each_jail
def test_links_are_followed_and_only_regular_files_are_opened(space):
    output(space, "mkdir d; ln -s d to_d; ln -s d/new to_new; ln -s loop loop; mkfifo fifo")
    put(space, "to_d/a", b"a")
    put(space, "to_new", b"n")
    assert output(space, "cat d/a d/new; readlink to_new") == "and/new\n"
    assert get(space, "to_new").content == b"n"
    for path in ("fifo", "d", "to_d", "loop", "", "/dev/zero"):
        refused(get(space, path), 409, "not_a_file")
        refused(put(space, path, b"x"), 409, "not_a_file")
    refused(put(space, "d/a/b", b"x"), 409, "not_a_directory")
    refused(get(space, "absent/a"), 404, "no_such_file")


@in_each_jail
def test_entries_are_listed_made_moved_and_removed(space):
    assert [call(space, "POST", "directories", path="a/b").status_code for _ in "12"] == [201, 204]
    output(space, "printf abc > a/b/f; chmod 640 a/b/f; touch -d @86400 a/b/f; ln -s b a/l")
    assert (names(space, depth=1), names(space, "./a/")) == (["a"], ["a/b", "a/b/f", "a/l"])
    assert taken(call(space, "GET", "entries", path="a/l")) == [
        {"path": "a/l/f", "type": "file", "size": 3, "mode": 0o640}
        | {"modified": "1970-01-02T00:00:00.000Z"}
    ]
    assert taken(call(space, "GET", "stat", path="a/l"))["type"] == "directory"
    assert taken(call(space, "GET", "stat", path="a/l", follow_links=False))["target"] == "b"
    refused(call(space, "GET", "entries", path="a/b/f"), 409, "not_a_directory")
    refused(call(space, "POST", "directories", path="a/b/f"), 409, "not_a_directory")
    moved = output(space, "printf $TMPDIR") + "/new/a"
    assert call(space, "POST", "rename", path="a", to=moved).status_code == 204
    assert (names(space), get(space, f"{moved}/l/f").text) == ([], "abc")
    refused(call(space, "DELETE", "files", path=moved), 409, "directory_not_empty")
    call(space, "DELETE", "files", path=f"{moved}/l", recursive=True)
    assert get(space, f"{moved}/b/f").is_success
    for fixed in ("", "..", os.path.dirname(os.path.dirname(moved))):
        refused(
            call(space, "DELETE", "files", path=fixed, recursive=True), 403, "permission_denied"
        )
    assert call(space, "DELETE", "files", path=moved, recursive=True).status_code == 204
    refused(call(space, "DELETE", "files", path=moved), 404, "no_such_file")


@in_each_jail
def test_a_tree_with_read_only_directories_is_moved_and_removed(space):
    output(space, "mkdir -p a/b/c kept; touch a/b/c/f; ln -s $PWD/kept a/b/l; chmod 555 a/b/c a/b")
    output(space, "chmod 555 kept")
    moved = output(space, "printf $TMPDIR") + "/a"
    assert call(space, "POST", "rename", path="a", to=moved).status_code == 204
    assert (names(space), get(space, f"{moved}/b/c/f").status_code) == (["kept"], 200)
    assert call(space, "DELETE", "files", path=moved, recursive=True).status_code == 204
    assert output(space, f"test ! -e {moved} && stat -c %a kept") == "555\n"


def test_a_file_that_gives_its_size_as_zero_is_read_to_its_end(space):
    put(space, "empty", b"")
    assert (get(space, "empty").status_code, get(space, "empty").content) == (200, b"")
    assert get(space, "/proc/version").text == output(space, "cat /proc/version") != ""


def test_a_refused_removal_or_move_loses_nothing(space):
    files = "/mnt/data/f /home/user/f /var/tmp/f fixed/d/f"
    output(space, f"mkdir -p fixed/d new; touch {files}; chmod 555 fixed")
    for path in ("/mnt", "/home", "/var", "fixed/d"):
        refused(call(space, "DELETE", "files", path=path, recursive=True), 403, "permission_denied")
    refused(call(space, "POST", "rename", path="new", to="../tmp"), 403, "permission_denied")
    output(space, f"cat {files} && touch /tmp/f")


@in_each_jail
@pytest.mark.parametrize("compression", ["", "gz"])
def test_a_directory_goes_in_and_out_as_tar(space, compression):
    big = os.urandom(2 * MIB)
    put(space, "repo/src/kept", b"kept")
    put(space, "repo/src/old", b"old")
    sent = tar(
        ("./src/old", big),
        ("run.sh", {"data": b"#!", "mode": 0o4775, "mtime": 99}),
        ("fixed", {"type": DIRTYPE, "mode": 0o555}),
        ("fixed/up", link("../run.sh")),
        ("same", {"type": LNKTYPE, "linkname": "run.sh"}),
        mode=f"w:{compression}",
    )
    assert call(space, "PUT", "archive", sent, path="repo").status_code == 204
    output(space, "mkfifo repo/fifo")
    with tarfile.open(
        fileobj=io.BytesIO(call(space, "GET", "archive", path="repo").content)
    ) as got:
        assert got.getnames() == [
            "fixed",
            "fixed/up",
            "run.sh",
            "same",
            "src",
            "src/kept",
            "src/old",
        ]
        assert got.extractfile("src/old").read() == big
        script, fixed = got.getmember("run.sh"), got.getmember("fixed")
        assert (script.mode, script.mtime, fixed.mode) == (0o775, 99, 0o555)
        assert (got.getmember("fixed/up").linkname, got.getmember("same").islnk()) == (
            "../run.sh",
            True,
        )


@in_each_jail
def test_a_bad_archive_changes_nothing(space):
    put(space, "d/a", b"old")
    good = ("a", b"new")
    whole = tar(good, ("b", bytes(5000)))
    bad = [
        *(tar(good, (name, b"")) for name in ("../x", "/tmp/x", "s/../../x", "a/x", "s/" * 101)),
        *(tar(good, ("l", link(target))) for target in ("/etc", "../x", "s/../../x")),
        *(tar(good, ("n", {"type": kind})) for kind in (FIFOTYPE, CHRTYPE)),
        tar(good, ("l", link(".")), ("l/x", b"")),
        tar(good, ("out", link("l/..")), ("l", link("."))),
        tar(good, ("h", {"type": LNKTYPE, "linkname": "/etc/passwd"})),
        *(b"", b"not a tar" * 99, whole[:1100], whole[:3000], whole[:1024] + b"?" + whole[1025:]),
        tar(good, mode="w:gz")[:-6],
    ]
    for each in bad:
        refused(call(space, "PUT", "archive", each, path="d"), 422, "invalid_archive")
    refused(call(space, "PUT", "archive", bad[0], path="new/deep"), 422, "invalid_archive")
    refused(call(space, "PUT", "archive", tar(("z", b""), ("d", b""))), 409, "not_a_file")
    refused(call(space, "PUT", "archive", whole, path="d/a"), 409, "not_a_directory")
    assert (names(space), get(space, "d/a").text) == (["d", "d/a"], "old")


@in_modes(MODES, quick=[])
def test_a_tar_bomb_is_refused_and_the_workspace_is_whole(space):
    space.value("x = 1")
    third = bytes(DISK_BYTES // 3)
    for members in ([("a", bytes(DISK_BYTES + 1))], [(name, third) for name in "abcd"]):
        refused(call(space, "PUT", "archive", tar(*members, mode="w:gz")), 413, "file_too_large")
    assert (names(space), space.value("import time; time.sleep(0.1); x")) == ([], 1)


@in_modes(LIMITED, quick=[])
def test_an_upload_does_not_count_against_the_memory_limit(host):
    space = host.open(memory_mb=12)
    for name in "abc":
        assert put(space, name, bytes(5 * MIB)).is_success
    assert space.value("import time; time.sleep(0.1); len(open('c', 'rb').read(9))") == 9


def test_files_are_served_while_a_call_is_running(host, space):
    with host.stream("mine(); open('a').read()", workspace=space.id, callbacks=["mine"]) as stream:
        asked = stream.until("call")
        put(space, "a", b"meanwhile")
        assert names(space) == ["a"]
        stream.send(type="return", id=asked["id"])
        assert stream.until("result")["result"] == "'meanwhile'"


@pytest.mark.slow
def test_a_branch_waits_for_a_slow_upload(space):
    def slowly():
        for _ in range(30):  # for longer than a branch waits for a command
            yield bytes(1 << 16)
            time.sleep(0.1)

    upload = in_background(put, space, "a", slowly())
    wait_for(lambda: names(space), "its draft")
    _, branch = space.branch()
    assert upload.result(60).status_code == 204
    assert names(branch) == names(space) == ["a"]
