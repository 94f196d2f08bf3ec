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
from ..host import purity
from ..host.interpreter import inspect
from ..protocol import MIB, Blueprint, RungSettings, Unfit
from . import recipe

_MOST_BYTES = 64 * MIB


class Need(NamedTuple):
    """What tells one snapshot's component from another's. The root's is `Need()`."""

    imports: tuple[str, ...] = ()
    layer: str | None = None

    @classmethod
    def of(cls, snapshot: Blueprint) -> Need:
        names = [name for step in [*snapshot.lineage()][::-1] for name in step.imports]
        foreign = [name for name in names if name.partition(".")[0] not in sys.stdlib_module_names]
        return cls(tuple(dict.fromkeys(foreign)), snapshot.layer) if foreign else cls()


def gather(need: Need, settings: RungSettings) -> recipe.Recipe:
    """Slow. Nothing is imported. Raises Unfit if they cannot be baked."""
    path = [*filter(None, [need.layer]), *inspect(settings.python).path]
    tops: dict[str, Path] = {}
    for name in need.imports:
        if name.partition(".")[0] not in tops:
            if not (found := purity.pure_python(name, path)):
                raise Unfit(f"{name} is not installed, or is not Python alone")
            tops = found | tops
    draft = Path(tempfile.mkdtemp(prefix="wasm-draft-", dir=settings.scratch))
    try:
        digests, room = [], _MOST_BYTES
        for name, source, size in (f for _, top in sorted(tops.items()) for f in _files(top, need)):
            if (room := room - max(size, 1024)) < 0:
                raise Unfit(f"its packages hold more than {_MOST_BYTES // MIB} MiB")
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content := source.read_bytes())
            digests.append((str(name), hashlib.sha256(content).digest()))
        key = recipe.key_of(recipe.root().key, need.imports, digests)
        if not (site := settings.scratch / f"wasm-site-{key}").exists():
            draft.rename(site)
        return recipe.Recipe(key, need.imports, str(site))
    finally:
        folders.remove_path(str(draft))


def _files(top: Path, need: Need) -> Iterator[tuple[Path, Path, int]]:
    """A link in a caller's layer could lead to any file of the host's, so it is left out."""
    look = os.lstat if need.layer and top.is_relative_to(need.layer) else os.stat
    waiting = [top]
    for path in waiting:
        status = look(path)
        if stat.S_ISREG(status.st_mode):
            yield path.relative_to(top.parent), path, status.st_size
        elif stat.S_ISDIR(status.st_mode) and path.name != "__pycache__":
            waiting += sorted(path.iterdir())
