"""Serves `pip install` in a workspace. `guest.programs.pip_front` is the other end."""

import asyncio
import json
import tarfile
import tempfile
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from time import time_ns
from typing import Annotated
from weakref import WeakKeyDictionary

from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import Field

from ...sandboxes.guest.programs.package_merging import ARRIVED, PACKAGES
from ...sandboxes.guest.system.frames import CHUNK
from ...sandboxes.tasks import unattended
from .. import audit
from ..execution.environments import with_added, with_apart
from ..execution.recorder import Recorder
from ..schema.refusals import Refusal, refusal_for
from ..schema.requests import Message
from ..snapshots.installer import Pins
from .files import WorkspaceFiles, in_one_piece
from .packages import PackageAdder
from .workspace import Workspace

# From the work directory.
_FOLDER = "../pip"
_PACKAGES = f"../home/{PACKAGES}"
_LARGEST_REQUEST = 256 * 1024
_MOST_REQUESTS = 500  # of one workspace, since they take the service's time and disk
# Versions from one workspace's own files. Each makes the record of its later runs larger.
_MOST_OWN = 500
_LONGEST_PIN = 200
_AFTER_BAD_REQUEST_S = 0.5


class PipRequest(Message):
    """What a guest's pip asks for. Any code in the workspace can write one."""

    id: str = Field(pattern="^[0-9a-f]{16}$")
    requirements: list[Annotated[str, Field(max_length=1000)]] = Field([], max_length=500)
    extras: list[str] = Field([], max_length=50)  # of the project that has these requirements
    upgrade: bool = False
    alone: bool = False  # without their dependencies
    apart: bool = False  # for a directory that has none of the workspace's packages
    # In place of `requirements`: names and versions that pip is to install from the guest's files.
    own: list[tuple[str, str]] = Field([])
    dry_run: bool = False  # to check `own` against the bans, and record nothing


