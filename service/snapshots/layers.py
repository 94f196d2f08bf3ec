"""Package layers: requirements resolved once, and installed into a directory named by content."""

import asyncio
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, TypeVar

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ...kg import is_plain_requirement
from ...sandboxes.tasks import unattended
from ..rungs.interpreter import GuestPython
from ..schema.refusals import Refusal
from ..settings import Settings
from ..state import State
from . import installer
from .installer import Pins
from .resolver import Resolver

T = TypeVar("T")
_AT_ONCE = 4
_DRAFT = ".installing-"


def name_of(requirement: str) -> str:
    """Return the normalised name of the package that a requirement asks for."""
    return canonicalize_name(Requirement(requirement).name)


class Layers:
    """Resolves requirements and installs layers, each once however many ask."""

    def __init__(self, settings: Settings, state: State, guests: GuestPython) -> None:
        self._settings, self._state, self._guests = settings, state, guests
        self._resolved: dict[str, Pins] = {}
        self._under_way: dict[str, asyncio.Task[Any]] = {}
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self.resolver = Resolver(state, guests, self._turns)
        if not state.is_read_only:
            for draft in (state.path / "layers").glob(f"{_DRAFT}*"):
                shutil.rmtree(draft, ignore_errors=True)

    def check_allowed(self, requirements: Iterable[str]) -> None:
        """Refuse requirements that the operator does not allow.

        Their dependencies are not checked.
        """
        if not self._settings.packages:
            detail = "The operator has turned `packages` off."
            raise Refusal("packages_off", detail, "Use what the guests' interpreter has.")
        if (allow_list := self._settings.package_allow_list) is not None:
            allowed = sorted(map(canonicalize_name, allow_list))
            for name in map(name_of, requirements):
                if name not in allowed:
                    detail = f"The package {name} is not on the operator's allow-list."
                    fix = f"Ask for it to be added. Allowed: {', '.join(allowed)[:1000]}."
                    raise Refusal("package_not_allowed", detail, fix)

    def plain(self, lines: Sequence[str], extras: Sequence[str] = ()) -> list[str]:
        """Return the requirements whose markers hold for the guests, without those markers.

        Raises ValueError for a line that is anything but a name with extras and versions.
        """
        interpreter = self._guests.interpreter
        release = "{}.{}".format(*interpreter.release)
        guests = {"python_version": release, "python_full_version": interpreter.version.split()[0]}
        kept = []
        for requirement in map(Requirement, lines):
            marker, requirement.marker = requirement.marker, None
            if marker and not any(marker.evaluate(guests | {"extra": x}) for x in ("", *extras)):
                continue
            if not is_plain_requirement(text := str(requirement), extras=True):
                raise ValueError(f"{text[:200]!r} is not a name with version specifiers.")
            kept.append(text)
        return kept

    def already_resolved(self, requirements: Iterable[str]) -> Pins | None:
        """Return the stored resolution of these requirements, if there is one."""
        key = tuple(sorted(set(requirements)))
        name = self._resolution_file(key)
        if name not in self._resolved:
            stored = self._state.find(name)
            if record := stored.read_bytes() if stored else self._claim_older_resolution(key):
                with suppress(ValueError, KeyError, TypeError):
                    pins = json.loads(record)["resolved"]
                    self._resolved[name] = tuple((package, version) for package, version in pins)
        return self._resolved.get(name)

    async def resolve(self, requirements: Iterable[str], afresh: bool = False) -> Pins:
        """Return versions that meet these requirements.

        The answer is stored, so that the same request gives the same snapshot tomorrow.
        """
        key = tuple(sorted(set(requirements)))
        if not afresh and (pins := self.already_resolved(key)) is not None:
            return pins
        name = self._resolution_file(key)

        async def work() -> Pins:
            pins = await self.resolver.resolve(key)
            record = json.dumps({"requirements": key, "resolved": pins}).encode()
            await asyncio.to_thread(self._state.write, name, record)
            self._resolved[name] = pins
            return pins

        return await self._once(name, work)

    def installed(self, pins: Pins) -> str | None:
        """Return the directory of the layer with these versions, if it is installed."""
        found = self._state.find(self._directory_name(pins))
        return str(found) if found else None

    async def directory(self, pins: Pins) -> str:
        """Return the directory of the layer with these versions, installing it if need be."""
        if found := self.installed(pins):
            return found
        name = self._directory_name(pins)

        async def work() -> str:
            final = self._state.place_for(name)
            draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=final.parent))
            try:
                async with self._turns:
                    links = await self.resolver.links_for(pins)
                    await installer.install(self._guests.interpreter.executable, pins, draft, links)
                    await asyncio.to_thread(_seal, draft, final)
            finally:
                await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
            return str(final)

        return await self._once(name, work)

    async def modules_of(self, name: str, pins: Pins) -> set[str]:
        """Return the modules that one distribution of a layer installs."""
        found = distributions(name=name, path=[await self.directory(pins)])
        files = [file for distribution in found for file in distribution.files or ()]
        return {
            ".".join([*file.parent.parts, file.name.partition(".")[0]]).removesuffix(".__init__")
            for file in files
            if file.suffix in (".py", ".so")
        }

    async def close(self) -> None:
        """Cancel the resolutions and installations under way."""
        tasks = list(self._under_way.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _directory_name(self, pins: Pins) -> str:
        return f"layers/{_digest([pins, *self._platform()])}"

    def _resolution_file(self, requirements: tuple[str, ...]) -> str:
        return f"resolutions/{_digest([requirements, *self._platform()])}.json"

    def _platform(self) -> list[object]:
        """Return what, besides the requirements, decides which dependencies and wheels fit."""
        return [self._guests.interpreter.release, os.uname().machine]

    def _claim_older_resolution(self, requirements: tuple[str, ...]) -> bytes:
        """Return any resolution from release 0.1.0, which names no Python, and make it today's."""
        older = f"resolutions/{_digest(requirements)}.json"
        if not (found := self._state.find(older)):
            return b""
        record = found.read_bytes()
        self._state.commit_or_defer({self._resolution_file(requirements): record, older: None})
        return record

    async def _once(self, key: str, work: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `work`, shared by all who ask for this key meanwhile."""

        async def work_and_forget() -> T:
            try:
                return await work()
            finally:
                del self._under_way[key]

        if key not in self._under_way:
            task = self._under_way[key] = asyncio.create_task(work_and_forget())
            unattended(task)
        return await asyncio.shield(self._under_way[key])


def _seal(draft: Path, final: Path) -> None:
    """Make a draft read-only, sync it and rename it, so that a layer that exists is whole."""
    for folder, _, names in os.walk(draft):
        for path in (Path(folder, name) for name in names):
            if not path.is_symlink():
                path.chmod(path.stat().st_mode & 0o555)
    draft.chmod(0o755)  # for a container's user. The state directory keeps all others out.
    os.sync()
    draft.rename(final)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:24]
