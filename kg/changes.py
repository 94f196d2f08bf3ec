"""What an edit of the ontology would change, and the conflicts that forbid one."""

from collections.abc import Mapping
from dataclasses import dataclass

from .core.errors import OntologyError
from .core.model import Snapshot
from .core.ontology import Ontology
from .core.requirements import banned
from .snapshots.forest import SNAPSHOT_NS, Forest


@dataclass(frozen=True, slots=True)
class RouteChange:
    """A policy's rungs in order, before and after an edit. None where there is no such policy."""

    before: tuple[str, ...] | None
    after: tuple[str, ...] | None


@dataclass(frozen=True, slots=True)
class Difference:
    """A subject's values for one property in two ontologies, all as Turtle writes them."""

    subject: str
    property: str
    before: tuple[str, ...]
    after: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Changes:
    """What an edit of the ontology changes."""

    differences: tuple[Difference, ...]
    routes: dict[str, RouteChange]
    """For every policy, changed or not."""
    added: tuple[str, ...]
    """Declared snapshots by name, or by id if they have none. So too the next two."""
    rebuilt: tuple[str, ...]
    """The name stays, and the id changes."""
    dropped: tuple[str, ...]
    revoked: dict[str, str]
    """Any snapshots that the edit revokes, by name or id, with the reason: as a rule, a ban."""
    reinstated: tuple[str, ...]
    """Those that a lifted ban gives back."""
    removed_ids: tuple[str, ...]
    """Ids that no longer exist, whose parents can be closed."""
    revoked_ids: dict[str, str]
    """Every snapshot that is revoked afterwards, with the reason."""
    ban_matches: dict[str, tuple[str, ...]]
    """For each ban of either ontology, the snapshots that hold a version that it covers."""
    principals_added: tuple[str, ...]
    """By name. One that keeps its name and changes its IRI is both removed and added."""
    principals_removed: tuple[str, ...]


def differences(before: Ontology, after: Ontology) -> tuple[Difference, ...]:
    """Return every change of meaning between two ontologies."""
    found = []
    for subject in sorted({*before.facts, *after.facts}):
        old, new = before.facts.get(subject, {}), after.facts.get(subject, {})
        for prop in sorted({*old, *new}, key=lambda prop: (prop != "rdf:type", prop)):
            if old.get(prop) != new.get(prop):
                found.append(Difference(subject, prop, old.get(prop, ()), new.get(prop, ())))
    return tuple(found)


def compare(
    old: Forest,
    new: Forest,
    before: Mapping[str, tuple[str, ...]],
    after: Mapping[str, tuple[str, ...]],
) -> Changes:
    """Report the differences between two forests, and between each policy's rungs."""
    was, now = _declared_ids(old), _declared_ids(new)
    revoked_before, revoked_after = old.revoked_views(), new.revoked_views()
    return Changes(
        differences=differences(old.ontology, new.ontology),
        routes={
            policy: RouteChange(before.get(policy), after.get(policy))
            for policy in sorted({*before, *after})
        },
        added=tuple(
            name for name in now if name not in was and _run_time_id(old, name) != now[name]
        ),
        rebuilt=tuple(name for name in now if was.get(name, now[name]) != now[name]),
        dropped=tuple(name for name in was if name not in now and not _run_time_id(new, name)),
        revoked={
            _shared_name(view) or id: view.reason
            for id, view in revoked_after.items()
            if _id_in(old, view, default=None) not in revoked_before
        },
        reinstated=tuple(
            _shared_name(view) or id
            for id, view in revoked_before.items()
            if (now_id := _id_in(new, view, default=id)) in new.contents
            and now_id not in revoked_after
        ),
        removed_ids=tuple(id for id in old.contents if id not in new.contents),
        revoked_ids={id: view.reason for id, view in revoked_after.items()},
        ban_matches=_ban_matches(new, sorted({*old.ontology.bans, *new.ontology.bans})),
        principals_added=_principals_only_in(new.ontology, old.ontology),
        principals_removed=_principals_only_in(old.ontology, new.ontology),
    )


def check_names(old: Forest, new: Forest) -> None:
    """Refuse an edit that takes the name of a run-time snapshot, unless it is that one's export."""
    for declaration in new.ontology.snapshots:
        owner = declaration.recipe.owner
        for name in declaration.names:
            holder = old.names(owner).get(name)
            if holder is None or holder == new.names(owner)[name]:
                continue
            was_declared = holder in old.declared and name in old.declared[holder].names
            if not was_declared and not declaration.iri.startswith(SNAPSHOT_NS + holder):
                raise OntologyError(
                    f'Duplicate snapshot name "{name}": run-time snapshot {holder} has it.',
                    "Choose another name, or delete that snapshot first.",
                )


def check_policies(old: Forest, new: Forest) -> None:
    """Refuse an edit that drops a run-time snapshot's policy, which is part of its id."""
    dropped = old.ontology.policies.keys() - new.ontology.policies.keys()
    for id, names in new.made.items():
        content = new.contents[id]
        if content.policy in dropped and not new.is_gone(id):
            raise OntologyError(
                f'Run-time snapshot "{names[0] if names else id}" has the policy '
                f'"{content.policy}", which this edit drops.',
                "Keep the policy, or delete that snapshot first.",
            )


def _principals_only_in(one: Ontology, other: Ontology) -> tuple[str, ...]:
    return tuple(sorted(name for name, _ in one.principals.items() - other.principals.items()))


def _ban_matches(forest: Forest, bans: list[str]) -> dict[str, tuple[str, ...]]:
    """Return the snapshots whose own packages each ban covers. A root's are the interpreter's."""
    views = forest.views().values() if bans else ()
    holders = [
        (_shared_name(view) or view.id, held)
        for view in views
        if (held := view.recipe.resolved if view.parent else forest.interpreter)
    ]
    return {ban: tuple(name for name, held in holders if banned([ban], held)) for ban in bans}


def _shared_name(view: Snapshot) -> str | None:
    """Return a snapshot's name, or None for a principal's own, which may be another's too."""
    return None if view.recipe.owner else view.name


def _id_in(forest: Forest, view: Snapshot, default: str | None) -> str | None:
    """Return the id that a snapshot has in another forest, going by its shared name if it has one.

    If that forest lacks the name, return `default`.
    """
    name = _shared_name(view)
    return forest.names().get(name, default) if name else view.id


def _run_time_id(forest: Forest, ref: str) -> str | None:
    """Return the id of the run-time snapshot that `ref` names, or None.

    An export declares such a snapshot without making it new.
    """
    id = forest.names().get(ref, ref)
    return id if id in forest.made else None


def _declared_ids(forest: Forest) -> dict[str, str]:
    """Return the id for each declared snapshot's shared name, or for its id if it has none."""
    return {
        name: id
        for id, node in forest.declared.items()
        for name in (() if forest.contents[id].recipe.owner else node.names) or (id,)
    }
