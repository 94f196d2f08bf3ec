"""The commands of `warmgraph workspace` that work on files."""

import os
import posixpath
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Argument, Exit, Option

from ....client import Refused, WarmgraphError, Workspace
from ..connect import attached
from ..exits import reader_has_gone
from ..flags import AsJson, StateDir, WorkspaceId
from ..printing import print_json, print_table

Remote = Annotated[str, Argument(metavar="PATH", help="Absolute, or from the work directory.")]


def put(
    id: WorkspaceId,
    local: Annotated[str, Argument(help="A file, a directory, or - for standard input.")],
    path: Annotated[str | None, Argument(help="Default: its own name.")] = None,
    state_dir: StateDir = None,
) -> None:
    """Copy a local file or directory into a workspace."""
    name = os.path.basename(os.path.abspath(local))
    with attached(id, state_dir) as workspace, _local_errors():
        if os.path.isdir(local):
            return workspace.upload_directory(name if path is None else path, local)
        if local == "-":
            if path is None:
                raise WarmgraphError("Standard input has no name.", "Give the PATH to write.")
            return workspace.upload_from(path, sys.stdin.buffer)
        if path is None or path.endswith("/") or _is_directory(workspace, path):
            path = posixpath.join(path or "", name)
        workspace.upload_from(path, local)
        if os.access(local, os.X_OK):
            workspace.run(["chmod", "+x", "--", path])


def get(
    id: WorkspaceId,
    path: Remote,
    local: Annotated[
        str | None, Argument(help="Default: its own name. - is standard output.")
    ] = None,
    state_dir: StateDir = None,
) -> None:
    """Copy a file or directory out of a workspace. To standard output, a directory goes as tar."""
    name = posixpath.basename(path.rstrip("/"))
    if local is None and name in ("", ".", ".."):
        raise WarmgraphError(f"{path!r} has no name of its own.", "Say where to save it.")
    with attached(id, state_dir) as workspace, _local_errors():
        if workspace.stat(path).type == "directory":
            if local == "-":
                return workspace.download_archive(path, sys.stdout.buffer)
            return workspace.download_directory(path, local or name)
        if local and local != "-" and os.path.isdir(local):
            local = os.path.join(local, name)
        workspace.download_to(path, sys.stdout.buffer if local == "-" else local or name)


def ls(
    id: WorkspaceId,
    path: Remote = "",
    depth: Annotated[int, Option(help="How many levels to list.")] = 1,
    as_json: AsJson = False,
    state_dir: StateDir = None,
) -> None:
    """List a directory of a workspace."""
    with attached(id, state_dir) as workspace:
        entry = workspace.stat(path)
        entries = workspace.entries(path, depth) if entry.type == "directory" else [entry]
    if as_json:
        return print_json([each.raw for each in entries])
    rows = []
    for each in entries:
        modified = f"{each.modified:%Y-%m-%d %H:%M}"
        name = f"{each.path} -> {each.target}" if each.target else each.path
        rows.append([each.type, f"{each.mode:o}", str(each.size), modified, name])
    print_table(("type", "mode", "bytes", "modified (UTC)", "path"), rows)


def rm(
    id: WorkspaceId,
    path: Remote,
    recursive: Annotated[bool, Option("--recursive", "-r", help="With all that is in it.")] = False,
    state_dir: StateDir = None,
) -> None:
    """Remove a file or directory of a workspace."""
    with attached(id, state_dir) as workspace:
        workspace.remove(path, recursive)


COMMANDS = (put, get, ls, rm)


def _is_directory(workspace: Workspace, path: str) -> bool:
    try:
        return workspace.stat(path).type == "directory"
    except Refused:  # the upload will say what is wrong, if anything is
        return False


@contextmanager
def _local_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise Exit(reader_has_gone()) from None
    except OSError as cause:
        detail = f"Cannot use {cause.filename or 'the local file'}: {cause.strerror}."
        raise WarmgraphError(detail, "Check the local path.") from None
