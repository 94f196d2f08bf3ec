"""Skill folders, read once for all the agents that use them, and again when a file changes."""

import asyncio
import codecs
import hashlib
import json
import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ...sandboxes.registry import Entry, WarmParentRegistry

log = logging.getLogger(__name__)

KIND = "skills_toolset"
_MANIFEST = "SKILL.md"
_MANIFESTS = (_MANIFEST, "skill.md")
_LARGEST_MANIFEST = 1 << 20
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
# A line such as `description: Use when: ...`, which is not YAML, and is often written.
_VALUE_WITH_COLON = re.compile(
    r"""^([\w-]+:[ \t]+)([^\s"'\[{|>&*!].*:(?:[ \t].*)?)$""", re.MULTILINE
)

# Each skill's folder, with the path, size and time of every file in it.
Listing = dict[Path, list[tuple[str, int, int]]]


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses aliases, since a few lines of them can expand to gigabytes."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases are not taken")
        return super().compose_node(parent, index)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """Return a node's value, but as text if a number would change it, as with 1.10 or 010."""
        value = super().construct_object(node, deep)
        is_changed = type(value) in (int, float) and str(value) != node.value
        return node.value if is_changed else value


class Toolset:
    """The reply of `GET /skills`, encoded once. The registry holds it as it holds a parent."""

    age_s = 0.0

    def __init__(self, key: str, listing: Listing) -> None:
        skills: dict[str, dict[str, Any]] = {}
        skipped = []
        for folder, files in listing.items():
            try:
                skill = _read_skill(folder, [name for name, _, _ in files])
                if other := skills.get(skill["name"]):
                    raise ValueError(f"its name is that of {other['path']} too")
                skills[skill["name"]] = skill
            except Exception as fault:  # a wrong YAML tag can raise almost anything
                reason = " ".join(str(fault).split())[:500]
                log.warning("the skill in %s is skipped: %s", folder, reason)
                skipped.append({"path": str(folder), "reason": reason})
        self.json = json.dumps({"key": key, "skills": [*skills.values()], "skipped": skipped})
        self.memory_bytes = len(self.json)

    def close(self, reason: str) -> None:
        """Do nothing: the registry calls this, and there is no process to end."""


class Skills:
    """The skills under the directories of `--skills`."""

    def __init__(self, directories: tuple[Path, ...], registry: WarmParentRegistry) -> None:
        self._directories = directories
        self._registry = registry
        self._seen: Listing | None = None
        self._key = ""
        self._entry: Entry[Toolset] | None = None
        self._lock = asyncio.Lock()

    async def toolset(self) -> Toolset:
        """Return the current skills. The folders are read again only if a file has changed."""
        async with self._lock:
            listing = await asyncio.to_thread(_list_skill_files, self._directories)
            if listing != self._seen:
                self._key = await asyncio.to_thread(_content_key, listing)
                self._seen = listing
            key = self._key
            lease = await self._registry.borrow(
                KIND, key, lambda: asyncio.to_thread(Toolset, key, listing)
            )
            if self._entry and self._entry.key != key:
                self._registry.retire(self._entry, "a skill's file changed")
            self._entry = lease.entry
            with lease as toolset:
                return toolset


def _list_skill_files(directories: tuple[Path, ...]) -> Listing:
    """List the files of each skill: a folder that has a manifest and is in no other skill."""
    listing: Listing = {}
    for directory in dict.fromkeys(directories):
        skill = None
        for top, folders, names in os.walk(directory):
            folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
            if skill is None or not Path(top).is_relative_to(skill):
                skill = Path(top) if set(names) & set(_MANIFESTS) else None
            if skill is None:
                for path in (Path(top, name) for name in folders):
                    if os.path.islink(path) and os.path.exists(_manifest_of(path)):
                        listing[path] = []  # so that it is reported as skipped
                continue
            for path in (Path(top, name) for name in sorted(names)):
                with suppress(OSError):
                    status = path.stat() if os.path.exists(path) else path.lstat()
                    entry = str(path.relative_to(skill)), status.st_size, status.st_ctime_ns
                    listing.setdefault(skill, []).append(entry)
    return listing


def _content_key(listing: Listing) -> str:
    """Return a hash of the names and contents of all the listed files."""
    digest = hashlib.sha256()
    for folder, files in listing.items():
        digest.update(os.fsencode(f"{folder}\0"))
        for name, size, _ in files:
            digest.update(os.fsencode(f"{name}\0{size}\0"))
            with suppress(OSError):
                if (folder / name).is_file():
                    with open(folder / name, "rb") as file:
                        digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:24]


def _manifest_of(folder: Path) -> Path:
    """Return the path of a skill's manifest, by either spelling."""
    paths = [folder / name for name in _MANIFESTS]
    return next(filter(os.path.lexists, paths), paths[0])


def _parse_front_matter(text: str) -> Any:
    """Parse YAML. If that fails, try again with quotes round each value that has a colon."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError:
        quoted = _VALUE_WITH_COLON.sub(
            lambda line: line[1] + json.dumps(line[2].strip(), ensure_ascii=False), text
        )
        return yaml.load(quoted, _Loader)


def _read_skill(folder: Path, files: list[str]) -> dict[str, Any]:
    """Parse a skill's manifest into its entry in the reply, or raise an error that says why not."""
    if not files:
        raise ValueError("it is a link, which guests may not follow. Give its target to --skills")
    manifest = _manifest_of(folder)
    if not manifest.is_file() or manifest.stat().st_size > _LARGEST_MANIFEST:
        raise ValueError(f"{_MANIFEST} is not a file of at most {_LARGEST_MANIFEST} bytes")
    is_wide = manifest.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = manifest.read_text(encoding="utf-16" if is_wide else "utf-8-sig")
    if not (found := _FRONT_MATTER.match(text)):
        raise ValueError(f"{_MANIFEST} does not begin with YAML between two lines of ---")
    front = _parse_front_matter(found[1])
    for field in ("name", "description"):
        if not isinstance(front, dict) or not isinstance(front.get(field), str) or not front[field]:
            raise ValueError(f"the front matter of {_MANIFEST} has no {field} as text")
    # Through JSON now, so that one skill's dates or NaN cannot spoil the list for the others.
    try:
        metadata = json.loads(json.dumps(front, default=str, allow_nan=False))
    except TypeError as cause:
        raise ValueError(f"its front matter is not like JSON: {cause}") from None
    return {
        "name": metadata.pop("name"),
        "description": metadata.pop("description"),
        "metadata": metadata,
        "body": text[found.end() :].strip(),
        "path": str(folder),
        "files": files,
    }
