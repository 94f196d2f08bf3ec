"""The log of a workspace's files, when they change during a scan or after a replay."""

import os
import random
import shutil
from contextlib import suppress

import pytest
from warmgraph.sandboxes.guest.saved_files.changes import LoggedFiles, Scan
from warmgraph.sandboxes.guest.saved_files.replay import Replay
from warmgraph.sandboxes.guest.saved_files.undo import Undo


@pytest.fixture
def known_at(tmp_path):
    opened = []

    def make(name):
        (tmp_path / name / "work").mkdir(parents=True)
        opened.append(os.open(tmp_path / name, os.O_RDONLY))
        return LoggedFiles(opened[-1], ["work"], -1)

    yield make
    for fd in opened:
        os.close(fd)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_file_whose_directory_is_away_during_a_scan_is_in_the_next(tmp_path, known_at, is_replaced):
    known, folder, aside = known_at("live"), tmp_path / "live/work/in", tmp_path / "live/work/out"
    folder.mkdir()
    (folder / "file").write_text("kept")
    log = b""
    for record in Scan(known, False, 0).records():
        log += record
        if b"empty" in record:  # it has been listed, and is yet to be read
            folder.rename(aside)
            if is_replaced:
                folder.mkdir()
                (folder / "file").write_text("other")
    if is_replaced:
        (folder / "file").unlink()
    aside.rename(folder)
    log += b"".join(Scan(known, False, 0).records())
    replay = Replay(known_at("woken"))
    replay.feed(log)
    replay.finish()
    assert (tmp_path / "woken/work/in/file").read_text() == "kept"


def test_scan_leaves_a_locked_directory_locked(tmp_path, known_at):
    known, folder = known_at("live"), tmp_path / "live/work/locked"
    folder.mkdir()
    (folder / "file").write_text("kept")
    folder.chmod(0)
    assert b"kept" in b"".join(Scan(known, False, 0).records())
    mode = folder.stat().st_mode & 0o777
    folder.chmod(0o700)
    assert mode == 0


def change_at_random(work, chance, count):
    """Write, remove, move and link entries under a few names, so that their kinds often change."""

    def any_path():
        return work.joinpath(*chance.choices("abc", k=chance.randint(1, 3)))

    changes = [
        lambda path: path.write_bytes(chance.randbytes(8)),
        lambda path: path.write_bytes(chance.randbytes(8)),
        lambda path: path.mkdir(parents=True),
        lambda path: path.unlink(),
        lambda path: shutil.rmtree(path),
        lambda path: path.rename(any_path()),
        lambda path: path.symlink_to("/missing/target"),
        lambda path: path.hardlink_to(any_path()),
    ]
    for _ in range(count):
        with suppress(OSError):
            chance.choice(changes)(any_path())


def contents(work):
    def content(path):
        return "link" if path.is_symlink() else "folder" if path.is_dir() else path.read_bytes()

    return {path.relative_to(work): content(path) for path in work.rglob("*")}


def applied(replay, log):
    replay.feed(log)
    replay.finish()


@pytest.mark.parametrize("seed", [*range(20), 573, 1072])  # those two have outdated links
def test_undo_puts_back_what_changed_and_the_next_scan_has_the_rest(tmp_path, known_at, seed):
    chance, live, woken, log = random.Random(seed), known_at("live"), known_at("woken"), b""
    for _ in range(4):
        change_at_random(tmp_path / "live/work", chance, 30)
        log += b"".join(Scan(live, False, 0).records())
    applied(Replay(woken), log)
    change_at_random(tmp_path / "woken/work", chance, 20)
    saved, changed = contents(tmp_path / "live/work"), contents(tmp_path / "woken/work")
    applied(Undo(woken), log)
    undone = contents(tmp_path / "woken/work")
    assert saved.items() <= undone.items()
    assert undone.keys() <= saved.keys() | changed.keys()
    applied(Replay(known_at("again")), log + b"".join(Scan(woken, False, 0).records()))
    assert contents(tmp_path / "again/work") == undone


def test_undo_leaves_an_unchanged_file_untouched(tmp_path, known_at):
    live, woken, kept = known_at("live"), known_at("woken"), tmp_path / "woken/work/kept"
    for name in ("kept", "removed"):
        (tmp_path / "live/work" / name).write_text(name)
    applied(Replay(woken), log := b"".join(Scan(live, False, 0).records()))
    changed_ns = kept.stat().st_ctime_ns
    kept.with_name("removed").unlink()
    applied(Undo(woken), log)
    assert kept.with_name("removed").read_text() == "removed"
    assert kept.stat().st_ctime_ns == changed_ns
