"""Chooses versions with uv, and has a wheel built for each package that comes only as source."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from ..rungs.interpreter import GuestPython
from ..schema.refusals import Refusal
from ..state import State
from . import installer, source_archives
from .indexes import search_places
from .installer import NoWheel, Pins
from .source_archives import SourceArchive

# Returns the file name and the content of a source distribution's wheel.
Build = Callable[[SourceArchive], Awaitable[tuple[str, bytes]]]

_MOST_BUILDS = 12  # for one set of requirements


class Resolver:
    """Resolves requirements. uv is shown a built wheel only after it has found no other."""

    def __init__(self, state: State, guests: GuestPython, turns: asyncio.Semaphore) -> None:
        self._state, self._guests, self._turns = state, guests, turns
        self._build: Build | None = None

    def use_builder(self, build: Build) -> None:
        """Set the function that builds wheels. It needs the rungs, which start after this."""
        self._build = build

    async def resolve(self, requirements: Sequence[str]) -> Pins:
        """Return versions that meet these requirements, dependencies included."""
        built: set[tuple[str, str]] = set()
        pins = await self._resolve_building(requirements, built)
        # uv goes back to an old version, without a word, if the newest needs one that has no wheel.
        newest = await self._ask_uv(requirements, built, alone=True)
        if passed_over := ["==".join(pin) for pin in newest if pin not in pins]:
            with suppress(Refusal):
                return await self._resolve_building([*requirements, *passed_over], built)
        return pins

    async def resolve_wheels(self, requirements: Sequence[str]) -> Pins:
        """Return versions that meet these requirements, with nothing built."""
        return await self._ask_uv(requirements, set()) if requirements else ()

    async def links_for(self, pins: Sequence[tuple[str, str]]) -> list[str]:
        """Return the `find-links` with which uv has the wheels built for these versions, if any."""
        folders = [str(wheel.parent) for pin in pins if (wheel := self._built_wheel(*pin))]
        if not folders:
            return []
        _, operators_links = await asyncio.to_thread(search_places)
        return folders + operators_links

    async def _resolve_building(
        self, requirements: Sequence[str], built: set[tuple[str, str]]
    ) -> Pins:
        """Resolve, and try again for as long as that misses a wheel which can be built."""
        while True:
            try:
                return await self._ask_uv(requirements, built)
            except NoWheel as failure:
                before = len(built)
                for name, versions in failure.wanted.items():
                    archive = await self._source_of(name, versions, requirements)
                    if archive and self._build and len(built) < _MOST_BUILDS:
                        await self._build_once(archive, self._build)
                        built.add((name, str(archive.version)))
                if len(built) == before:
                    raise

    async def _ask_uv(
        self, requirements: Sequence[str], built: set[tuple[str, str]], alone: bool = False
    ) -> Pins:
        async with self._turns:
            python, links = self._guests.interpreter.executable, await self.links_for([*built])
            return await installer.resolve(python, requirements, links, alone)

    async def _source_of(
        self, name: str, versions: str, requirements: Sequence[str]
    ) -> SourceArchive | None:
        """Return the newest source of a package, among `versions`, that the requirements allow."""
        wanted = SpecifierSet()
        with suppress(InvalidSpecifier):
            wanted = SpecifierSet(versions)
        for requirement in map(Requirement, requirements):
            if canonicalize_name(requirement.name) == name:
                wanted &= requirement.specifier
        python = self._guests.interpreter.version.split()[0]
        return await asyncio.to_thread(source_archives.find, name, wanted, python)

    async def _build_once(self, archive: SourceArchive, build: Build) -> None:
        name, version = archive.name, str(archive.version)
        if not self._built_wheel(name, version):
            file_name, wheel = await build(archive)
            folder = self._folder_for(name, version)
            self._state.place_for(folder)
            await asyncio.to_thread(self._state.write, f"{folder}/{file_name}", wheel)

    def _built_wheel(self, name: str, version: str) -> Path | None:
        folder = self._state.find(self._folder_for(name, version))
        return next(folder.glob("*.whl"), None) if folder else None

    def _folder_for(self, name: str, version: str) -> str:
        return "wheels/{}-{}-py{}.{}".format(name, version, *self._guests.interpreter.release)
