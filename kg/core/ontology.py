"""An ontology that has been checked, as plain data. The checking happens in another process."""

import contextlib
import hashlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import resources
from pathlib import Path
from typing import Any

from pyoxigraph import Quad, RdfFormat, parse

from ... import ontology as shipped
from .errors import OntologyError
from .model import Recipe
from .requirements import banned
from .terms import DECLARED, INFERRED, RELEASE
from .workers import worker_command, worker_environment

MAX_BYTES = 16 << 20
CHECK_SECONDS = 60.0
_CACHE_ENTRIES = 16


def shipped_text(file: str = "ontology_capability.ttl") -> str:
    """Return the text of a Turtle file that comes with the release."""
    return resources.files(shipped).joinpath(file).read_text("utf-8")


@dataclass(frozen=True, slots=True)
class Declaration:
    """A snapshot as the ontology states it. It has no id until its packages are resolved."""

    iri: str
    names: tuple[str, ...]
    parent: str | None
    """The parent's IRI."""
    recipe: Recipe
    policy: str | None
    keep_warm: bool
    exported: bool
    revoked: bool
    requirements: tuple[str, ...]
    """Its packages and its ancestors', sorted."""

    @property
    def needs_resolving(self) -> bool:
        """Whether it asks for packages whose versions are not known yet."""
        return bool(self.recipe.packages and not self.recipe.resolved)


@dataclass(frozen=True, slots=True)
class Ontology:
    """A checked ontology: its text, its statements, and the names that it declares."""

    text: str = field(repr=False)
    """As given, comments and all."""
    etag: str
    """A hash of the text, without quotes."""
    stated: str = field(repr=False)
    """N-Triples: the text and the release's definitions, less what `snapshots` carries."""
    added: str = field(repr=False)
    """N-Triples: what releases since the one that the text was written for have added."""
    additions: tuple[str, ...] = field(repr=False)
    """The same for people: each new term, and each new statement about an older one."""
    inferred: str = field(repr=False)
    """N-Triples: what follows from them."""
    snapshots: tuple[Declaration, ...] = field(repr=False)
    """Parents before children, and `base` first."""
    rungs: Mapping[str, str] = field(repr=False)
    """The IRI for each name. So too the next three."""
    policies: Mapping[str, str] = field(repr=False)
    capabilities: Mapping[str, str] = field(repr=False)
    principals: Mapping[str, str] = field(repr=False)
    bans: tuple[str, ...] = field(repr=False)

    @classmethod
    def parse(
        cls, text: str | bytes, cache: Path | None = None, timeout: float = CHECK_SECONDS
    ) -> "Ontology":
        """Parse, validate and close Turtle, or raise OntologyError.

        This blocks for about a second unless the text is in `cache`, a directory that may be
        missing or read-only. It may be called from any thread.
        """
        data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
        text = _decode(data)
        etag = hashlib.sha256(data).hexdigest()[:32]
        entry = cache / f"ontology-{_release_hash()}-{etag}.json" if cache else None
        if entry:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                return cls._from_report(text, etag, entry.read_bytes())
        report = _check(data, timeout)
        if entry:
            with contextlib.suppress(OSError):
                _remember(entry, report)
        return cls._from_report(text, etag, report)

    def requirement_sets(self) -> list[tuple[str, ...]]:
        """Return the requirements of the whole chain of each snapshot with packages to resolve."""
        return list(dict.fromkeys(s.requirements for s in self.snapshots if s.needs_resolving))

    def ban_on(self, distributions: Iterable[tuple[str, str]]) -> str | None:
        """Return a sentence that names the ban, if one matches any of these names and versions."""
        return banned(self.bans, distributions)

    def quads(self) -> Iterator[Quad]:
        """Yield all that the ontology says, but for its snapshots, each in its named graph."""
        graphs = {DECLARED: self.stated, RELEASE: self.added, INFERRED: self.inferred}
        for graph, triples in graphs.items():
            for quad in parse(triples, RdfFormat.N_TRIPLES):
                yield Quad(quad.subject, quad.predicate, quad.object, graph)

    @classmethod
    def _from_report(cls, text: str, etag: str, report: bytes) -> "Ontology":
        """Build an Ontology from the checker's JSON."""
        fields = _frozen(json.loads(report))
        fields["snapshots"] = tuple(
            Declaration(**{**snapshot, "recipe": Recipe(**snapshot["recipe"])})
            for snapshot in fields["snapshots"]
        )
        return cls(text, etag, **fields)


def _frozen(value: Any) -> Any:
    """Return parsed JSON with its lists turned into tuples."""
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return value


def _decode(data: bytes) -> str:
    """Return the ontology's text, or refuse one that is too large or is not UTF-8."""
    if len(data) > MAX_BYTES:
        raise OntologyError(
            f"The ontology is larger than {MAX_BYTES >> 20} MiB.",
            "Make it smaller. Large data belongs in a mount, not in :setup.",
        )
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        lines = data[: error.start].decode().split("\n")
        raise OntologyError(
            "The ontology is not UTF-8 text.", "Save it as UTF-8.", len(lines), len(lines[-1]) + 1
        ) from None


@lru_cache(maxsize=4)
def _check(data: bytes, timeout: float) -> bytes:
    """Run the checker process and return its JSON report, or raise OntologyError."""
    fix = "Look for very deep nesting or a very long chain of :implies, and simplify it."
    try:
        done = subprocess.run(
            worker_command("checker", str(timeout)),
            input=data,
            capture_output=True,
            timeout=timeout,
            env=worker_environment(),
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise OntologyError(f"Checking the ontology took over {timeout:g} s.", fix) from None
    if done.returncode != 0:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        cause = said or f"signal {-done.returncode}"
        raise OntologyError(f"The ontology crashed its checker ({cause}).", fix)
    verdict, _, report = done.stdout.partition(b"\n")
    if verdict == b"refused":
        raise OntologyError(*json.loads(report))
    return report


@cache
def _release_hash() -> str:
    """Return a hash of the shipped Turtle and the code, either of which can change a verdict."""
    digest = hashlib.sha256()
    turtle = Path(shipped.__file__).parent.glob("*.ttl")
    for source in sorted([*turtle, *Path(__file__).parents[1].rglob("*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _remember(entry: Path, report: bytes) -> None:
    """Write a report into the cache directory atomically, and remove the oldest ones."""
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=entry.parent, prefix="ontology-")
    with open(descriptor, "wb") as file:
        file.write(report)
    os.replace(temporary, entry)
    entries = sorted(entry.parent.glob("ontology-*"), key=lambda path: path.stat().st_mtime)
    for old in entries[:-_CACHE_ENTRIES]:
        old.unlink()
