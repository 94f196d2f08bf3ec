"""The files of `queries/`, and the only place where values are put into a query.

A file opens with its question and then a comment line for each value:

    # $rung (text): the rung's name

`$rung` is then replaced by that value's RDF term, because the planner needs the constant. A list
fills `VALUES $need { ... }` or `IN ($need)`. Each file is valid SPARQL as it stands.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources

from pyoxigraph import Literal, NamedNode

from ... import queries
from .errors import QueryError, UnknownName
from .model import distribution_name
from .terms import literal, minted

Value = str | bool | Sequence[str]

_DECLARATION = re.compile(r"^# \$(\w+) \((\w+)(, optional)?\): (.*)$", re.MULTILINE)
_COMMENT = re.compile(r"^\s*#.*\n", re.MULTILINE)
_SLOT = re.compile(r"VALUES \$(\w+) \{[^}]*\}|\$(\w+)")


def _items(value: Value) -> list[str]:
    """Return a list's distinct items. It may come as one string with commas, as from a URL."""
    if isinstance(value, str | bool):
        value = str(value).replace(",", " ").split()
    return list(dict.fromkeys(value))


_KINDS: dict[str, Callable[[Value], Sequence[Literal | NamedNode]]] = {
    "text": lambda value: [literal(str(value))],
    "snapshot": lambda value: [literal(str(value))],
    "snapshotEver": lambda value: [literal(str(value))],
    "policy": lambda value: [literal(str(value))],
    "principal": lambda value: [literal(str(value))] if value else [],
    "distribution": lambda value: [literal(distribution_name(str(value)))],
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
    """A file of `queries/`."""

    name: str
    question: str
    variables: tuple[Variable, ...]
    text: str
    _body: str = field(repr=False)

    @classmethod
    def read(cls, name: str, text: str) -> "NamedQuery":
        """Parse a query file's question and the declarations of its values."""
        variables = tuple(
            Variable(variable, kind, bool(optional), description)
            for variable, kind, optional, description in _DECLARATION.findall(text)
        )
        question = text.partition("\n")[0].lstrip("# ")
        return cls(name, question, variables, text, _COMMENT.sub("", text))

    def bind(self, values: Mapping[str, Value]) -> str:
        """Return the query with its values in place.

        One pass, so a value is never read as a slot.
        """
        terms = {
            variable.name: [str(t) for t in _KINDS[variable.kind](values.get(variable.name, ""))]
            for variable in self.variables
        }

        def fill(slot: re.Match[str]) -> str:
            if listed := slot[1]:
                return f"VALUES ?{listed} {{ {' '.join(terms[listed])} }}"
            return ", ".join(terms[slot[2]])

        return _SLOT.sub(fill, self._body)

    def check(self, values: Mapping[str, Value]) -> None:
        """Refuse a caller's values if one is unknown or missing."""
        takes = "; ".join(f"{v.name}: {v.description}" for v in self.variables)
        fix = f"It takes {takes}." if takes else "It takes no values."
        for name in values.keys() - {variable.name for variable in self.variables}:
            raise QueryError("unknown_variable", f'Query "{self.name}" has no "{name}".', fix)
        for variable in self.variables:
            if not variable.optional and variable.name not in values:
                detail = f'Query "{self.name}" needs a value for "{variable.name}".'
                raise QueryError("missing_variable", detail, fix)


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
