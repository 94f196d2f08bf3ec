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
from .packages import BakedImports
from .recipe import ComponentRecipe

log = logging.getLogger(__name__)

# A build that failed for a passing cause, such as a full disk, is tried again after this time.
_RETRY_AFTER_S = 300


@dataclass(frozen=True)
class Component:
    """A compiled component in the cache."""

    recipe: ComponentRecipe
    path: Path


@dataclass
class _Build:
    """The state of one component's build: under way, done or failed."""

    name: str
    began: float
    stage: str = "waiting for its turn"
    task: asyncio.Task[None] | None = None
    component: Component | None = None
    failure: str | None = None
    retry_at: float = float("inf")


class Builds:
    """Finds components in the cache, and builds those that are missing."""

    def __init__(self, settings: RungSettings) -> None:
        self._settings = settings
        self._builds: dict[BakedImports, _Build] = {}
        self._turn = asyncio.Lock()
        self._is_closed = False

    def built(self, baked: BakedImports) -> Component | None:
        """Return the component, if it is built."""
        build = self._known(baked)
        return build.component if build else None

    def failure(self, baked: BakedImports) -> str | None:
        """Return why the component could not be built, if it could not."""
        build = self._known(baked)
        return build.failure if build else None

    def progress(self, baked: BakedImports, begin: bool) -> str | None:
        """Describe the wait for a component, or return None if it is built or has failed."""
        build = self._known(baked) or (self._begin(baked) if begin else None)
        if build is None:
            return f"{_name(baked)} is not built yet, which takes about a minute, once"
        if build.component or build.failure:
            return None
        return f"{build.name} is being built ({build.stage}; {monotonic() - build.began:.0f} s)"

    async def wait_for(self, baked: BakedImports) -> Component:
        """Return the component, building it first if need be."""
        build = self._known(baked) or self._begin(baked)
        if build.task:
            await asyncio.wait([build.task])  # which goes on if this caller gives up
        if build.component:
            return build.component
        reason = build.failure or "the service is stopping"
        raise Unfit(reason) if baked.imports else NotStarted(reason)

    def mark_failed(self, baked: BakedImports, reason: str) -> None:
        """Record that a component is not to be used or built again."""
        self._builds[baked] = _Build(_name(baked), monotonic(), failure=reason)

    def discard(self, baked: BakedImports, component: Component, reason: str) -> None:
        """Delete a damaged component, so that it is built again."""
        log.warning("%s, so it will be built again", reason)
        if (build := self._builds.get(baked)) and build.component is component:
            del self._builds[baked]
            with suppress(OSError):
                component.path.unlink()

    async def close(self) -> None:
        """Cancel the builds under way."""
        self._is_closed = True
        if tasks := [build.task for build in self._builds.values() if build.task]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _known(self, baked: BakedImports) -> _Build | None:
        """Return what is known of a build, checked against the cache, which others also change."""
        if build := self._builds.get(baked):
            is_gone = build.component and not build.component.path.exists()
            if not is_gone and monotonic() < build.retry_at:
                return build
            del self._builds[baked]
        if not baked.imports and (component := self._cached(recipe.root())):
            self._builds[baked] = _Build(_name(baked), monotonic(), component=component)
        return self._builds.get(baked)

    def _cached(self, wanted: ComponentRecipe) -> Component | None:
        with suppress(OSError):
            if path := cache.find(self._folder(), wanted.key):
                return Component(wanted, path)
        return None

    def _folder(self) -> Path:
        return cache.directory(self._settings.cache, self._settings.scratch)

    def _begin(self, baked: BakedImports) -> _Build:
        """Start a build in the background."""
        build = self._builds[baked] = _Build(_name(baked), monotonic())
        if not self._is_closed:
            build.task = asyncio.create_task(self._build(baked, build))
        return build

    async def _build(self, baked: BakedImports, build: _Build) -> None:
        """Gather the packages and build the component, recording the outcome in `build`."""
        try:
            wanted = recipe.root()
            if baked.imports:
                wanted = await asyncio.to_thread(packages.gather, baked, self._settings)
            if not self._cached(wanted):
                async with self._turn:
                    await self._run_builder(wanted, build)
                log.info("%s was built in %.0f s", build.name, monotonic() - build.began)
            build.component = self._cached(wanted)
            if not build.component:
                raise NotStarted("it is missing from the cache")
        except Exception as cause:
            is_expected = isinstance(cause, (Unfit, NotStarted, OSError, SetupError))
            build.failure = (
                f"{build.name} could not be built: {cause if is_expected else repr(cause)}"
            )
            log.warning("%s", build.failure)
            if not isinstance(cause, Unfit):
                build.retry_at = monotonic() + _RETRY_AFTER_S

    async def _run_builder(self, wanted: ComponentRecipe, build: _Build) -> None:
        """Run the builder process to its end, following its stages."""
        stage = tempfile.mkdtemp(prefix="wasm-build-", dir=self._settings.scratch)
        order = vars(wanted) | vars(self._settings.warming)
        order |= {"cache": str(self._folder()), "stage": stage, "root": recipe.root().key}
        pipe = subprocess.PIPE
        builder = processes.start("builder", stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
        assert builder.stdin
        reader = asyncio.StreamReader()
        transport = None
        kind, text = "failed", "the builder ended without a word"
        try:
            builder.stdin.write(f"{json.dumps(order)}\n".encode())
            builder.stdin.flush()
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(reader), builder.stdout
            )
            async for line in reader:
                try:
                    report = json.loads(line)
                except ValueError:  # the interpreter's own output, if the builder crashes
                    report = {"kind": "failed", "text": line.decode(errors="replace").strip()}
                kind, text = report["kind"], report["text"]
                if kind == "stage":
                    build.stage = text
                    log.info("building %s: %s", build.name, text)
        finally:
            processes.kill(builder)
            if transport:
                transport.close()
            with suppress(OSError):
                builder.stdin.close()
            await asyncio.to_thread(processes.wait_and_remove, builder, stage)
        if kind == "unfit":
            raise Unfit(text)
        if kind != "built":
            raise NotStarted(f"the builder ended at: {text}" if kind == "stage" else text)


def _name(baked: BakedImports) -> str:
    """Return a component's name for messages."""
    return "the wasm component" + (f" with {', '.join(baked.imports)}" if baked.imports else "")
