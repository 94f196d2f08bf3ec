"""Finds the imports that code seems to make. It is only a hint, so the text is not parsed."""

import re

# Imports come early, and the time spent here is time in which the service does nothing else.
_SCANNED = 64 * 1024
_MOST_IMPORTS = 64
_LONGEST_MODULE = 255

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
    """,
    re.VERBOSE | re.DOTALL,
)


def scan_imports(code: str) -> list[str]:
    """Return the imports found near the start of the code.

    `from a import b` gives a.b too, which may be no module.
    """
    if "import" not in code:
        return []
    imports: dict[str, None] = {}
    for token in _TOKENS.finditer(code, 0, _SCANNED):
        if token.lastgroup in ("modules", "names") and len(imports) < _MOST_IMPORTS:
            imports.update(dict.fromkeys(filter(_is_module_name, _imported(token))))
    return list(imports)[:_MOST_IMPORTS]


def _imported(statement: re.Match[str]) -> list[str]:
    """Return the names of the modules that one import statement may load."""
    if not (package := statement["package"]):
        return _first_words(statement["modules"])
    names = _first_words(statement["names"].lstrip("("))
    return [package, *(f"{package}.{name}" for name in names)]


def _first_words(clauses: str) -> list[str]:
    """Return the first word of each clause: `a as b, c` gives a and c."""
    each = clauses.split(",", _MOST_IMPORTS)[:_MOST_IMPORTS]
    return [words[0] for clause in each if (words := clause.split())]


def _is_module_name(name: str) -> bool:
    return len(name) <= _LONGEST_MODULE and all(map(str.isidentifier, name.split(".")))
