"""Which components are built, and the builds under way: in the background, one at a time."""

from __future__ import annotations

import asyncio
import json
import logging
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from ..protocol import NotStarted, RungSettings, SetupError, Unfit
from . import cache, packages, processes, recipe
from .packages import Need
from .recipe import Recipe

log = logging.getLogger(__name__)

# A failure that is not the packages' own may have passed by then, as a full disk's does.
_RETRY_AFTER_S = 300


@dataclass(frozen=True)
class Component:
    recipe: Recipe
    path: Path


@dataclass
class _Build:
    name: str
    began: float
    stage: str = "waiting for its turn"
    task: asyncio.Task[None] | None = None
    component: Component | None = None
    failure: str | None = None
    retry_at: float = float("inf")


class Builds:
    def __init__(self, settings: RungSettings) -> None:
        self._settings = settings
        self._builds: dict[Need, _Build] = {}
        self._turn = asyncio.Lock()
        self._is_closed = False

    def built(self, need: Need) -> Component | None:
        build = self._known(need)
        return build.component if build else None

    def failure(self, need: Need) -> str | None:
        build = self._known(need)
        return build.failure if build else None

    def progress(self, need: Need, begin: bool) -> str | None:
        """None if there is nothing to wait for, whether it is built or has failed."""
        build = self._known(need) or (self._begin(need) if begin else None)
        if build is None:
            return f"{_name(need)} is not built yet, which takes about a minute, once"
        if build.component or build.failure:
            return None
        return f"{build.name} is being built ({build.stage}; {monotonic() - build.began:.0f} s)"

    async def wait_for(self, need: Need) -> Component:
        build = self._known(need) or self._begin(need)
        if build.task:
            await asyncio.wait([build.task])  # which goes on if this caller gives up
        if build.component:
            return build.component
        raise (Unfit if need.imports else NotStarted)(build.failure or "the service is stopping")

    def condemn(self, need: Need, reason: str) -> None:
        self._builds[need] = _Build(_name(need), monotonic(), failure=reason)

    def discard(self, need: Need, component: Component, reason: str) -> None:
        log.warning("%s, so it will be built again", reason)
        if (build := self._builds.get(need)) and build.component is component:
            del self._builds[need]
            with suppress(OSError):
                component.path.unlink()

    async def close(self) -> None:
        self._is_closed = True
        if tasks := [build.task for build in self._builds.values() if build.task]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _known(self, need: Need) -> _Build | None:
        """The cache may be emptied at any moment, or filled by another service."""
        if build := self._builds.get(need):
            is_gone = build.component and not build.component.path.exists()
            if not is_gone and monotonic() < build.retry_at:
                return build
            del self._builds[need]
        if not need.imports and (component := self._cached(recipe.root())):
            self._builds[need] = _Build(_name(need), monotonic(), component=component)
        return self._builds.get(need)

    def _cached(self, wanted: Recipe) -> Component | None:
        with suppress(OSError):
            if path := cache.find(self._folder(), wanted.key):
                return Component(wanted, path)
        return None

    def _folder(self) -> Path:
        return cache.directory(self._settings.cache, self._settings.scratch)

    def _begin(self, need: Need) -> _Build:
        build = self._builds[need] = _Build(_name(need), monotonic())
        if not self._is_closed:
            build.task = asyncio.create_task(self._see_through(need, build))
        return build

    async def _see_through(self, need: Need, build: _Build) -> None:
        try:
            wanted = recipe.root()
            if need.imports:
                wanted = await asyncio.to_thread(packages.gather, need, self._settings)
            if not self._cached(wanted):
                async with self._turn:
                    await self._run_builder(wanted, build)
                log.info("%s was built in %.0f s", build.name, monotonic() - build.began)
            build.component = self._cached(wanted)
            if not build.component:
                raise NotStarted("it is missing from the cache")
        except Exception as cause:
            is_told = isinstance(cause, (Unfit, NotStarted, OSError, SetupError))
            build.failure = f"{build.name} could not be built: {cause if is_told else repr(cause)}"
            log.warning("%s", build.failure)
            if not isinstance(cause, Unfit):
                build.retry_at = monotonic() + _RETRY_AFTER_S

    async def _run_builder(self, wanted: Recipe, build: _Build) -> None:
        stage = tempfile.mkdtemp(prefix="wasm-build-", dir=self._settings.scratch)
        order = vars(wanted) | vars(self._settings.warming)
        order |= {"cache": str(self._folder()), "stage": stage, "root": recipe.root().key}
        pipe, last = subprocess.PIPE, ""
        builder = processes.start("builder", stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
        assert builder.stdin
        transport, reader = None, asyncio.StreamReader()
        try:
            builder.stdin.write(f"{json.dumps(order)}\n".encode())
            builder.stdin.flush()
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(reader), builder.stdout
            )
            async for line in reader:
                last = line.decode(errors="replace").strip()
                if last.startswith(("step ", "waiting ")):
                    build.stage = last
                    log.info("building %s: %s", build.name, last)
        finally:
            processes.kill(builder)
            if transport:
                transport.close()
            with suppress(OSError):
                builder.stdin.close()
            await asyncio.to_thread(processes.clear_up, builder, stage)
        if last.startswith("unfit: "):
            raise Unfit(last.removeprefix("unfit: "))
        if last != "built":
            raise NotStarted(f"the builder ended at: {last}".rpartition("failed: ")[2])


def _name(need: Need) -> str:
    return "the wasm component" + (f" with {', '.join(need.imports)}" if need.imports else "")
