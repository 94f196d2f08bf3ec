"""An ontology that has been checked, as plain data. The checking happens in another process."""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from importlib import resources
from pathlib import Path
from typing import Any

from pyoxigraph import Quad, RdfFormat, parse

from ... import ontology as shipped
from .errors import CheckerLost, OntologyError
from .model import Recipe
from .requirements import banned
from .terms import DECLARED, INFERRED, RELEASE
from .workers import worker_command, worker_environment

MAX_ONTOLOGY_BYTES = 16 << 20
MAX_IMPORTS = 64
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


@dataclass(frozen=True)
class Ontology:
    """A checked ontology: its text, its statements, and the names that it declares."""

    text: str = field(repr=False)
    """As given, comments and all."""
    etag: str
    """A hash of the text and of what it imports, without quotes."""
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
    """The IRI for each name. So too the next four."""
    policies: Mapping[str, str] = field(repr=False)
    capabilities: Mapping[str, str] = field(repr=False)
    principals: Mapping[str, str] = field(repr=False)
    destinations: Mapping[str, str] = field(repr=False)
    secrets: Mapping[str, str] = field(repr=False)
    """The name of each destination's secret, by the destination's name."""
    bans: tuple[str, ...] = field(repr=False)
    imported: Mapping[str, str] = field(repr=False)
    """The text of each file that it imports, by its path from the ontology's folder."""
    converted: str = field(repr=False)
    """The text as Turtle, if it is in another syntax."""
    facts: Mapping[str, Mapping[str, tuple[str, ...]]] = field(repr=False)
    """What it means: each subject's values by property, as Turtle writes them."""
    omissions: tuple[str, ...] = field(repr=False)
    """What the shipped ontology has and this one lacks."""
    warnings: tuple[str, ...] = field(repr=False)
    first_holders: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The IRI of the first principal to have had each name in an earlier version."""

    @classmethod
    def parse(
        cls,
        text: str | bytes,
        cache: Path | None = None,
        timeout: float = CHECK_SECONDS,
        read_import: Callable[[str], bytes] | None = None,
        checks_setup: bool = True,
        has_served: bool = False,
    ) -> "Ontology":
        """Parse, validate and close an ontology, or raise OntologyError or CheckerLost.

        `read_import` returns an imported file's content, by its path. Without `checks_setup`, setup
        code that this Python cannot compile is only a warning. If it `has_served`, so are the other
        faults that the first release let pass.

        This blocks for about a second unless the text is in `cache`, a directory that may be
        missing or read-only. It may be called from any thread.
        """
        text = _decode(text.encode(errors="surrogatepass") if isinstance(text, str) else text)
        imported: dict[str, str] = {}
        while "needs" in (fields := _report(text, imported, cache, timeout)):
            for name in fields["needs"]:
                imported[name] = _imported_text(name, read_import, imported)
        faults = [OntologyError(*each) for each in fields.pop("faults")]
        setup_faults = [OntologyError(*each) for each in fields.pop("setup_faults")]
        refusals = faults + setup_faults if checks_setup else faults
        if refusals and not has_served:
            raise refusals[0]
        fields["warnings"] += tuple(map(str, faults + setup_faults))
        fields["snapshots"] = tuple(
            Declaration(**{**snapshot, "recipe": Recipe(**snapshot["recipe"])})
            for snapshot in fields["snapshots"]
        )
        return cls(text, _tag(text, imported), imported=imported, **fields)

    @property
    def turtle(self) -> str:
        """The text if it is Turtle, and otherwise the same statements as Turtle."""
        return self.converted or self.text

    def following(self, earlier: "Ontology") -> "Ontology":
        """Return this ontology as the version after `earlier`, whose principals it remembers."""
        return replace(self, first_holders={**earlier.principals, **earlier.first_holders})

    def owner_key(self, name: str) -> str:
        """Return what marks a declared principal's snapshots and workspaces as its own.

        That is its name, which is part of its snapshots' ids. A different principal under a name
        that has been used has its IRI added, so that it inherits nothing.
        """
        iri = self.principals[name]
        return name if self.first_holders.get(name, iri) == iri else f"{name} <{iri}>"

    @cached_property
    def owners(self) -> Mapping[str, str]:
        """The IRI of each declared principal, by its `owner_key`."""
        return {self.owner_key(name): iri for name, iri in self.principals.items()}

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


def convert(text: str, media_type: str) -> str:
    """Return an ontology's statements in another syntax. This blocks for about a second."""
    request = json.dumps({"text": text, "to": media_type}).encode()
    return _fields(_check(request, CHECK_SECONDS))["text"]


