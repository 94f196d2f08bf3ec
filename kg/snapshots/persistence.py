"""Snapshots as Turtle: one file for each in the state directory, and the export.

A file carries the recipes of the snapshot's ancestors too, so it loads alone, in any order, and
whatever has since become of the ontology.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pyoxigraph import RdfFormat, parse

from ..core.model import MAX_DEPTH, Recipe, Snapshot
from ..core.terms import NS, literal
from .describe import recipe_facts
from .forest import SNAPSHOT_NS, Alias, Content, Forest

_PREFIX = f"@prefix : <{NS}> .\n"


@dataclass(frozen=True, slots=True)
class SnapshotFile:
    """One snapshot's file, read and verified."""

    id: str
    contents: dict[str, Content]
    made: bool
    names: tuple[str, ...]
    revoked: str | None
    aliases: tuple[Alias, ...]


def snapshot_turtle(
    forest: Forest,
    content: Content,
    names: Sequence[str] | None,
    revocation: str | None,
    aliases: Sequence[Alias],
) -> str:
    """Return the text of a snapshot's file, with its ancestors' recipes.

    `names` is None unless it was made at run time. `revocation` is the reason for its own: a ban's
    or an ancestor's ends when its cause does.
    """
    statements = [_PREFIX]
    for id in reversed(list(forest.chain(content.parent))):
        statements.append(_statement(SNAPSHOT_NS + id, _stored_facts(forest.contents[id])))
    facts = _stored_facts(content)
    if names is not None:
        facts += [(":name", literal(name)) for name in names]
        facts.append((":madeAtRunTime", "true"))
    facts += [(":alias", literal(json.dumps(alias))) for alias in aliases]
    if revocation:
        facts.append((":reason", literal(revocation)))
    # Last, and only here, so that a file cut short is seen to be damaged.
    facts.append((":state", literal("ready" if revocation is None else "revoked")))
    return "\n".join([*statements, _statement(SNAPSHOT_NS + content.id, facts)])


def read_snapshot(text: str | bytes) -> SnapshotFile:
    """Parse a snapshot's file, or raise ValueError for a damaged one.

    Ids are hashes, so a changed recipe shows.
    """
    nodes: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    try:
        for subject, prop, value, _ in parse(text, RdfFormat.TURTLE):
            values = nodes[subject.value.removeprefix(SNAPSHOT_NS)]
            values[prop.value[len(NS) :]].append(value.value)
    except (SyntaxError, AttributeError) as error:
        raise ValueError(f"It is not the Turtle that was written: {error}") from None
    leaves = [id for id, facts in nodes.items() if "state" in facts]
    if len(leaves) != 1 or len(nodes) > MAX_DEPTH + 1:
        raise ValueError("It is incomplete: it does not end with one snapshot's :state.")
    contents = {id: _content(facts) for id, facts in nodes.items()}
    for id, content in contents.items():
        if content.id != id:
            raise ValueError(f"The recipe of snapshot {id} does not match that id.")
        if content.parent and content.parent not in contents:
            raise ValueError(f"The parent of snapshot {id} is missing.")
    facts = nodes[leaves[0]]
    revoked = "".join(facts["reason"]) if facts["state"] == ["revoked"] else None
    try:
        aliases = tuple(Alias(*map(str, json.loads(alias))) for alias in facts["alias"])
    except TypeError:
        raise ValueError("An :alias is not an owner and a name.") from None
    return SnapshotFile(
        leaves[0], contents, "madeAtRunTime" in facts, tuple(facts["name"]), revoked, aliases
    )


def export(forest: Forest, views: Mapping[str, Snapshot]) -> str:
    """Return the operator's text, and after it the snapshots that it could declare and does not."""
    text = forest.ontology.turtle
    written = {node.iri for node in forest.ontology.snapshots}
    statements: list[str] = []
    for id, snapshot in views.items():
        declared = forest.declared.get(id)
        names = [name for name in snapshot.names if not declared or name not in declared.names]
        revoked = forest.revocation(id) is not None or bool(forest.predecessors(id))
        revoked &= not (declared and declared.revoked)
        if snapshot.recipe.captured or (declared and not names and not revoked):
            continue
        parent = forest.declared.get(snapshot.parent or "")
        if parent:
            parent_iri = parent.written
        else:
            parent_iri = snapshot.parent and _free_iri(snapshot.parent, written)
        facts = _content_facts(forest.contents[id], parent_iri)
        facts += [(":name", literal(name)) for name in names]
        facts += [(":revoked", "true")] if revoked else []
        statements.append(_statement(_free_iri(id, written), [*facts, (":madeAtRunTime", "true")]))
    if not statements:
        return text
    return "\n".join([text, "# Snapshots made at run time.", _PREFIX, *statements])


def _free_iri(id: str, written: set[str]) -> str:
    """Return an IRI for an exported snapshot that the text does not have from an earlier export."""
    iri = SNAPSHOT_NS + id
    while iri in written:
        iri += "-again"
    return iri


def _stored_facts(content: Content) -> list[tuple[str, object]]:
    return _content_facts(content, content.parent and SNAPSHOT_NS + content.parent)


def _content_facts(content: Content, parent_iri: str | None) -> list[tuple[str, object]]:
    """Return a snapshot's parent, recipe and policy as properties and values."""
    facts: list[tuple[str, object]] = [(":derivedFrom", f"<{parent_iri}>")] if parent_iri else []
    facts += recipe_facts(content.recipe)
    facts += [(":policyName", literal(content.policy))] if content.policy else []
    return facts


def _statement(iri: str, facts: Iterable[tuple[str, object]]) -> str:
    """Return the Turtle that describes one snapshot."""
    values: defaultdict[str, list[str]] = defaultdict(list)
    for prop, value in facts:
        values[prop].append(str(value))
    lines = [f"{prop} {', '.join(terms)}" for prop, terms in values.items()]
    return " ;\n    ".join([f"<{iri}> a :WarmSnapshot", *lines]) + " .\n"


def _content(facts: defaultdict[str, list[str]]) -> Content:
    """Build a snapshot's content from its values in a file, by property."""
    pins = (pin.partition("==") for pin in facts["resolved"])
    files = (entry.partition(" ") for entry in facts["file"])
    recipe = Recipe(
        imports=tuple(facts["imports"]),
        packages=tuple(facts["package"]),
        resolved=tuple((name, version) for name, _, version in pins),
        setup="".join(facts["setup"]),
        files=tuple((path, digest) for digest, _, path in files),
        captured="".join(facts["captured"]),
        owner="".join(facts["madeBy"]),
    )
    parent = "".join(facts["derivedFrom"]).removeprefix(SNAPSHOT_NS)
    return Content(parent or None, recipe.canonical(), "".join(facts["policyName"]) or None)
