"""Copies the files of a snapshot's third-party imports, and names them by their content."""

from __future__ import annotations

import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..guest.system import folders
from ..host.interpreter import inspect
from ..host.pure_python import pure_python
from ..protocol import MIB, Blueprint, RungSettings, Unfit
from . import recipe

_MOST_BYTES = 64 * MIB


class BakedImports(NamedTuple):
    """The third-party imports that a component has done. The root component has none."""

    imports: tuple[str, ...] = ()
    layer: str | None = None

    @classmethod
    def of(cls, snapshot: Blueprint) -> BakedImports:
        """Return what the snapshot's component has to import."""
        names = [name for step in [*snapshot.lineage()][::-1] for name in step.imports]
        foreign = [name for name in names if name.partition(".")[0] not in sys.stdlib_module_names]
        return cls(tuple(dict.fromkeys(foreign)), snapshot.layer) if foreign else cls()


def gather(baked: BakedImports, settings: RungSettings) -> recipe.ComponentRecipe:
    """Copy the packages' files without importing any, and return the recipe. Raises Unfit."""
    path = [*filter(None, [baked.layer]), *inspect(settings.python).path]
    tops: dict[str, Path] = {}
    for name in baked.imports:
        if name.partition(".")[0] not in tops:
            if not (found := pure_python(name, path)):
                raise Unfit(f"{name} is not installed, or is not Python alone")
            tops = found | tops
    draft = Path(tempfile.mkdtemp(prefix="wasm-draft-", dir=settings.scratch))
    try:
        digests = []
        total_bytes = 0
        files = (file for _, top in sorted(tops.items()) for file in _files(top, baked))
        for name, source, size in files:
            total_bytes += max(size, 1024)
            if total_bytes > _MOST_BYTES:
                raise Unfit(f"its packages hold more than {_MOST_BYTES // MIB} MiB")
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content := source.read_bytes())
            digests.append((str(name), hashlib.sha256(content).digest()))
        key = recipe.key_of(recipe.root().key, baked.imports, digests)
        if not (site := settings.scratch / f"wasm-site-{key}").exists():
            draft.rename(site)
        return recipe.ComponentRecipe(key, baked.imports, str(site))
    finally:
        folders.remove_path(str(draft))


def _files(top: Path, baked: BakedImports) -> Iterator[tuple[Path, Path, int]]:
    """Yield each file's name, path and size. A link in a layer could lead anywhere: skip it."""
    look = os.lstat if baked.layer and top.is_relative_to(baked.layer) else os.stat
    waiting = [top]
    for path in waiting:
        status = look(path)
        if stat.S_ISREG(status.st_mode):
            yield path.relative_to(top.parent), path, status.st_size
        elif stat.S_ISDIR(status.st_mode) and path.name != "__pycache__":
            waiting += sorted(path.iterdir())