def _tag(text: str, imported: Mapping[str, str]) -> str:
    content = json.dumps([text, imported], sort_keys=True) if imported else text
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def _imported_text(
    name: str, read_import: Callable[[str], bytes] | None, others: Mapping[str, str]
) -> str:
    """Read one more imported file, or refuse."""
    if read_import is None:
        detail = f"The ontology imports {name}, and has no folder in which to look for it."
        raise OntologyError(detail, "Save it to a file, and name that.")
    if len(others) == MAX_IMPORTS or sum(map(len, others.values())) > MAX_ONTOLOGY_BYTES:
        detail = f"The ontology imports over {MAX_IMPORTS} files or {MAX_ONTOLOGY_BYTES >> 20} MiB."
        raise OntologyError(detail, "Import less.")
    data = read_import(name)
    try:
        return _decode(data)
    except OntologyError as error:
        raise error.in_file(name) from None


def _report(
    text: str, imported: Mapping[str, str], cache: Path | None, timeout: float
) -> dict[str, Any]:
    """Return the checker's report on these texts, from the cache if it is there."""
    entry = cache / f"ontology-{_release_hash()}-{_tag(text, imported)}.json" if cache else None
    if entry:
        with contextlib.suppress(OSError, ValueError):
            report = entry.read_bytes()
            with contextlib.suppress(OSError):
                os.utime(entry)  # so that a text in use outlasts many that were only tried
            return _fields(report)
    report = _check(json.dumps({"text": text, "imported": imported}).encode(), timeout)
    fields = _fields(report)
    if entry:
        with contextlib.suppress(OSError):
            _remember(entry, report)
    return fields


def _fields(report: bytes) -> dict[str, Any]:
    """Parse the checker's JSON, or raise the OntologyError that it holds."""
    fields = _frozen(json.loads(report))
    if "refused" in fields:
        raise OntologyError(*fields["refused"])
    return fields


def _frozen(value: Any) -> Any:
    """Return parsed JSON with its lists turned into tuples."""
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return value


def _decode(data: bytes) -> str:
    """Return the ontology's text, or refuse one that is too large or is not UTF-8."""
    if len(data) > MAX_ONTOLOGY_BYTES:
        raise OntologyError(
            f"The ontology is larger than {MAX_ONTOLOGY_BYTES >> 20} MiB.",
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
    """Run the checker process on a request, and return its JSON report."""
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
    if -done.returncode in (signal.SIGKILL, signal.SIGTERM):
        raise CheckerLost(
            "The process that checks the ontology was killed, and nothing was changed.",
            "Try again. If it recurs, see whether the host is short of memory.",
        )
    if done.returncode != 0:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        cause = said or f"signal {-done.returncode}"
        raise OntologyError(f"The ontology crashed its checker ({cause}).", fix)
    return done.stdout


@cache
def _release_hash() -> str:
    """Return a hash of the shipped Turtle and the code, either of which can change a verdict."""
    digest = hashlib.sha256()
    turtle = Path(shipped.__file__).parent.glob("*.ttl")
    for source in sorted([*turtle, *Path(__file__).parents[1].rglob("*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _remember(entry: Path, report: bytes) -> None:
    """Write a report into the cache directory atomically, and remove the longest unused."""
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=entry.parent, prefix="ontology-")
    with open(descriptor, "wb") as file:
        file.write(report)
    os.replace(temporary, entry)
    entries = sorted(entry.parent.glob("ontology-*"), key=lambda path: path.stat().st_mtime)
    for old in entries[:-_CACHE_ENTRIES]:
        old.unlink()
