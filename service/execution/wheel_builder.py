"""Builds a wheel from a source distribution, in a jail that has no network."""

import asyncio
import inspect
import json
import tomllib
from collections.abc import Sequence

from packaging.utils import parse_wheel_filename

from ...kg import ADMIN, KnowledgeGraph, Recipe
from ...sandboxes.protocol import MIB, Channel, Job, Limits
from .. import audit
from ..planning.router import Router
from ..rungs.protocol import Rungs
from ..schema.refusals import Refusal
from ..snapshots import build_program, source_archives
from ..snapshots.layers import Layers
from ..snapshots.manager import Snapshots
from ..snapshots.source_archives import SourceArchive

_AT_ONCE = 2
_LIMITS = Limits(timeout_s=600, memory_bytes=2048 * MIB, fetch_bytes=256 * MIB)
_LONGEST_TEXT = 1 * MIB
# What PEP 517 prescribes for a package that names no build system.
_LEGACY = {"requires": ["setuptools>=40.8"], "build-backend": "setuptools.build_meta:__legacy__"}


class WheelBuilder:
    """Runs a package's build system as a snippet, with its build requirements as the layer."""

    def __init__(
        self,
        graph: KnowledgeGraph,
        router: Router,
        rungs: Rungs,
        layers: Layers,
        snapshots: Snapshots,
    ) -> None:
        self._graph, self._router, self._rungs = graph, router, rungs
        self._layers, self._snapshots = layers, snapshots
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def build(self, archive: SourceArchive) -> tuple[str, bytes]:
        """Return the file name and the content of an archive's wheel."""
        name, version = archive.name, str(archive.version)
        self._snapshots.refuse_banned(((name, version),))
        async with self._turns:
            source = await asyncio.to_thread(source_archives.download, archive)
            try:
                file_name, wheel = await self._build(source)
                if parse_wheel_filename(file_name)[:2] != (name, archive.version):
                    raise ValueError(f"it made {file_name}, which is another package's.")
            except (ValueError, TypeError, RecursionError) as cause:
                detail = f"{name} {version} has no wheel, and building one failed: {cause}"
                fix = "A build has no network. Ask for another version, or have a wheel provided."
                raise Refusal("packages_failed", detail, fix) from None
        audit.record("wheel_built", package=name, version=version, sha256=audit.digest(source))
        return file_name, wheel

    async def _build(self, source: bytes) -> tuple[str, bytes]:
        """Read the build system, ask it what else it needs, and build. Raises ValueError."""
        project = await self._run(source, {"do": "read"}, [])
        system = _LEGACY | tomllib.loads(_text(project, "pyproject.toml")).get("build-system", {})
        step = {
            "backend": str(system["build-backend"]),
            "backend_path": system.get("backend-path", []),
        }
        requires = [str(each) for each in system["requires"]]
        asked = await self._run(source, step | {"do": "ask"}, requires)
        requires += _text(asked, "needs").splitlines()
        made = await self._run(source, step | {"do": "build"}, requires)
        if len(made) != 1:
            raise ValueError(f"it made {len(made)} files, and not one wheel.")
        return made.popitem()

    async def _run(self, source: bytes, step: object, requires: Sequence[str]) -> dict[str, bytes]:
        """Run one step of `build_program`, and return the files that it left."""
        snapshot = self._graph.snapshot("base")
        if pins := await self._layers.resolver.resolve_wheels(self._layers.plain(requires)):
            self._snapshots.refuse_banned(pins)
            recipe = Recipe(packages=tuple("==".join(pin) for pin in pins), resolved=pins)
            snapshot = self._graph.draft_snapshot(snapshot.id, recipe.canonical())
        routing = await self._router.route(ADMIN, None, None, ["Confined", "NativeRuntime"])
        job = Job(
            inspect.getsource(build_program).encode(),
            await self._snapshots.blueprint(snapshot),
            stdin=json.dumps(step).encode(),
            files={"source": source},
            fetch=("out/*",),
            limits=_LIMITS,
        )
        try:
            result = await self._rungs.capable(routing)[0].execute(job, Channel())
        finally:
            self._snapshots.retire_unless_usable(snapshot.id, "its build has ended")
        if result.status != "ok":
            said = result.stderr[-1500:].decode(errors="replace").strip()
            raise ValueError(said or (result.error or {}).get("message", result.status))
        return {path.rpartition("/")[2]: bytes(data) for path, data in result.files.items()}


def _text(files: dict[str, bytes], name: str) -> str:
    return files.get(name, b"")[:_LONGEST_TEXT].decode()
