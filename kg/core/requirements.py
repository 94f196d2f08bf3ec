"""Which requirements are plain, and which versions a ban matches."""

import re
from collections.abc import Iterable
from functools import lru_cache

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion

from .model import distribution_name

_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*(\[[A-Za-z0-9._, -]*\])?[A-Za-z0-9.*+!<>=~, _-]*")
# These are valid names, but an installer takes them for files.
_ARCHIVES = (".whl", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".tbz", ".xz", ".txz", ".zst")
_VERSION_IN_NAME = re.compile(r"([\w.-]*?[A-Za-z]\d*?)(?:[-_ @=]v?)?(\d+(?:\.\d+)+\w*)([-.].*)?")


def is_plain_requirement(text: str, extras: bool = False) -> bool:
    """Whether `text` is a name with version specifiers: no URL, path, option or marker."""
    if not _PLAIN.fullmatch(text):
        return False
    try:
        requirement = _parsed(text)
    except InvalidRequirement:
        return False
    return (extras or not requirement.extras) and not requirement.name.lower().endswith(_ARCHIVES)


def meant_requirement(text: str) -> str | None:
    """Return "foo==1.2" for a text such as "foo-1.2" or the name of its wheel, or else None."""
    found = _VERSION_IN_NAME.fullmatch(text)
    return f"{found[1]}=={found[2]}" if found else None


def banned(bans: Iterable[str], distributions: Iterable[tuple[str, str]]) -> str | None:
    """Return a sentence on the first distribution that a ban matches, or None."""
    versions: dict[str, list[str]] = {}
    for name, version in distributions:
        versions.setdefault(distribution_name(name), []).append(version)
    for ban in bans if versions else ():
        requirement = _parsed(ban)
        name = distribution_name(requirement.name)
        for version in versions.get(name, ()):
            if _matches(requirement, version):
                return f'{name} {version} is banned by "{ban}".'
    return None


def _matches(ban: Requirement, version: str) -> bool:
    """Return whether a ban covers a version, pre-releases included."""
    try:
        return not ban.specifier or ban.specifier.contains(version, prereleases=True)
    except InvalidVersion:
        return False


@lru_cache(maxsize=1024)
def _parsed(text: str) -> Requirement:
    return Requirement(text)
