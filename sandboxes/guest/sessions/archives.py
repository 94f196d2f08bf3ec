"""Directories as tar streams. Only a file worker imports `tarfile`, so that no parent has it."""

from __future__ import annotations

import errno
import io
import os
import stat
from contextlib import suppress
from importlib import import_module
from typing import IO, TYPE_CHECKING, Any

from ..system import folders
from ..system.frames import CHUNK
from . import transfers
from .transfers import DiskRoom

if TYPE_CHECKING:
    from tarfile import TarFile, TarInfo

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
_TAR_MAGIC = slice(257, 262)  # a plain archive begins with a name, which could look like those
_ENDS_OF_ARCHIVE = ("EOFHeaderError", "EmptyHeaderError")  # a block of zeros, or nothing more
_DEEPEST = 100
_MOST_MEMBERS = 100_000


def pack(directory: str, output: IO[bytes], disk_bytes: int) -> None:
    """Write what is in a directory as a tar stream, without its FIFOs, sockets and devices."""
    import tarfile

    def keep(member: TarInfo) -> TarInfo | None:
        if member.isdev():
            return None
        refuse_if_too_sparse(os.lstat(os.path.join(directory, member.name)), disk_bytes)
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    names = sorted(os.listdir(directory))
    # Not closed after a failure, which would make a part of the archive look like the whole.
    archive = tarfile.open(fileobj=output, mode="w|")  # noqa: SIM115
    for name in names:
        archive.add(os.path.join(directory, name), name, filter=keep)
    archive.close()


def refuse_if_too_sparse(status: os.stat_result, disk_bytes: int) -> None:
    """Raise EFBIG for a sparse file whose holes alone are larger than a workspace's disk."""
    if status.st_size - status.st_blocks * 512 > disk_bytes:
        raise OSError(errno.EFBIG, "it is a sparse file, larger than a workspace's disk")


def unpack(directory: str, source: io.BufferedReader, room: DiskRoom, disk_bytes: int) -> None:
    """Add an archive's members to a directory, whole or not at all. A bad one raises EBADMSG."""
    with transfers.making_directories(directory):
        draft = transfers.draft_name(directory)
        os.mkdir(draft)
        try:
            modes = _extract(source, draft, room, disk_bytes)
            moves = _moves(draft, directory, "")
            for name in moves:
                move(os.path.join(draft, name), os.path.join(directory, name))
                transfers.remove_bytecode(os.path.join(directory, name))
        finally:
            folders.remove_path(draft)
    moved = set(moves)
    for name in sorted(modes, reverse=True):  # a directory that was there keeps its own mode
        parts = name.split("/")
        if any("/".join(parts[: end + 1]) in moved for end in range(len(parts))):
            os.chmod(os.path.join(directory, name), modes[name])


def move(path: str, to: str) -> None:
    """Do as `os.rename`, and copy where that cannot cross from one mount to another."""
    try:
        os.rename(path, to)
    except OSError as cause:
        if cause.errno != errno.EXDEV:
            raise
        import shutil

        transfers.require_removable(path)
        draft = transfers.draft_name(os.path.dirname(to))
        try:
            if stat.S_ISDIR(os.lstat(path).st_mode):
                shutil.copytree(path, draft, symlinks=True)
            else:
                shutil.copy2(path, draft, follow_symlinks=False)
            os.rename(draft, to)
        finally:
            transfers.remove_tree(draft)
        transfers.remove_tree(path)


