"""The routing queries' answers as values, and the rows of rejections.rq as sentences."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from pyoxigraph import Literal

from ..core.library import Value
from ..core.store import QuadStore
from ..core.terms import local_name


@dataclass(frozen=True, slots=True)
class RungInfo:
    """A rung's row of rungs.rq."""

    name: str
    rank: float
    enabled: bool
    available: bool
    reward: float
    capabilities: tuple[str, ...]
    """Those that count."""
    fix: str
    detail: str
    declared_capabilities: tuple[str, ...]
    """Those that the ontology declares or implies, shown by the probe or not."""


@dataclass(frozen=True, eq=False)
class Routing:
    """The rungs that may serve a request. Why the others may not is asked only when it is read."""

    chain: list[tuple[str, float]]
    """Each rung's name and score, best first."""
    asked: Mapping[str, Value]
    """The values that the query took."""
    required_by: Mapping[str, str]
    """For each required capability, a clause that says who requires it."""
    _store: QuadStore

    @cached_property
    def key(self) -> str:
        """The question and its answer as text, which is equal for equal routes."""
        return repr((self.asked, self.chain))

    @property
    def needs(self) -> frozenset[str]:
        """The capabilities that the policy, the request and the code require."""
        return frozenset(self.required_by)

    @property
    def rejected(self) -> list[tuple[str, str]]:
        """The name of each rung that is not in the chain, with the reason as a sentence."""
        others = (rung for rung in read_rungs(self._store) if rung.name not in dict(self.chain))
        return [(rung.name, self._reason(rung)) for rung in others]

    @property
    def missing(self) -> list[str]:
        """The required capabilities that no enabled, available rung offers."""
        return sorted(self._obstacles[""].get("offeredByNone", ()))

    @property
    def capable_if_probed(self) -> list[RungInfo]:
        """The rungs that would be capable if their probes showed all that the ontology says."""
        lasting = {"disabled", "pinned", "undeclared"}
        rungs = read_rungs(self._store)
        return [rung for rung in rungs if lasting.isdisjoint(self._obstacles[rung.name])]

    @cached_property
    def _obstacles(self) -> defaultdict[str, dict[str, list[str]]]:
        """The answer of rejections.rq: for each rung and obstacle, the names that it concerns."""
        found: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
        for row in self._store.select("rejections", **self.asked):
            names = found[row["rung"].value].setdefault(row["obstacle"].value, [])
            if row["about"]:
                names.append(local_name(row["about"].value))
        return found

    def _reason(self, rung: RungInfo) -> str:
        """Put into words the obstacles that matter most for one rung."""
        obstacles = self._obstacles[rung.name]
        if "disabled" in obstacles:
            return "It is disabled in the ontology."
        if "unavailable" in obstacles:
            return f"It is unavailable. {rung.detail}".strip()
        sentences = []
        for name, who in sorted(self.required_by.items()):
            if name in obstacles.get("undeclared", ()):
                sentences.append(f"It lacks {name}, which {who}.")
            elif name in obstacles.get("unshown", ()):
                sentences.append(f"Its probe did not show {name}, which {who}.")
        if modules := obstacles.get("noModule"):
            sentences.append(f"It has no module {', '.join(modules)}, which the code imports.")
        if "unshown" in obstacles:
            sentences.append(rung.detail)
        if sentences:
            return " ".join(sentences).strip()
        if "unconfined" in obstacles:
            return "It is not Confined, and the service was not started with --allow-unconfined."
        if "pinned" in obstacles:
            return f'The request is pinned to "{self.asked["pin"]}".'
        if "noLanguage" in obstacles:
            return f"No probe has shown that it runs {self.asked['language']}."
        return "route.rq leaves it out, by a rule that rejections.rq does not have."


def read_rungs(store: QuadStore) -> list[RungInfo]:
    """Return the declared rungs, by rank."""
    rungs = []
    for row in store.select("rungs"):
        rank = float(row["rank"].value)
        rung = RungInfo(
            name=row["rung"].value,
            rank=int(rank) if rank.is_integer() else rank,
            enabled=row["enabled"].value == "true",
            available=row["available"].value == "true",
            reward=float(row["reward"].value),
            capabilities=local_names(row["offers"]),
            fix=row["fix"].value,
            detail=row["reason"].value,
            declared_capabilities=local_names(row["has"]),
        )
        rungs.append(rung)
    return rungs


def local_names(iris: Literal | None) -> tuple[str, ...]:
    """Return the sorted local names in a GROUP_CONCAT of IRIs."""
    return tuple(sorted(map(local_name, iris.value.split()))) if iris else ()
