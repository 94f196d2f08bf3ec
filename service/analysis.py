"""What code seems to need. Only ever a hint, so it scans the text and never parses it."""

import re
from typing import NamedTuple

# Imports come early, and the time spent here is time in which the service does nothing else.
_SCANNED = 64 * 1024
_MOST_IMPORTS = 64

# Comments and strings are matched only to be passed over. Each stops at the end of the text if it
# is never closed, so no input makes the scan start again.
_TOKENS = re.compile(
    r"""
      \#[^\n]*
    | '''(?:[^\\']++|\\.|'(?!''))*+(?:''')?
    | \"\"\"(?:[^\\"]++|\\.|"(?!""))*+(?:\"\"\")?
    | '(?:[^\\'\n]++|\\.)*+'?
    | "(?:[^\\"\n]++|\\.)*+"?
    | \bfrom[ \t]++(?P<package>[\w.]++)[ \t]++import\b[ \t]*+(?P<names>\([\w\s,]*+|[\w \t,]*+)
    | \bimport[ \t]++(?P<modules>[\w., \t]++)
    | \benviron(?:\[|\.setdefault\()["'](?P<variable>\w++)["'](?:\][ \t]*+=(?!=)|,)
    """,
    re.VERBOSE | re.DOTALL,
)


class Needs(NamedTuple):
    imports: list[str]  # `from a import b` gives a.b too, which may be no module
    sets_env: frozenset[str]


def analyse(code: str) -> Needs:
    if "import" not in code:
        return Needs([], frozenset())
    imports: dict[str, None] = {}
    variables = set()
    for token in _TOKENS.finditer(code, 0, _SCANNED):
        if token.lastgroup == "variable":
            variables.add(token["variable"])
        elif token.lastgroup == "modules":
            imports.update(dict.fromkeys(_first_words(token["modules"])))
        elif token.lastgroup == "names":
            package = token["package"]
            names = _first_words(token["names"].lstrip("("))
            imports.update(dict.fromkeys([package, *(f"{package}.{name}" for name in names)]))
    valid = [name for name in imports if all(map(str.isidentifier, name.split(".")))]
    return Needs(valid[:_MOST_IMPORTS], frozenset(variables))


def _first_words(clauses: str) -> list[str]:
    """`a as b, c` gives a and c."""
    return [words[0] for clause in clauses.split(",") if (words := clause.split())]
