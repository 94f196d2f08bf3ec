"""Checks an ontology's terms and names, and validates it against the SHACL shapes."""

import re
from collections import defaultdict

import pyshacl
from rdflib import RDF, SH, Graph, Literal, URIRef
from rdflib.term import Node

from ..core.code_rules import any_of
from ..core.errors import OntologyError, closest
from ..core.model import ID_PATTERN
from ..core.requirements import is_plain_requirement, meant_requirement
from ..core.terms import NS, local_name
from .document import WG, Document, show

_KINDS = {
    WG.Capability: "capability",
    WG.Rung: "rung",
    WG.Policy: "policy",
    WG.WarmSnapshot: "snapshot",
    WG.PackageBan: "package ban",
    WG.Principal: "principal",
    WG.Destination: "destination",
    WG.Permission: "permission",
    WG.CodeRule: "code rule",
    WG.RandomSource: "random source",
    WG.ForkRule: "fork rule",
    WG.ProcessSetting: "process setting",
    WG.Language: "language",
}
_RANGES: dict[Node, URIRef] = {
    WG.implies: WG.Capability,
    WG.hasCapability: WG.Capability,
    WG.requires: WG.Capability,
    WG.needsCapability: WG.Capability,
    WG.derivedFrom: WG.WarmSnapshot,
    WG.policy: WG.Policy,
    WG.allowedPolicy: WG.Policy,
    WG.defaultPolicy: WG.Policy,
    WG.may: WG.Permission,
    WG.mayReach: WG.Destination,
}


def check_terms(document: Document, release: Graph) -> None:
    """Refuse a term of ours that is undefined, or that only the service may write."""
    graph = document.graph
    computed = set(release.subjects(WG.computed, Literal(True)))
    defined = set(graph.subjects(RDF.type))
    for subject, prop, value in sorted(graph, key=lambda triple: tuple(map(str, triple))):
        used = value if prop == RDF.type else prop
        if used in computed:
            raise document.refuse(
                f"{show(subject)} uses {show(used)}, which only the service writes.",
                "Remove it. Probes, rewards, ids and states cannot be declared.",
                subject,
                used,
            )
        if _ours(used) and used not in defined:
            raise document.refuse(
                f"{show(used)} is not a term of warmgraph's vocabulary.",
                _suggest(used, defined - computed)
                or "Put terms of your own in a namespace of your own.",
                subject,
                used,
            )
        if prop in _RANGES and isinstance(value, URIRef) and (value, None, None) not in graph:
            kind = _RANGES[prop]
            role = "parent snapshot" if prop == WG.derivedFrom else _KINDS[kind]
            raise document.refuse(
                f"{show(subject)} names an unknown {role}, {show(value)}.",
                _suggest(value, set(graph.subjects(RDF.type, kind)))
                or f"Declare it with `{show(value)} a {show(kind)}`, or remove it.",
                subject,
                value,
            )


def check_shapes(document: Document, shapes: Graph) -> None:
    """Validate against the SHACL shapes, and refuse with the first fault."""
    conforms, report, text = pyshacl.validate(document.graph, shacl_graph=shapes, inference="none")
    if conforms:
        return
    if not isinstance(report, Graph):
        raise OntologyError(f"The ontology could not be validated: {text}", "Simplify it.")
    fields = (SH.focusNode, SH.resultPath, SH.value, SH.sourceConstraintComponent, SH.resultMessage)
    faults = [
        [report.value(result, field) for field in fields]
        for result in report.objects(None, SH.result)
    ]
    focus, path, value, component, message = min(faults, key=lambda fault: list(map(str, fault)))
    assert focus is not None
    if path is None:
        problem = "is not declared as it should be"
    elif component == SH.MaxCountConstraintComponent:
        values = ", ".join(sorted(map(show, document.graph.objects(focus, path)))[:5])
        problem = f"has more than one {show(path)} ({values})"
    elif value is None:
        problem = f"has no {show(path)}"
    elif path in (WG.secret, WG.header) or (path == WG.origin and "@" in str(value)):
        problem = f"has a {show(path)} that is not allowed"  # and may be a credential, so unquoted
    else:
        problem = f"has {show(path)} {show(value)}, which is not allowed"
    raise document.refuse(f"{show(focus)} {problem}.", str(message), focus, path)


