"""Advisories: bans that come from vulnerability records, and are kept apart from the ontology."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from pyoxigraph import Quad

from .model import distribution_name
from .requirements import banned
from .terms import RUNTIME, TYPE, literal, minted, term


@dataclass(frozen=True, slots=True)
class Advisory:
    """The bans that one record gives. A withdrawn one has none, and only outranks older copies."""

    id: str
    modified: str
    summary: str
    withdrawn: bool
    specifiers: Mapping[str, tuple[str, ...]]
    """By the normal form of a package's name. An empty specifier stands for every version."""

    @property
    def bans(self) -> list[str]:
        """Its bans, as requirements."""
        return [name + each for name, specifiers in self.specifiers.items() for each in specifiers]

    def covers(self, name: str, version: str) -> bool:
        """Return whether it bans this version of a package, whose name is in its normal form."""
        bans = (name + each for each in self.specifiers.get(name, ()))
        return banned(bans, [(name, version)]) is not None

    def quads(self) -> Iterator[Quad]:
        """Yield what the graph says of it."""
        if not self.specifiers:
            return
        node = minted("advisory", self.id)
        yield Quad(node, TYPE, term(":Advisory"), RUNTIME)
        yield Quad(node, TYPE, term(":PackageBan"), RUNTIME)
        yield Quad(node, term(":name"), literal(self.id), RUNTIME)
        if self.summary:
            yield Quad(node, term("rdfs:comment"), literal(self.summary), RUNTIME)
        for ban in self.bans:
            yield Quad(node, term(":requirement"), literal(ban), RUNTIME)


class Advisories:
    """A fixed set of advisories, indexed by package so that a large set slows no run."""

    def __init__(self, advisories: Iterable[Advisory] = ()) -> None:
        self.by_id: Mapping[str, Advisory] = {each.id: each for each in advisories}
        self._by_package: dict[str, list[Advisory]] = {}
        for advisory in self.by_id.values():
            for name in advisory.specifiers:
                self._by_package.setdefault(name, []).append(advisory)
        self._verdicts: dict[tuple[str, str], str | None] = {}

    def __bool__(self) -> bool:
        return bool(self._by_package)

    def ban_on(self, distributions: Iterable[tuple[str, str]]) -> str | None:
        """Return a sentence on the first of these names and versions that is banned, or None."""
        if not self:
            return None
        for name, version in distributions:
            if (name, version) not in self._verdicts:
                self._verdicts[name, version] = self._verdict(distribution_name(name), version)
            if verdict := self._verdicts[name, version]:
                return verdict
        return None

    def _verdict(self, name: str, version: str) -> str | None:
        for advisory in self._by_package.get(name, ()):
            if advisory.covers(name, version):
                return f"{name} {version} is banned by advisory {advisory.id}."
        return None
