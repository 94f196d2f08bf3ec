"""The files of `queries/`, and the only place where values are put into a query.

A file opens with its question and then a comment line for each value:

    # $rung (text): the rung's name

`$rung` is then replaced by that value's RDF term, because the planner needs the constant. A list
fills `VALUES $need { ... }` or `IN ($need)`, and a count the number in `LIMIT 10 # $limit`.
Each file is valid SPARQL as it stands.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources

from pyoxigraph import Literal, NamedNode

from ... import queries
from .errors import QueryError, UnknownName
from .model import distribution_name
from .terms import literal, minted, term
from .times import parse_time, timestamp
from .versions import check_versions

Value = str | bool | Sequence[str]

_DECLARATION = re.compile(r"^# \$(\w+) \((\w+)(, optional)?\)(?:: *(.*?))?\s*$", re.MULTILINE)
# A `$` in these is no slot: a string, long or short, an IRI, and a comment.
OPAQUE = "|".join(
    [
        r'"""(?:\\.|[^\\])*?"""',
        r"'''(?:\\.|[^\\])*?'''",
        r'"(?:\\.|[^"\\\n])*"',
        r"'(?:\\.|[^'\\\n])*'",
        r'<(?![$?])[^<>"{}\s]*>',
        r"#[^\r\n]*",
    ]
)
_TOKEN = re.compile(
    rf"{OPAQUE}|\\."
    r"|(?i:LIMIT) (?P<default>\d+) +# \$(?P<limit>\w+)[^\r\n]*"
    rf"|(?i:VALUES)\s+\$(?P<listed>\w+)\s*\{{(?>{OPAQUE}|[^}}])*\}}"
    r"|\$(?P<single>\w+)",
    re.DOTALL,
)
_REQUIREMENT = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*([<>=!~].*?)?\s*", re.ASCII)
_ABOUT_HISTORY = re.compile(r"prov:|:Execution|:environment|:cohort|:completeSince")


def _items(value: Value) -> list[str]:
    """Return a list's distinct items. It may come as one string with commas, as from a URL."""
    if isinstance(value, str | bool):
        value = str(value).replace(",", " ").split()
    return list(dict.fromkeys(value))


def _time(value: Value, default: str) -> list[Literal]:
    text = timestamp(parse_time(str(value))) if value else default
    return [Literal(text, datatype=term("xsd:dateTime"))]


def _count(value: Value) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", str(value)):
        raise ValueError("Give a whole number above 0.")
    return int(str(value))


def _number(value: Value) -> list[Literal]:
    if not re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?", str(value)):
        raise ValueError("Give a number.")
    return [
        Literal(str(value), datatype=term("xsd:decimal" if "." in str(value) else "xsd:integer"))
    ]


# Each gives a value's terms, or raises ValueError with the remedy.
_KINDS: dict[str, Callable[[Value], Sequence[Literal | NamedNode]]] = {
    "text": lambda value: [literal(str(value))],
    "snapshot": lambda value: [literal(str(value))],
    "snapshotEver": lambda value: [literal(each) for each in str(value).split(" || ", 1)],
    "policy": lambda value: [literal(str(value))],
    "principal": lambda value: [literal(str(value))] if value else [],
    "distribution": lambda value: [literal(distribution_name(str(value)))],
    "versions": lambda value: [literal(check_versions(str(value)))],
    "since": lambda value: _time(value, "1970-01-01T00:00:00Z"),
    "until": lambda value: _time(value, "9999-01-01T00:00:00Z"),
    "count": lambda value: [literal(_count(value))] if value else [],
    "number": lambda value: _number(value or "0"),
    "flag": lambda value: [literal(str(value).lower() in ("true", "1", "yes"))],
    "texts": lambda value: [literal(item) for item in _items(value)],
    "modules": lambda value: [minted("module", item) for item in _items(value)],
}


@dataclass(frozen=True, slots=True)
class Variable:
    """A value that a named query takes, as its header declares it."""

    name: str
    kind: str
    optional: bool
    description: str


