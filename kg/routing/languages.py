"""The ontology's languages, and the rungs on which each has been shown to work."""

from dataclasses import dataclass

from pyoxigraph import NamedNode, Quad

from ..core.ontology import Ontology
from ..core.store import QuadStore
from ..core.terms import RUNTIME, term
from .answers import Routing


@dataclass(frozen=True, slots=True)
class Language:
    """One :Language. `compile` and `run` are shell commands, and the first may be empty."""

    iri: str
    name: str
    source_file: str
    compile: str
    run: str
    sample: str
    is_beside_files: bool


class Languages:
    """Reads the languages, and keeps their probes in the graph as :runsLanguage."""

    def __init__(self, store: QuadStore) -> None:
        self._store = store
        self._by_name: dict[str, Language] = {}  # other names too
        self._rungs: dict[str, str] = {}
        self._shown: set[tuple[str, Language]] = set()
        self._routing = store.remembering(self._ask_route)

    def find(self, name: str) -> Language | None:
        """Return the language that has this name, or is also called by it."""
        return self._by_name.get(name)

    def names(self) -> list[str]:
        """Return the languages' own names, sorted."""
        return sorted({language.name for language in self._by_name.values()})

    def is_shown(self, rung: str, language: Language) -> bool:
        """Return whether a probe has shown the language, as it is now defined, on the rung."""
        return (rung, language) in self._shown

    def set_shown(self, rung: str, language: Language) -> None:
        """Record that a probe has shown the language on the rung."""
        self._shown.add((rung, language))
        self._write()

    def forget(self, rung: str) -> None:
        """Drop a rung's probes of languages, since what it is made of may have changed."""
        self._shown = {each for each in self._shown if each[0] != rung}
        self._write()

    def route(self, routing: Routing, language: Language) -> Routing:
        """Ask route.rq what it was asked for `routing`, for a program in this language."""
        return self._routing(routing, language.name)

    def follow(self, ontology: Ontology) -> None:
        """Catch up with an edit. A language whose definition has changed is probed again."""
        self._rungs = dict(ontology.rungs)
        self._by_name = {}
        for row in self._store.select("languages"):
            texts = ("language", "name", "source_file", "compile", "run", "sample")
            iri, name, source_file, compile, run, sample = (row[each].value for each in texts)
            is_beside_files = row["beside_files"].value == "true"
            language = Language(iri, name, source_file, compile, run, sample, is_beside_files)
            self._by_name |= dict.fromkeys([name, *row["also_called"].value.split()], language)
        self._write()

    def _ask_route(self, routing: Routing, name: str) -> Routing:
        asked = {**routing.asked, "language": name}
        rows = self._store.select("route", **asked)
        chain = [(row["rung"].value, float(row["score"].value)) for row in rows]
        return Routing(chain, asked, routing.required_by, self._store)

    def _write(self) -> None:
        self._shown = {
            (rung, language)
            for rung, language in self._shown
            if rung in self._rungs and self.find(language.name) == language
        }
        runs = term(":runsLanguage")
        quads = (
            Quad(NamedNode(self._rungs[rung]), runs, NamedNode(language.iri), RUNTIME)
            for rung, language in self._shown
        )
        self._store.put("languages", quads)
