"""The state directory: plain files, each written whole and synced before it is acknowledged."""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..client.discovery import TOKEN_FILE, URL_FILE
from ..sandboxes.host.syncing import sync_directory
from ..sandboxes.protocol import SetupError

FORMAT = 1
ONTOLOGY_FILE = "ontology_capability.ttl"
_DRAFT = ".draft-"


def write_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace a file so that a crash leaves either the old content or the new.

    A link is followed, and a file that exists keeps its mode.
    """
    path = path.resolve()
    with suppress(FileNotFoundError):
        mode = path.stat().st_mode & 0o777
    fd, draft = tempfile.mkstemp(prefix=_DRAFT, dir=path.parent)
    try:
        with open(fd, "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(fd, mode)
            os.fsync(fd)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
    sync_directory(path.parent)


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Lock a directory briefly. This is not the lock that a service holds while it runs."""
    fd = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot lock a directory
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def admin_token(directory: Path) -> str:
    """Return the admin's token, and make it if there is none.

    `warmgraph token` may run just as the service starts, so either may be first.
    """
    path = directory / TOKEN_FILE
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        with _locked(directory):
            with suppress(FileNotFoundError, UnicodeDecodeError):
                if token := path.read_text(encoding="utf-8").strip():
                    return token
            token = secrets.token_urlsafe(32)
            path.unlink(missing_ok=True)  # or the new one would take its mode
            write_atomically(path, f"{token}\n".encode())
            return token
    except OSError as cause:
        raise SetupError(
            f"Cannot keep a token in {path}: {cause.strerror}.",
            "Correct that, choose another --state-dir, or set WARMGRAPH_TOKEN.",
        ) from None


def cache_directory() -> Path | None:
    """Return the directory for what only saves time and may be deleted, if the user has one."""
    home = os.environ.get("XDG_CACHE_HOME", "")
    with suppress(RuntimeError):  # a user with no home
        return (Path(home) if home.startswith("/") else Path.home() / ".cache") / "warmgraph"


class State:
    """The state directory, locked for one service.

    With an `overlay` it is only read and is not locked, and all writes go to the overlay.
    """

    def __init__(self, path: Path, overlay: Path | None = None) -> None:
        self.path = path
        self.is_read_only = overlay is not None
        self._written = overlay or path
        self._lock: int | None = None
        try:
            self._check_format()
            self._written.mkdir(0o700, parents=True, exist_ok=True)
            if not overlay:
                self._take_lock()
                self._remove_leftovers()
        except OSError as cause:
            raise SetupError(
                f"Cannot use {path} as the state directory: {cause.strerror}.",
                "Correct that, or choose another with --state-dir.",
            ) from None

    def close(self) -> None:
        """Remove the service's address, and release the lock."""
        if self._lock is not None:
            (self.path / URL_FILE).unlink(missing_ok=True)
            os.close(self._lock)
            self._lock = None

    def find(self, name: str) -> Path | None:
        """Return the path from which to read a file, or None if it does not exist."""
        return next((p for p in (self._written / name, self.path / name) if p.exists()), None)

    def place_for(self, name: str) -> Path:
        """Return the path at which to write a file, and make its folder."""
        path = self._written / name
        if not path.parent.exists():
            path.parent.mkdir(exist_ok=True)
            sync_directory(self._written)
        return path

    def write(self, name: str, content: bytes) -> None:
        """Write a file, whole and synced."""
        write_atomically(self.place_for(name), content)

    def delete(self, name: str) -> None:
        """Delete a file durably, if it exists."""
        with suppress(FileNotFoundError):
            (self._written / name).unlink()
            sync_directory((self._written / name).parent)

    def listing(self, folder: str) -> list[Path]:
        """Return the paths in a folder, without hidden files and drafts."""
        return [path for path in (self.path / folder).glob("*") if not path.name.startswith(".")]

    def _check_format(self) -> None:
        with suppress(FileNotFoundError):
            found = (self.path / "format").read_bytes().strip().decode(errors="replace")
            if found != str(FORMAT):
                raise SetupError(
                    f"The state directory {self.path} has format {found[:20]!r}, and this release "
                    f"reads format {FORMAT}.",
                    "Upgrade warmgraph, or choose another with --state-dir.",
                )

    def _take_lock(self) -> None:
        lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(lock, 20).decode(errors="replace").strip()
            os.close(lock)
            raise SetupError(
                f"Another service (process {holder}) is using the state directory {self.path}.",
                "Stop it, or choose another with --state-dir.",
            ) from None
        self._lock = lock
        os.ftruncate(lock, 0)
        os.write(lock, b"%d\n" % os.getpid())

    def _remove_leftovers(self) -> None:
        """Delete the address and drafts that a killed service left, and mark the format."""
        (self.path / URL_FILE).unlink(missing_ok=True)
        with _locked(self.path):
            for pattern in (f"{_DRAFT}*", f"*/{_DRAFT}*"):
                for draft in self.path.glob(pattern):
                    if draft.is_file():
                        draft.unlink()
        if not (self.path / "format").exists():
            self.write("format", b"%d\n" % FORMAT)