class PipRequests:
    """Answers each workspace's requests, one at a time, beside its calls and commands."""

    def __init__(self, packages: PackageAdder, recorder: Recorder) -> None:
        self._packages, self._recorder = packages, recorder
        self._serving: dict[Workspace, asyncio.Task[None]] = {}
        self._waiting: set[Workspace] = set()
        self._counts = WeakKeyDictionary[Workspace, int]()
        self._own = WeakKeyDictionary[Workspace, set[tuple[str, str]]]()

    def notice(self, workspace: Workspace) -> None:
        """Hear that a workspace may have a new request."""
        self._waiting.add(workspace)
        if workspace not in self._serving:
            self._serving[workspace] = unattended(asyncio.create_task(self._serve(workspace)))

    async def _serve(self, workspace: Workspace) -> None:
        files = WorkspaceFiles(workspace)
        try:
            while workspace in self._waiting and not workspace.ended:
                self._waiting.discard(workspace)
                try:
                    request = await _take_request(files)
                except (Refusal, ValueError):
                    await asyncio.sleep(_AFTER_BAD_REQUEST_S)
                    continue
                reply = json.dumps(await self._answer(workspace, request)).encode()
                with suppress(Refusal):  # the workspace has ended
                    await files.write(f"{_FOLDER}/reply-{request.id}", in_one_piece(reply))
        finally:
            self._waiting.discard(workspace)
            del self._serving[workspace]

    async def _answer(self, workspace: Workspace, request: PipRequest) -> dict[str, object]:
        self._counts[workspace] = self._counts.get(workspace, 0) + 1
        if self._counts[workspace] > _MOST_REQUESTS:
            await asyncio.sleep(_AFTER_BAD_REQUEST_S)
            return {"error": f"pip has asked {_MOST_REQUESTS} times, the limit. Use `packages`."}
        try:
            requirements = self._packages.layers.plain(request.requirements, request.extras)
            own = _normalised(request.own)
        except ValueError as fault:
            return {"error": f"{str(fault)[:1000]} A workspace installs names and its own files."}
        try:
            async with workspace.access():  # so that it does not count as idle
                if own:
                    self._accept(workspace, request, own)
                    return {}
                return {"installed": await self._install(workspace, request, requirements)}
        except Exception as failure:
            refusal = refusal_for(failure, "pip install")
            return {"error": f"{refusal.detail} {refusal.fix}"}

    async def _install(
        self, workspace: Workspace, request: PipRequest, requirements: list[str]
    ) -> list[str]:
        """Deliver what the workspace lacks, and return its names and versions."""
        held = {} if request.apart else workspace.holds | workspace.added
        new = await self._packages.lacking(requirements, held, request.upgrade, request.alone)
        if not new:
            return []
        directory = await self._packages.directory(new)
        self._record(workspace, new, request.apart)
        files, delivery = WorkspaceFiles(workspace), f"{_FOLDER}/delivery-{request.id}"
        async with aclosing(_as_tar(directory)) as pieces:
            await files.unpack(delivery, pieces)
        if not request.apart:
            await files.make_directory(_PACKAGES)
            await files.rename(delivery, f"{_PACKAGES}/{ARRIVED}{time_ns()}")
            workspace.add_distributions(new)
        audit.record("pip_installed", workspace=workspace.id, packages=dict(new))
        return [f"{name}-{version}" for name, version in new]

    def _accept(self, workspace: Workspace, request: PipRequest, own: Pins) -> None:
        """Record versions that come from the workspace's own files, or refuse a banned one."""
        self._packages.refuse_banned(own)
        if request.dry_run:
            return
        so_far = self._own.get(workspace, set()).union(own)
        if len(so_far) > _MOST_OWN:
            detail = f"One workspace may install {_MOST_OWN} versions from its own files."
            raise Refusal("invalid_request", detail, "Install by name, or open a new workspace.")
        self._own[workspace] = so_far
        self._record(workspace, own, request.apart)
        if not request.apart:
            workspace.add_distributions(own)
        audit.record("pip_installed", workspace=workspace.id, packages=dict(own))

    def _record(self, workspace: Workspace, pins: Pins, is_apart: bool) -> None:
        """Add versions to the environment of a workspace, and of its runs under way."""
        if is_apart:
            workspace.environment = with_apart(workspace.environment, pins)
        else:  # It may have imported the versions that these replace, so those stay on record.
            workspace.environment = with_added(workspace.environment, pins, replaces=False)
        self._recorder.note_packages(workspace.id, workspace.environment)


def _normalised(own: list[tuple[str, str]]) -> Pins:
    """Return a guest's names and versions in normal form. Raises ValueError for one with none."""
    if any(len(name + version) > _LONGEST_PIN for name, version in own):
        raise ValueError(f"A name with its version may have {_LONGEST_PIN} characters.")
    return tuple((canonicalize_name(n, validate=True), str(Version(v))) for n, v in own)


async def _take_request(files: WorkspaceFiles) -> PipRequest:
    """Read and remove a workspace's request. Raises Refusal or ValueError if it has none."""
    size, pieces = await files.read(f"{_FOLDER}/request")
    text = b""
    async with aclosing(pieces):
        async for piece in pieces:
            text += piece
            if max(size, len(text)) > _LARGEST_REQUEST:
                raise ValueError("it is too large")
    await files.remove(f"{_FOLDER}/request")
    return PipRequest.model_validate_json(text)


async def _as_tar(directory: str) -> AsyncGenerator[bytes]:
    """Yield a tar archive of what is in a directory."""
    with tempfile.TemporaryFile() as file:

        def pack() -> None:
            with tarfile.open(fileobj=file, mode="w") as archive:
                archive.add(directory, ".")
            file.seek(0)

        await asyncio.to_thread(pack)
        while piece := await asyncio.to_thread(file.read, CHUNK):
            yield piece