def check_kinds(document: Document) -> None:
    """Refuse an IRI that is two kinds of thing, as when a new policy reuses a rung's."""
    seen: dict[Node, str] = {}
    for kind, word in _KINDS.items():
        for subject in document.graph.subjects(RDF.type, kind):
            if seen.setdefault(subject, word) != word:
                raise document.refuse(
                    f"{show(subject)} is both a {seen[subject]} and a {word}.",
                    "Give each its own IRI.",
                    subject,
                    kind,
                )


def check_default_policies(document: Document) -> None:
    """Refuse a principal whose default policy is not one that it is allowed."""
    for principal, policy in document.graph.subject_objects(WG.defaultPolicy):
        allowed = set(document.graph.objects(principal, WG.allowedPolicy))
        if allowed and policy not in allowed:
            raise document.refuse(
                f"{show(principal)} has :defaultPolicy {show(policy)}, which it is not allowed.",
                "Add that to its :allowedPolicy, or choose one of those.",
                principal,
                WG.defaultPolicy,
            )


def check_patterns(document: Document) -> None:
    """Refuse a code rule whose patterns do not compile, alone or together."""
    for prop in (WG.onName, WG.onText, WG.onVariable):
        for rule in set(document.graph.subjects(prop)):
            patterns = sorted(map(str, document.graph.objects(rule, prop)))
            try:
                any_of([re.compile(pattern).pattern for pattern in patterns])
            except (re.error, OverflowError) as error:
                detail = f"{show(rule)} has a {show(prop)} that does not compile: {error}."
                fix = "Write a Python regular expression, with any flags as in (?i:...)."
                raise document.refuse(detail, fix, rule, prop) from None


def names(document: Document, kind: URIRef) -> dict[str, str]:
    """Return the IRI for each name of one kind of thing. Refuse a name that is used twice.

    The names of a principal's own snapshots are apart from all others, and are left out.
    """
    by_owner: defaultdict[Node | None, dict[str, str]] = defaultdict(dict)
    for subject in sorted(document.graph.subjects(RDF.type, kind), key=str):
        found = by_owner[document.graph.value(subject, WG.madeBy)]
        called = {str(name) for name in document.graph.objects(subject, WG.name)}
        if kind == WG.Capability:
            called.add(local_name(str(subject)))
        elif kind == WG.Language:
            called.update(map(str, document.graph.objects(subject, WG.alsoCalled)))
        for name in sorted(called):
            if name in found:
                raise document.refuse(
                    f'Duplicate {_KINDS[kind]} name "{name}": {show(URIRef(found[name]))} and '
                    f"{show(subject)} both have it.",
                    "Rename one of them.",
                    subject,
                    WG.name,
                )
            if kind == WG.WarmSnapshot and ID_PATTERN.fullmatch(name):
                detail = f'The name "{name}" of {show(subject)} looks like a snapshot id.'
                raise document.refuse(detail, "Choose another.", subject, WG.name)
            found[name] = str(subject)
    return by_owner[None]


def bans(document: Document) -> list[str]:
    """Return the banned requirements. Refuse one that is not a name with versions."""
    for subject, requirement in document.graph.subject_objects(WG.requirement):
        if not is_plain_requirement(str(requirement)):
            example = meant_requirement(str(requirement)) or "foo<1.2"
            raise document.refuse(
                f"{show(subject)} has :requirement {show(requirement)}, which is not a plain one.",
                f'Write a name and version specifiers, such as "{example}".',
                subject,
                WG.requirement,
            )
    return sorted({str(ban) for ban in document.graph.objects(None, WG.requirement)})


def _ours(node: Node) -> bool:
    """Return whether a node is an IRI in warmgraph's namespace."""
    return isinstance(node, URIRef) and str(node).startswith(NS)


def _suggest(node: Node, known: set[Node]) -> str | None:
    """Return a "Did you mean" sentence for a misspelt term, or None."""
    found = closest(show(node), map(show, known))
    return f"Did you mean {found}?" if found else None
