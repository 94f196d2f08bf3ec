"""Finds the files of an installed module, if it and its dependencies are pure Python."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from importlib.metadata import Distribution, distributions
from pathlib import Path

_COMPILED = (".so", ".pyd", ".dylib", ".pth")
_NAME = re.compile(r"[\w.-]+")


def pure_python(module: str, path: Sequence[str]) -> dict[str, Path] | None:
    """Return the file or folder of each top-level name that importing `module` may need.

    Returns None if any of it is compiled. `path` is where packages are installed, a layer first.
    Nothing is imported.
    """
    by_name: dict[str, Distribution] = {}
    for each in distributions(path=[*filter(os.path.isdir, path)]):
        by_name.setdefault(_normalised(each.name or ""), each)
    top = module.partition(".")[0]
    waiting = [name for name, each in by_name.items() if top in dict(_top_level_files(each))]
    found: dict[str, Path] = {}
    for name in waiting:  # which grows
        if not (distribution := by_name.get(name)):  # for another platform or version
            continue
        if any(file.suffix in _COMPILED for file in distribution.files or ()):
            return None
        found = dict(_top_level_files(distribution)) | found
        for requirement in distribution.requires or ():
            needed = _NAME.match(requirement)
            if needed and "extra" not in requirement.partition(";")[2]:
                dependency = _normalised(needed[0])
                if dependency not in waiting:
                    waiting.append(dependency)
    return found or None


def _top_level_files(distribution: Distribution) -> Iterator[tuple[str, Path]]:
    """Yield the name and path of each top-level module, and of the metadata folder.

    Many a package reads its own version from its metadata.
    """
    files = [f for f in distribution.files or () if f.suffix == ".py" or f.name == "METADATA"]
    for first in {file.parts[0] for file in files}:
        if (name := first.removesuffix(".py")).isidentifier() or name.endswith(".dist-info"):
            yield name, Path(str(distribution.locate_file(first)))


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
