"""Finds the service's address and token. Standard library only, and quick to import."""

import os
from contextlib import suppress
from pathlib import Path

from .errors import Unreachable

DEFAULT_URL = "http://127.0.0.1:8765"
URL_FILE = "url"
TOKEN_FILE = "token"
LOCK_FILE = "lock"
FORMAT_FILE = "format"
PRINCIPALS_PREFIX = "wg_"  # of every token but the admin's

StateDir = str | os.PathLike[str] | None


def state_dir(explicit: StateDir = None) -> Path:
    """Return the state directory: the argument, `WARMGRAPH_STATE_DIR`, or the XDG default."""
    if chosen := explicit or os.environ.get("WARMGRAPH_STATE_DIR"):
        return Path(chosen).expanduser()
    xdg_home = Path(os.environ.get("XDG_STATE_HOME", ""))
    if xdg_home.is_absolute():  # The XDG specification has a relative value ignored.
        return xdg_home / "warmgraph"
    return Path.home() / ".local" / "state" / "warmgraph"


def find_url(explicit: str | None = None, state_dir: StateDir = None) -> str:
    """Return the URL: the argument, `WARMGRAPH_URL`, what the service wrote, or the default.

    A `state_dir` that is given comes before the variable. Raises Unreachable if a state directory
    was chosen and no service is using it: a backup has the live service's address and token.
    """
    url = explicit or (None if state_dir else url_variable())
    if not url:
        if not is_unserved(state_dir):
            url = _from_file(state_dir, URL_FILE) or url_variable()
        elif chosen := state_dir or os.environ.get("WARMGRAPH_STATE_DIR"):
            raise Unreachable(
                f"No warmgraph service answers for the state directory {chosen}.",
                "Start one there with `warmgraph serve`, or choose the directory of one that runs.",
            )
    return (url or DEFAULT_URL).rstrip("/")


def url_variable() -> str | None:
    """Return `WARMGRAPH_URL`, if it is set."""
    return _from_environment("WARMGRAPH_URL")


def is_unserved(directory: StateDir = None) -> bool:
    """Return whether this is the state directory of a service that has stopped, or a copy of one.

    A service locks the file `lock` for as long as it runs, and a copy of that file is not locked.
    """
    try:
        path = state_dir(directory)
        if not (path / LOCK_FILE).exists():
            return (path / FORMAT_FILE).exists()
        _try_lock(path)
        return True
    except (OSError, ImportError, RuntimeError):  # it is locked, or there is no telling
        return False


def is_announced(directory: StateDir = None) -> bool:
    """Return whether a state directory has the address of a service that is using it."""
    return _from_file(directory, URL_FILE) is not None and not is_unserved(directory)


def find_token(explicit: str | None = None, state_dir: StateDir = None) -> str | None:
    """Return the token: the argument, `WARMGRAPH_TOKEN`, or the admin's in the state directory."""
    return explicit or _from_environment("WARMGRAPH_TOKEN") or _from_file(state_dir, TOKEN_FILE)


def _try_lock(directory: Path) -> None:
    """Lock a state directory's `lock` for an instant. Raises OSError if a service holds it."""
    import fcntl  # only now, since a client may run on Windows

    # A service that is starting takes this first, and so never meets the lock below.
    turn = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot lock a directory
            fcntl.flock(turn, fcntl.LOCK_SH)
        with open(directory / LOCK_FILE, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    finally:
        os.close(turn)


def _from_environment(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _from_file(directory: StateDir, name: str) -> str | None:
    try:
        return (state_dir(directory) / name).read_text(encoding="utf-8").strip() or None
    except (OSError, UnicodeDecodeError, RuntimeError):  # RuntimeError: the user has no home
        return None
