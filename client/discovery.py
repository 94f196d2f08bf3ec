"""Finds the service's address and token. Standard library only, and quick to import."""

import os
from pathlib import Path

DEFAULT_URL = "http://127.0.0.1:8765"
URL_FILE = "url"
TOKEN_FILE = "token"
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
    """Return the URL: the argument, `WARMGRAPH_URL`, what the service wrote, or the default."""
    url = explicit or _from_environment("WARMGRAPH_URL") or _from_file(state_dir, URL_FILE)
    return (url or DEFAULT_URL).rstrip("/")


def find_token(explicit: str | None = None, state_dir: StateDir = None) -> str | None:
    """Return the token: the argument, `WARMGRAPH_TOKEN`, or the admin's in the state directory."""
    return explicit or _from_environment("WARMGRAPH_TOKEN") or _from_file(state_dir, TOKEN_FILE)


def _from_environment(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _from_file(directory: StateDir, name: str) -> str | None:
    try:
        return (state_dir(directory) / name).read_text(encoding="utf-8").strip() or None
    except (OSError, UnicodeDecodeError, RuntimeError):  # RuntimeError: the user has no home
        return None
