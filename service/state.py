"""The state directory: plain files, and the one way in which the service changes them.

A change is first made durable with `State.commit`, and only then applied in memory, so a refusal
means that nothing changed. A change that must hold whatever the disk does, such as a revocation,
is applied first and then given to `State.commit_or_defer`.
"""

import fcntl
import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..client.discovery import FORMAT_FILE, LOCK_FILE, TOKEN_FILE, URL_FILE
from ..sandboxes.host.syncing import sync_directory
from ..sandboxes.protocol import SetupError

log = logging.getLogger(__name__)

FORMAT = 1
ONTOLOGY_FILE = "ontology_capability.ttl"
HISTORY_FOLDER = "history"
_DRAFT = ".draft-"


Files = Mapping[str, bytes | None]
"""New contents by name in the state directory. None deletes a file."""


class NotSaved(OSError):
    """The state directory could not be written, and is as it was."""


def write_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace a file so that a crash leaves the old content or the new, and an error the old.

    A link is followed, and a file that exists keeps its mode.
    """
    change_files({path.resolve(): content}, mode)


def change_files(contents: Mapping[Path, bytes | None], mode: int = 0o600) -> None:
    """Write and delete files durably. If any step fails, undo the others and raise OSError.

    All that needs space is done first, so that both the change and its undoing are only renames.
    """
    with ExitStack() as drafts, ExitStack() as undo:

        def draft_beside(path: Path, content: bytes | None = None) -> Path:
            draft = path.with_name(_DRAFT + secrets.token_hex(8))
            drafts.callback(_discard, draft)
            if content is not None:
                _write_synced(draft, content, path.stat().st_mode if path.exists() else mode)
            return draft

        renames = []  # each with the rename that undoes it
        for path, content in contents.items():
            if content is not None:
                new = draft_beside(path, content)
                if path.exists():
                    old = draft_beside(path, path.read_bytes())
                    renames.append(((new, path), (old, path)))
                else:
                    renames.append(((new, path), (path, new)))
            elif path.exists():
                aside = draft_beside(path)
                renames.append(((path, aside), (aside, path)))
        for forward, back in renames:
            os.replace(*forward)
            undo.callback(os.replace, *back)
        for folder in {source.parent for (source, _), _ in renames}:
            sync_directory(folder)
        undo.pop_all()


def _write_synced(path: Path, content: bytes, mode: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fchmod(file.fileno(), mode & 0o777)
        os.fsync(file.fileno())


def _discard(draft: Path) -> None:
    with suppress(OSError):  # one that stays is deleted at the next start
        draft.unlink()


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
        self._deferred: dict[str, bytes | None] = {}
        try:
            self._check_format()
            self._written.mkdir(0o700, parents=True, exist_ok=True)
            if not overlay:
                with _locked(path):  # so as not to meet a client that is testing the lock
                    self._take_lock()
                self._remove_leftovers()
        except OSError as cause:
            raise SetupError(
                f"Cannot use {path} as the state directory: {cause.strerror}.",
                "Correct that, or choose another with --state-dir.",
            ) from None

    def close(self) -> None:
        """Try once more to save what was deferred, remove the address, and release the lock."""
        self._commit_deferred()
        if self._deferred:
            log.error("changes to these files were never saved: %s", ", ".join(self.unsaved()))
        if self._lock is not None:
            _discard(self.path / URL_FILE)
            os.close(self._lock)
            self._lock = None

    def predates_history(self) -> bool:
        """Return whether a release that kept no history has used the directory."""
        return (self.path / FORMAT_FILE).exists() and not (self.path / HISTORY_FOLDER).exists()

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

    def commit(self, files: Files) -> None:
        """Write and delete files durably, all or none. Raises NotSaved.

        What was deferred for one of these files is dropped, since the new content includes it.
        """
        contents: dict[Path, bytes | None] = {}
        try:
            for name, content in files.items():
                path = self._written / name if content is None else self.place_for(name).resolve()
                contents[path] = content
            change_files(contents)
        except OSError as cause:
            raise NotSaved(cause.errno, cause.strerror, ", ".join(files)) from cause
        for name in files:
            self._deferred.pop(name, None)

    def commit_or_defer(self, files: Files) -> bool:
        """Commit a change that already holds in memory. Return whether it is on disk.

        If it is not, `save_deferred` tries again until it is.
        """
        try:
            self.commit(files)
        except NotSaved as cause:
            log.error("a change holds only until a restart, unless it can yet be saved: %s", cause)
            self._deferred |= files
            return False
        return True

    async def save_deferred(self) -> None:
        """Try again to commit the changes that were deferred. The service does so every second."""
        self._commit_deferred()

    def unsaved(self) -> list[str]:
        """Return the names of the files that have a deferred change."""
        return sorted(self._deferred)

    def write(self, name: str, content: bytes) -> None:
        """Commit one file."""
        self.commit({name: content})

    def delete(self, name: str) -> None:
        """Commit the deletion of one file, if it exists."""
        self.commit({name: None})

    def listing(self, folder: str) -> list[Path]:
        """Return the paths in a folder, without hidden files and drafts."""
        return [path for path in (self.path / folder).glob("*") if not path.name.startswith(".")]

    def _commit_deferred(self) -> None:
        for name, content in list(self._deferred.items()):
            with suppress(NotSaved):
                self.commit({name: content})
                log.info("%s is now saved", name)

    def _check_format(self) -> None:
        with suppress(FileNotFoundError):
            found = (self.path / FORMAT_FILE).read_bytes().strip().decode(errors="replace")
            if found != str(FORMAT):
                raise SetupError(
                    f"The state directory {self.path} has format {found[:20]!r}, and this release "
                    f"reads format {FORMAT}.",
                    "Upgrade warmgraph, or choose another with --state-dir.",
                )

    def _take_lock(self) -> None:
        lock = os.open(self.path / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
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
        if not (self.path / FORMAT_FILE).exists():
            (self.path / HISTORY_FOLDER).mkdir(0o700, exist_ok=True)
            self.write(FORMAT_FILE, b"%d\n" % FORMAT)
