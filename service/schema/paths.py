"""Paths in a run or a workspace, and the description of what is at one."""

from collections.abc import Callable
from typing import Annotated, Literal, NotRequired

from pydantic import AfterValidator
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from .refusals import Refusal
from .text import check_system_text

_LONGEST_NAME = 255
_DEEPEST_PATH = 100


def relative_path(path: str) -> str:
    """Return a normalised path inside the work directory, or raise ValueError."""
    parts = [part for part in check_system_text(path).split("/") if part not in ("", ".")]
    if path.startswith("/") or ".." in parts:
        raise ValueError(f"{path[:200]!r} leaves the work directory. Give a relative path, no '..'")
    if not parts or len(parts) > _DEEPEST_PATH:
        raise ValueError(f"a path has 1 to {_DEEPEST_PATH} names")
    if any(len(part.encode()) > _LONGEST_NAME for part in parts):
        raise ValueError(f"a name in a path has at most {_LONGEST_NAME} bytes")
    return "/".join(parts)


def guest_path(path: str) -> str:
    """Return a path without its empty and "." parts, or raise ValueError.

    It is absolute, or starts from the work directory. A ".." stays, since it may follow a link.
    """
    if "\0" in path:
        raise ValueError("it has a NUL character")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if len(parts) > _DEEPEST_PATH:
        raise ValueError(f"a path has at most {_DEEPEST_PATH} names")
    try:
        if any(len(part.encode(errors="surrogateescape")) > _LONGEST_NAME for part in parts):
            raise ValueError(f"a name in a path has at most {_LONGEST_NAME} bytes")
    except UnicodeEncodeError:
        raise ValueError("it has a lone surrogate, so it is not text") from None
    return ("/" if path.startswith("/") else "") + "/".join(parts)


def checked_path(path: str, normalise: Callable[[str], str], fix: str) -> str:
    """Return `normalise(path)`, or raise the Refusal for a path that it does not take."""
    try:
        return normalise(path)
    except ValueError as fault:
        raise Refusal("invalid_path", f"The path is refused: {fault}.", fix) from None


GuestPath = Annotated[str, AfterValidator(guest_path)]


class EntryReply(TypedDict):
    """A file, a directory or a link. `mode` has its permission bits, and `target` is a link's."""

    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    modified: str
    target: NotRequired[str]
