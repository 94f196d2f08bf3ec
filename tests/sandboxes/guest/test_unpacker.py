"""A machine unpacks packages as they arrive."""

import io
import tarfile
import tempfile
from pathlib import Path

import pytest
from support.services import wait_for
from warmgraph.sandboxes.guest.vm.unpacker import Unpacker

CONTENT = b"x" * (1 << 20)


@pytest.fixture
def unpacker(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return Unpacker()


def test_a_file_is_there_before_the_archive_has_ended(unpacker, tmp_path):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name in ("first", "second"):
            member = tarfile.TarInfo(name)
            member.size = len(CONTENT)
            archive.addfile(member, io.BytesIO(CONTENT))
    unpacker.write(packed.getvalue()[:-100_000])
    wait_for(lambda: list(tmp_path.glob("*/first")), "the first file")
    unpacker.write(packed.getvalue()[-100_000:])
    assert [each.read_bytes() for each in Path(unpacker.finish()).iterdir()] == [CONTENT] * 2


def test_a_failure_is_named_and_leaves_nothing(unpacker, tmp_path):
    unpacker.write(CONTENT)
    with pytest.raises(OSError, match="the packages could not be put in its"):
        unpacker.finish()
    assert not list(tmp_path.iterdir())
