"""The versions that a query asks for: versions or specifiers, with `||` between them."""

import re
from functools import lru_cache

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

_BARE = re.compile(r"v?[0-9][\w.+!*-]*")
_FIX = 'Give a version, a specifier such as ">=1.0,<1.2", or several with "||" between them.'


def check_versions(wanted: str) -> str:
    """Return `wanted`, or raise ValueError if it is malformed or no version could match it."""
    for alternative in _alternatives(wanted):
        if isinstance(alternative, SpecifierSet) and alternative.is_unsatisfiable():
            raise ValueError(f"No version is all of {alternative}. {_FIX}")
    return wanted


@lru_cache(maxsize=1024)
def is_among(version: str, wanted: str) -> bool:
    """Return whether a version is one of those wanted. Empty text wants all.

    A version that PEP 440 cannot order meets every specifier, since nothing shows that it is safe.
    """
    alternatives = _alternatives(wanted)
    try:
        parsed = Version(version)
    except InvalidVersion:
        return not alternatives or any(
            isinstance(each, SpecifierSet) or each == version for each in alternatives
        )
    return not alternatives or any(
        isinstance(each, SpecifierSet) and each.contains(parsed, prereleases=True)
        for each in alternatives
    )


def _alternatives(wanted: str) -> list[SpecifierSet | str]:
    """Return a specifier for each alternative, or its text if it is a version outside PEP 440."""
    found: list[SpecifierSet | str] = []
    for text in wanted.split("||") if wanted.strip() else ():
        items = [item.strip() for item in text.split(",")]
        if all(map(_BARE.fullmatch, items)):
            found += map(_exactly, items)
        elif not all(items):
            raise ValueError(_FIX)
        else:
            try:
                found.append(SpecifierSet(text))
            except InvalidSpecifier:
                raise ValueError(_FIX) from None
    return found


def _exactly(version: str) -> SpecifierSet | str:
    try:
        return SpecifierSet(f"=={version}")
    except InvalidSpecifier:
        if "*" in version or version.endswith(".x"):
            raise ValueError(_FIX) from None
        return version
