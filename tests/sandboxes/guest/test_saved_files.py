"""The log of a workspace's files, when they change while they are being scanned."""

import os

import pytest
from warmgraph.sandboxes.guest.saved_files.changes import LoggedFiles, Scan
from warmgraph.sandboxes.guest.saved_files.replay import Replay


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
