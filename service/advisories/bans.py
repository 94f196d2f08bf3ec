"""Turns an OSV record into bans, which are PEP 440 specifiers.

OSV compares versions by their order alone, so `fixed: 1.1` leaves 1.1rc1 affected. The specifier
`<1.1` would let 1.1rc1 through, and so that bound is written `<=1.1,!=1.1`. A local build such as
1.0+cpu counts as its public version, as it does in any specifier.
"""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from ...kg import Advisory, distribution_name
from .osv import EventKind, OsvAffected, OsvRange, OsvRecord, moment

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?")
_LEGACY_VERSION = re.compile(r"[A-Za-z0-9._+!-]+")
_LONGEST_SUMMARY = 300


@dataclass(frozen=True, slots=True)
class Reading:
    """What a record comes to, with a sentence for each part of it that could not be used."""

    advisory: Advisory
    warnings: list[str]
    is_about_python: bool


@dataclass(frozen=True, slots=True)
class _Span:
    """The versions from `start`, which is included, to `end`. None stands for no bound."""

    start: Version | None
    end: Version | None = None
    includes_end: bool = False

    def below(self, limit: Version) -> "_Span | None":
        """Return the part that comes before `limit`, or None if there is none."""
        if self.start is not None and self.start >= limit:
            return None
        if self.end is not None and self.end < limit:
            return self
        return replace(self, end=limit, includes_end=False)

    def specifier(self) -> str:
        """Return the specifier that has exactly these versions."""
        clauses = [] if self.start is None else [f">={self.start.public}"]
        if self.end is not None:
            clauses.append(f"<={self.end.public}")
            if not self.includes_end:
                clauses.append(f"!={self.end}")
        return ",".join(clauses)


def read_record(record: OsvRecord, now: datetime) -> Reading:
    """Work out what a record bans."""
    warnings: list[str] = []
    is_withdrawn = record.withdrawn is not None and moment(record.withdrawn) <= now
    if record.withdrawn and not is_withdrawn:
        warnings.append(
            f"It holds until it is withdrawn at {record.withdrawn}. Apply it again then."
        )
    ours = [
        (each.package.name, each)
        for each in record.affected
        if each.package and _is_pypi(each.package.ecosystem)
    ]
    specifiers: dict[str, tuple[str, ...]] = {}
    for name, affected in [] if is_withdrawn else ours:
        if not _NAME.fullmatch(name):
            warnings.append(f"{name[:200]!r} is not a package's name, so it is not banned.")
        elif found := _specifiers(name, affected, warnings):
            normal = distribution_name(name)
            specifiers[normal] = tuple(dict.fromkeys((*specifiers.get(normal, ()), *found)))
        else:
            warnings.append(f"It gives no version of {name} that can be banned.")
    summary = record.summary[:_LONGEST_SUMMARY]
    advisory = Advisory(record.id, record.modified, summary, is_withdrawn, specifiers)
    return Reading(advisory, warnings, is_about_python=bool(ours))


def _is_pypi(ecosystem: str) -> bool:
    """Return whether an ecosystem is PyPI, however it is written. To miss it would ban nothing."""
    letters = re.sub(r"\W", "", unicodedata.normalize("NFKC", ecosystem))
    return letters.lower() in ("pypi", "pip", "python")


def _specifiers(name: str, affected: OsvAffected, warnings: list[str]) -> list[str]:
    """Return a specifier for each span of a package's ranges, and for each version outside them."""
    found: list[str] = []
    for timeline in affected.ranges:
        if timeline.type == "GIT":  # commits, which the schema has `versions` translate
            continue
        try:
            found += [span.specifier() for span in _spans(timeline)]
        except InvalidVersion as cause:
            warnings.append(f"A range of {name} is left out: {str(cause)[:200]}.")
    ranges = [SpecifierSet(each) for each in found]
    for text in affected.versions:
        try:
            version = Version(text)
        except InvalidVersion:
            if _LEGACY_VERSION.fullmatch(text):
                found.append(f"==={text}")
            else:
                warnings.append(f"{text[:200]!r} is not a version of {name}, and is left out.")
        else:
            if not any(each.contains(version, prereleases=True) for each in ranges):
                found.append(f"=={version}")
    return found


def _spans(timeline: OsvRange) -> list[_Span]:
    """Return the spans of affected versions. Raises InvalidVersion if it cannot be put in order."""
    events: dict[Version, set[EventKind]] = {}
    limits: list[Version] = []
    is_unlimited = False
    current: _Span | None = None
    for kind, text in (item for event in timeline.events for item in event.items()):
        if kind == "introduced" and text == "0":
            current = _Span(None)
        elif kind == "limit" and "*" in text:
            is_unlimited = True
        elif kind == "limit":
            limits.append(_version(text, kind, timeline))
        else:
            events.setdefault(_version(text, kind, timeline), set()).add(kind)

    spans: list[_Span] = []
    for version, kinds in sorted(events.items()):
        if kinds == {"introduced"}:
            current = current or _Span(version)
        elif "introduced" in kinds:
            # A span ends where the next begins, which changes nothing, or it is of one version.
            if current is None and "fixed" not in kinds:
                spans.append(_Span(version, version, includes_end=True))
        elif current:
            spans.append(replace(current, end=version, includes_end="fixed" not in kinds))
            current = None
    if current:
        spans.append(current)
    if is_unlimited or not limits:
        return spans
    return [part for span in spans if (part := span.below(max(limits)))]


def _version(text: str, kind: EventKind, timeline: OsvRange) -> Version:
    """Return an event's version as PEP 440 has it, or raise InvalidVersion."""
    if timeline.type == "ECOSYSTEM":
        return Version(text)
    text = text.partition("+")[0]  # SemVer's build, which has no place in the order
    release, has_label, _ = text.partition("-")
    with suppress(InvalidVersion):
        if not has_label or Version(text).is_prerelease:
            return Version(text)
    # A pre-release that PEP 440 cannot name, such as 1.0.0-0. All of that release's are banned.
    return Version(f"{release}.dev0" if kind == "introduced" else release)