def _extract(source: Any, draft: str, room: DiskRoom, disk_bytes: int) -> dict[str, int]:
    """Extract an archive into a new directory. Returns the modes that its directories must get."""
    import tarfile

    class CheckedHeader(tarfile.TarInfo):
        """`tarfile` takes a damaged header for the end of the archive, and says nothing."""

        @classmethod
        def fromtarfile(cls, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().fromtarfile(*args, **kwargs)
            except tarfile.HeaderError as cause:
                if type(cause).__name__ in _ENDS_OF_ARCHIVE:
                    raise
                raise tarfile.ReadError(f"a header is damaged or cut short: {cause}") from None

    root = os.open(draft, os.O_RDONLY)
    modes: dict[str, int] = {}
    try:
        start = source.peek()
        for magic, module in _COMPRESSIONS.items():
            if start.startswith(magic) and start[_TAR_MAGIC] != b"ustar":
                source = import_module(module).open(source)
        with tarfile.open(fileobj=source, mode="r|", tarinfo=CheckedHeader) as archive:
            for count, member in enumerate(archive):
                if count == _MOST_MEMBERS:
                    raise _bad(f"it has more than {_MOST_MEMBERS} members")
                if member.size > disk_bytes:
                    raise OSError(errno.EFBIG, f"{member.name!r:.200} is larger than the disk")
                _extract_member(archive, member, root, room, modes)
            _refuse_links_that_leave(archive, draft)
        for _ in range(disk_bytes // CHUNK + 1):  # to the checksum, and the end of the upload
            if not source.read(CHUNK):
                return modes
        raise _bad("it goes on long after its last member")
    except Exception as cause:
        if isinstance(cause, OSError) and cause.errno:
            raise
        raise _bad(f"it is not a whole tar archive ({cause or type(cause).__name__})") from None
    finally:
        os.close(root)


def _extract_member(
    archive: TarFile, member: TarInfo, root: int, room: DiskRoom, modes: dict[str, int]
) -> None:
    """Make one member under `root`. Nothing is written through a link."""
    parts = _parts_inside(member.name, member)
    if not parts:
        if member.isdir():
            return
        raise _bad(f"the member {member.name!r} has no name")
    room.take_file()
    try:
        with folders.opened(parts[:-1], root, create=True) as folder:
            if member.isdir():
                os.close(folders.make(parts[-1], folder))
                modes["/".join(parts)] = member.mode & 0o777
            else:
                with suppress(FileNotFoundError):  # a later member replaces an earlier one
                    os.unlink(parts[-1], dir_fd=folder)
                _make_file(archive, member, parts, root, folder, room)
    except OSError as cause:
        if cause.errno not in (errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENOENT):
            raise
        raise _bad(f"{member.name!r:.200} does not fit with the members before it") from None


def _make_file(
    archive: TarFile, member: TarInfo, parts: list[str], root: int, folder: int, room: DiskRoom
) -> None:
    """Make a regular file or a link in `folder`."""
    name = parts[-1]
    if member.isreg():
        fd = os.open(name, folders.NEW_FILE, member.mode & 0o777, dir_fd=folder)
        if stat.S_IMODE(os.fstat(fd).st_mode) != member.mode & 0o777:  # for the umask
            os.fchmod(fd, member.mode & 0o777)
        transfers.copy_in(archive.extractfile(member), fd, room)
        os.utime(name, (member.mtime, member.mtime), dir_fd=folder)
    elif member.issym():
        target = os.path.normpath(os.path.join(*parts[:-1], member.linkname))
        _parts_inside(target, member)
        os.symlink(member.linkname, name, dir_fd=folder)
    elif member.islnk():
        *above, original = _parts_inside(member.linkname, member) or [""]
        with folders.opened(above, root) as its_folder:
            if not stat.S_ISREG(os.lstat(original, dir_fd=its_folder).st_mode):
                raise _bad(f"{member.name!r:.200} is a hard link to what is not a file")
            os.link(original, name, src_dir_fd=its_folder, dst_dir_fd=folder)
    else:
        raise _bad(f"{member.name!r:.200} is a FIFO or a device")


def _refuse_links_that_leave(archive: TarFile, draft: str) -> None:
    """Refuse a link that leads out by way of another, as `up/..` does if `up` is a link to `.`."""
    top = os.path.realpath(draft)
    for member in archive.getmembers():
        if member.issym() and ".." in member.linkname:
            real = os.path.realpath(os.path.join(top, member.name))
            if os.path.commonpath([top, real]) != top:
                raise _bad(f"{member.name!r:.200} leads outside the directory")


def _parts_inside(path: str, member: TarInfo) -> list[str]:
    """Return the names in a path of the archive, or refuse a member that leads out of it."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or ".." in parts:
        raise _bad(f"{member.name!r:.200} leads outside the directory")
    if len(parts) > _DEEPEST:
        raise _bad(f"{member.name!r:.200} lies more than {_DEEPEST} directories deep")
    return parts


def _moves(draft: str, directory: str, above: str) -> list[str]:
    """Return the paths to move from the draft, or raise if something is in the way of one."""
    moves = []
    if not os.access(os.path.join(directory, above), os.W_OK | os.X_OK):
        raise OSError(errno.EACCES, f"the directory {above!r:.200} is not writable")
    for entry in os.scandir(os.path.join(draft, above)):
        name = os.path.join(above, entry.name)
        there = os.path.join(directory, name)
        if entry.is_dir(follow_symlinks=False) and os.path.lexists(there):
            if not os.path.isdir(there):
                raise OSError(errno.ENOTDIR, f"{name!r:.200} is there, and is not a directory")
            moves += _moves(draft, directory, name)
        elif os.path.isdir(there) and not os.path.islink(there):
            raise OSError(errno.EISDIR, f"{name!r:.200} is there, and is a directory")
        else:
            moves.append(name)
    return moves


def _bad(reason: str) -> OSError:
    return OSError(errno.EBADMSG, reason)
