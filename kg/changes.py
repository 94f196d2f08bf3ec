"""What an edit of the ontology would change, and the conflicts that forbid one."""

from collections.abc import Mapping
from dataclasses import dataclass

from pyoxigraph import Quad, RdfFormat, parse

from .errors import OntologyError
from .model import Snapshot
from .ontology import Ontology
from .routing import Ladder
from .snapshots.forest import SNAPSHOT_NS, Forest
from .store import QuadStore
from .terms import DECLARED, INFERRED


@dataclass(frozen=True, slots=True)
class RouteChange:
    """A policy's rungs in order, or None where the policy does not exist."""

    before: tuple[str, ...] | None
    after: tuple[str, ...] | None


@dataclass(frozen=True, slots=True)
class Changes:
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
    principals_added: tuple[str, ...] = ()
    principals_removed: tuple[str, ...] = ()


def publish(store: QuadStore, ontology: Ontology) -> None:
    """Write all that the ontology says, but for its snapshots."""
    quads = [
        Quad(quad.subject, quad.predicate, quad.object, graph)
        for triples, graph in ((ontology.stated, DECLARED), (ontology.inferred, INFERRED))
        for quad in parse(triples, RdfFormat.N_TRIPLES)
    ]
    store.put("ontology", quads)


def routes(
    ontology: Ontology, ladder: Ladder, allow_unconfined: bool
) -> dict[str, tuple[str, ...]]:
    """Each policy's rungs under `ontology`, with the probes and rewards of `ladder`."""
    store = QuadStore()
    publish(store, ontology)
    trial = Ladder(store, ontology)
    trial.probes, trial.rewards = ladder.probes, ladder.rewards
    trial.publish(ontology)
    return {
        policy: tuple(rung for rung, _ in trial.route(policy, (), None, allow_unconfined).chain)
        for policy in ontology.policies
    }


def compare(
    old: Forest,
    new: Forest,
    before: Mapping[str, tuple[str, ...]],
    after: Mapping[str, tuple[str, ...]],
) -> Changes:
    was, now = _declared_ids(old), _declared_ids(new)
    revoked_before, revoked_after = _revoked(old), _revoked(new)
    return Changes(
        routes={
            policy: RouteChange(before.get(policy), after.get(policy))
            for policy in sorted({*before, *after})
        },
        added=tuple(name for name in now if name not in was and _made(old, name) != now[name]),
        rebuilt=tuple(name for name in now if was.get(name, now[name]) != now[name]),
        dropped=tuple(name for name in was if name not in now and not _made(new, name)),
        revoked={
            _name(view) or id: view.reason
            for id, view in revoked_after.items()
            if old.names.get(_name(view) or id, None if _name(view) else id) not in revoked_before
        },
        reinstated=tuple(
            _name(view) or id
            for id, view in revoked_before.items()
            if (now_id := new.names.get(_name(view) or "", id)) in new.contents
            and now_id not in revoked_after
        ),
        removed_ids=tuple(id for id in old.contents if id not in new.contents),
        principals_added=tuple(sorted(new.principals.keys() - old.principals.keys())),
        principals_removed=tuple(sorted(old.principals.keys() - new.principals.keys())),
    )


def check_names(old: Forest, new: Forest, ontology: Ontology) -> None:
    """An edit may not take the name of a run-time snapshot, unless it is that one's export."""
    for declaration in ontology.snapshots:
        owner = declaration.recipe.owner
        was, now = (each.own_names.get(owner, {}) if owner else each.names for each in (old, new))
        for name in declaration.names:
            holder = was.get(name)
            if holder is None or holder == now[name]:
                continue
            was_declared = holder in old.declared and name in old.declared[holder].names
            if not was_declared and not declaration.iri.startswith(SNAPSHOT_NS + holder):
                raise OntologyError(
                    f'Duplicate snapshot name "{name}": run-time snapshot {holder} has it.',
                    "Choose another name, or delete that snapshot first.",
                )


def check_policies(forest: Forest, before: Ontology, after: Ontology) -> None:
    """A snapshot's policy is part of its id, so it could never run again without it."""
    dropped = before.policies.keys() - after.policies.keys()
    for id, names in forest.made.items():
        content = forest.contents[id]
        if content.policy in dropped and (not content.recipe.captured or id in forest.held):
            raise OntologyError(
                f'Run-time snapshot "{names[0] if names else id}" has the policy '
                f'"{content.policy}", which this edit drops.',
                "Keep the policy, or delete that snapshot first.",
            )


def _name(view: Snapshot) -> str | None:
    """A principal's own name for a snapshot may be another's too, so that one goes by its id."""
    return None if view.recipe.owner else view.name


def _made(forest: Forest, ref: str) -> str | None:
    """The id of one made at run time, which an export declares without making it new."""
    id = forest.names.get(ref, ref)
    return id if id in forest.made else None


def _revoked(forest: Forest) -> dict[str, Snapshot]:
    views = forest.views() if forest.bans or forest.revoked else {}
    return {id: view for id, view in views.items() if view.state == "revoked"}


def _declared_ids(forest: Forest) -> dict[str, str]:
    return {
        name: id
        for id, node in forest.declared.items()
        for name in (() if forest.contents[id].recipe.owner else node.names) or (id,)
    }