@dataclass(frozen=True, slots=True)
class NamedQuery:
    """A file of `queries/`, or a user's own that is written in the same way."""

    name: str
    question: str
    variables: tuple[Variable, ...]
    text: str
    _pieces: tuple[str | re.Match[str], ...] = field(repr=False)
    """The text without its comments, cut at each slot."""

    @classmethod
    def read(cls, name: str, text: str, given: Iterable[str] = ()) -> "NamedQuery":
        """Parse a query file. A slot that is `given` a value and is not declared takes text."""
        variables = {
            variable: Variable(variable, kind, bool(optional), description)
            for variable, kind, optional, description in _DECLARATION.findall(text)
        }
        pieces: list[str | re.Match[str]] = []
        position = 0
        for token in _TOKEN.finditer(text):
            slot = _slot_name(token)
            if slot and slot in given:
                kind = "count" if token["limit"] else "texts" if token["listed"] else "text"
                variables.setdefault(slot, Variable(slot, kind, False, kind))
            if slot in variables:
                pieces += [text[position : token.start()], token]
                position = token.end()
            elif token[0].startswith("#"):
                pieces.append(text[position : token.start()])
                position = token.end()
        question = text.partition("\n")[0].lstrip("# ")
        return cls(name, question, tuple(variables.values()), text, (*pieces, text[position:]))

    @property
    def is_internal(self) -> bool:
        """Whether it is one that the planner asks, whose values and columns may change."""
        return "\n# Internal: " in self.text

    @property
    def reads_history(self) -> bool:
        """Whether a file of `queries/` needs the executions and environments."""
        return _ABOUT_HISTORY.search(self.text) is not None

    def bind(self, values: Mapping[str, Value]) -> str:
        """Return the query with its values in place. A value is never read as a slot."""
        terms = {
            variable.name: [str(t) for t in _KINDS[variable.kind](values.get(variable.name, ""))]
            for variable in self.variables
        }

        def fill(slot: re.Match[str]) -> str:
            if listed := slot["listed"]:
                return f"VALUES ?{listed} {{ {' '.join(terms[listed])} }}"
            if limit := slot["limit"]:
                return f"LIMIT {_count(values.get(limit) or slot['default'])}"
            return ", ".join(terms[slot["single"]])

        return "".join(each if isinstance(each, str) else fill(each) for each in self._pieces)

    def row_limit(self, values: Mapping[str, str]) -> int | None:
        """Return the number in the LIMIT that takes a value, or None if there is none."""
        for piece in self._pieces:
            if not isinstance(piece, str) and piece["limit"]:
                return _count(values.get(piece["limit"]) or piece["default"])
        return None

    def checked(self, values: Mapping[str, str]) -> dict[str, str]:
        """Return a caller's values, or refuse them if one is unknown, missing or malformed."""
        takes = "; ".join(f"{v.name}: {v.description}" for v in self.variables)
        fix = f"It takes {takes}." if takes else "It takes no values: a place for one is `$name`."
        for name in values.keys() - {variable.name for variable in self.variables}:
            raise QueryError("unknown_variable", f'Query "{self.name}" has no "{name}".', fix)
        values = dict(values)
        for variable in self.variables:
            if not variable.optional and variable.name not in values:
                detail = f'Query "{self.name}" needs a value for "{variable.name}".'
                raise QueryError("missing_variable", detail, fix)
            value = values.get(variable.name, "")
            try:
                if variable.kind not in _KINDS:
                    raise ValueError(f"Declare it as one of: {', '.join(_KINDS)}.")
                if variable.kind == "distribution" and variable.name in values:
                    self._split_requirement(variable.name, values)
                _KINDS[variable.kind](value)
            except ValueError as remedy:
                detail = f'"{variable.name}" ({variable.kind}) cannot be "{value[:100]}".'
                raise QueryError("invalid_variable", detail, str(remedy)) from None
        return values

    def _split_requirement(self, name: str, values: dict[str, str]) -> None:
        """Move the specifier of a package such as `six<2` to the variable that takes versions."""
        found = _REQUIREMENT.fullmatch(values[name][:500])
        free = [v.name for v in self.variables if v.kind == "versions" and not values.get(v.name)]
        if not found or (found[2] and not free):
            raise ValueError("Give the name of one distribution, and its versions apart.")
        values[name] = found[1]
        if found[2]:
            values[free[0]] = check_versions(found[2])


def _slot_name(token: re.Match[str]) -> str | None:
    return token["single"] or token["listed"] or token["limit"]


@cache
def library() -> Mapping[str, NamedQuery]:
    """Return every file of `queries/`, by name."""
    files = {
        file.name.removesuffix(".rq"): file
        for file in resources.files(queries).iterdir()
        if file.name.endswith(".rq")
    }
    return {
        name: NamedQuery.read(name, files[name].read_text("utf-8-sig")) for name in sorted(files)
    }


def named_query(name: str) -> NamedQuery:
    """Return the query of this name, or raise UnknownName."""
    found = library().get(name.replace("-", "_"))
    if found is None:
        raise UnknownName("query", name, library())
    return found
