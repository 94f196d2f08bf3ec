"""The routes for a workspace's files, described without I/O."""

from urllib.parse import quote, urlencode

from ..entries import DirectoryEntry
from .calls import Body, Call, no_content, workspace_path


def upload(id: str, path: str, content: str | Body) -> Call[None]:
    """Write a file."""
    body = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    body = bytes(body) if isinstance(body, bytearray | memoryview) else body
    headers = {"Content-Type": "application/octet-stream"}
    return Call("PUT", _at(id, "files", path=path), no_content, body, headers, open_ended=True)


def download(id: str, path: str) -> Call[bytes]:
    """Read a file."""
    return Call("GET", _at(id, "files", path=path), lambda reply: reply.content, open_ended=True)


def upload_archive(id: str, path: str, content: Body) -> Call[None]:
    """Add a tar archive's members to a directory."""
    headers = {"Content-Type": "application/x-tar"}
    return Call("PUT", _at(id, "archive", path=path), no_content, content, headers, open_ended=True)


def download_archive(id: str, path: str) -> Call[None]:
    """Read a directory as a tar archive. The caller reads the reply as it comes."""
    return Call("GET", _at(id, "archive", path=path), no_content, open_ended=True)


def entries(id: str, path: str, depth: int) -> Call[list[DirectoryEntry]]:
    """List a directory."""
    address = _at(id, "entries", path=path, depth=depth)
    return Call(
        "GET",
        address,
        lambda reply: [*map(DirectoryEntry.from_reply, reply.json())],
        open_ended=True,
    )


def stat(id: str, path: str, follow_links: bool) -> Call[DirectoryEntry]:
    """Describe one path."""
    address = _at(id, "stat", path=path, follow_links=follow_links)
    return Call(
        "GET", address, lambda reply: DirectoryEntry.from_reply(reply.json()), open_ended=True
    )


def make_directory(id: str, path: str) -> Call[bool]:
    """Make a directory, and say whether it is new."""
    address = _at(id, "directories", path=path)
    return Call("POST", address, lambda reply: reply.status_code == 201, open_ended=True)


def rename(id: str, path: str, to: str) -> Call[None]:
    """Move a file or a directory."""
    return Call("POST", _at(id, "rename", path=path, to=to), no_content, open_ended=True)


def remove(id: str, path: str, recursive: bool) -> Call[None]:
    """Remove a file or a directory."""
    address = _at(id, "files", path=path, recursive=recursive)
    return Call("DELETE", address, no_content, open_ended=True)


def _at(id: str, route: str, **values: object) -> str:
    """Return a route's address. httpx's own `params` cannot carry a name that is not UTF-8."""
    query = urlencode(values, errors="surrogateescape", quote_via=quote)
    return f"{workspace_path(id)}/{route}?{query}"
