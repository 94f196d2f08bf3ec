"""Snapshots as plain values, and how their ids are worked out."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from .terms import encodable

State = Literal["ready", "unavailable", "revoked", "gone"]
Distributions = tuple[tuple[str, str], ...]

ROOT_NAME = "base"
ID_PATTERN = re.compile(r"[0-9a-f]{16}")
# Every ancestor is stored for every snapshot, so a chain costs the square of its length.
MAX_DEPTH = 128


@dataclass(frozen=True, slots=True)
class Recipe:
    """What a snapshot adds to its parent."""

    imports: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    """Requirements, as asked for."""
    resolved: Distributions = ()
    """Names and versions, as installed in the layer."""
    setup: str = ""
    files: tuple[tuple[str, str], ...] = ()
    """Relative paths, each with the SHA-256 of its content."""
    captured: str = ""
    """Set for a branch point, whose state no recipe describes: a token that stands for it."""
    owner: str = ""
    """The key of the declared principal whose state this is, or is built on. Never the admin."""

    @property
    def has_state(self) -> bool:
        """Whether the recipe has setup code, files or captured state."""
        return bool(self.setup or self.files or self.captured)

    def canonical(self) -> "Recipe":
        """Return the recipe as it comes back from RDF: sorted, and without repeats."""
        return Recipe(
            imports=tuple(sorted(set(map(encodable, self.imports)))),
            packages=tuple(sorted(set(map(encodable, self.packages)))),
            resolved=tuple(sorted({(distribution_name(n), v) for n, v in self.resolved})),
            setup=encodable(self.setup),
            files=tuple(sorted({(encodable(path), digest) for path, digest in self.files})),
            captured=self.captured,
            owner=self.owner,
        )


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A snapshot, with all that it inherits from its ancestors."""

    id: str
    name: str | None
    """The name it was asked for by, or else the first of `names`."""
    iri: str
    parent: str | None
    recipe: Recipe
    policy: str | None
    """Its own or inherited."""
    provides: tuple[str, ...]
    state: State
    declared: bool
    keep_warm: bool
    pure: bool
    layer: str | None
    live: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    """Snapshots with the same content are one snapshot with several names."""
    reason: str = ""
    """Why it is not ready."""
    depth: int = 0
    holds: Distributions = ()
    """What its layers installed, the nearest version of each."""
    has_state: bool = False
    """It or an ancestor has setup code, files or captured state."""
    superseded: bool = False
    """Its root is an earlier `base`, so it is never picked automatically."""
    owner: str | None = None
    """The key of the principal to which it belongs, or None if it is shared."""


@dataclass(frozen=True, slots=True)
class Match:
    """A snapshot chosen for some imports, and those of them that it lacks."""

    snapshot_id: str
    missing: tuple[str, ...]


def snapshot_id(parent_id: str | None, recipe: Recipe, policy: str | None = None) -> str:
    """Return the content hash of a snapshot.

    `policy` is one that the snapshot sets and does not inherit. It counts because otherwise one
    caller could put a policy on a snapshot that others share, or shed one by asking again.
    """
    recipe = recipe.canonical()
    # Until packages are resolved, only the request tells the snapshot from one without them.
    packages = recipe.resolved or recipe.packages
    content = [parent_id, recipe.imports, packages, recipe.setup, recipe.files, policy]
    if recipe.captured:
        content.append(recipe.captured)
    if recipe.owner:
        content.append({"owner": recipe.owner})
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def with_prefixes(modules: Iterable[str]) -> set[str]:
    """Return the modules and the packages above them: importing `a.b` also imports `a`."""
    found: set[str] = set()
    for module in modules:
        while module:
            found.add(module)
            module = module.rpartition(".")[0]
    return found


def distribution_name(name: str) -> str:
    """Return the normal form of a distribution's name, as PEP 503 defines it."""
    return re.sub(r"[-_.]+", "-", name).lower()
