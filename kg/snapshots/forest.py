"""Every snapshot's recipe, and what each inherits from its parent. Plain values, no store.

A snapshot is here because the ontology declares it, because it was made at run time, or because
one made at run time descends from it. The last keeps ids and lineage whole when an edit changes or
drops a declared ancestor: the old ancestor stays, without its name.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

from ..core.advisories import Advisories
from ..core.model import Distributions, Recipe, Snapshot, State, snapshot_id, with_prefixes
from ..core.ontology import Ontology
from ..core.principals import ADMIN
from ..core.terms import NS, with_line_feeds

Resolved = Mapping[tuple[str, ...], Distributions]

SNAPSHOT_NS = f"{NS}snapshot:"


@dataclass(frozen=True, slots=True)
class Content:
    """All that a snapshot's id hashes."""

    parent: str | None
    recipe: Recipe
    policy: str | None
    """Only one that it sets and does not inherit."""

    @property
    def id(self) -> str:
        """The id of the snapshot that has this content."""
        return snapshot_id(self.parent, self.recipe, self.policy)


class Alias(NamedTuple):
    """A name that one principal has given to a shared snapshot. It is listed for no other."""

    owner: str
    name: str


@dataclass(frozen=True, slots=True)
class Declared:
    """What the ontology says of one id. Several of its nodes may have the same content."""

    written: str
    """The IRI of the first of them, as the text has it."""
    iris: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    keep_warm: bool = False
    exported: bool = True
    revoked: bool = False


class Forest:
    """The snapshots under one ontology, by id. They change only through its methods."""

    def __init__(
        self, ontology: Ontology, resolved: Resolved, interpreter: Distributions = ()
    ) -> None:
        self.ontology = ontology
        self.interpreter = interpreter
        """What the guests' interpreter has installed, which every root holds."""
        self.advisories = Advisories()
        self._resolved = resolved
        self._contents: dict[str, Content] = {}
        self._children: dict[str, set[str]] = {}
        self._made: dict[str, tuple[str, ...]] = {}
        # By owner, and then by name. The owner of shared snapshots and of the admin's is "".
        self._names: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._aliases: dict[str, tuple[Alias, ...]] = {}
        # Reasons. A revocation outlasts its snapshot's absence from the ontology. A ban revokes
        # only for as long as it stands, so it leaves nothing here.
        self._revoked: dict[str, str] = {}
        # Revoked while declared, and since dropped. Their recipes stay revoked on a new parent.
        self._revoked_and_dropped: dict[str, Content] = {}
        self._unavailable: dict[str, str] = {}
        # Branch points whose process is alive, those that are saved, and why others have ended.
        self._alive: set[str] = set()
        self._saved: set[str] = set()
        self._endings: dict[str, str] = {}

        self.contents: Mapping[str, Content] = MappingProxyType(self._contents)
        """Parents come before their children."""
        self.made: Mapping[str, tuple[str, ...]] = MappingProxyType(self._made)
        """Those made at run time, with the names that they were given."""
        self.declared: Mapping[str, Declared] = MappingProxyType(self._add_declared())
        self._root = next(iter(self._contents))

    def under(self, ontology: Ontology, resolved: Resolved) -> "Forest":
        """Return a new forest: what `ontology` declares, and what was made at run time here."""
        forest = Forest(ontology, {**self._resolved, **resolved}, self.interpreter)
        forest.advisories = self.advisories
        forest._revoked = forest._revoked | self._revoked
        forest._alive = set(self._alive)
        forest._saved = set(self._saved)
        forest._endings = dict(self._endings)
        for id in self._contents:
            if id in self._made:
                forest.add(id, self._contents, self._made[id])
                forest.set_aliases(id, self.aliases(id))
        were_declared = {id: self._contents[id] for id in self._revoked if id in self.declared}
        for id, content in (self._revoked_and_dropped | were_declared).items():
            if id not in forest.declared:
                forest._revoked_and_dropped[id] = content
        forest._unavailable = {
            id: reason for id, reason in self._unavailable.items() if id in forest._contents
        }
        return forest

    def add(self, id: str, contents: Mapping[str, Content], names: tuple[str, ...]) -> None:
        """Add a snapshot made at run time, and any ancestor that is not here, from `contents`.

        A name that another snapshot has stays with the other.
        """
        self._add_with_ancestors(id, contents)
        self._made[id] = tuple(dict.fromkeys((*self._made.get(id, ()), *names)))
        for name in names:
            self._owners_names(id).setdefault(name, id)

    def remove_name(self, id: str, name: str) -> None:
        """Take from a snapshot a name that it was given at run time."""
        self._made[id] = tuple(each for each in self._made[id] if each != name)
        del self._owners_names(id)[name]

    def aliases(self, id: str) -> tuple[Alias, ...]:
        """Return the names that principals have given to a shared snapshot."""
        return self._aliases.get(id, ())

    def aliased(self, name: str) -> str | None:
        """Return the snapshot that has this alias, or None unless exactly one has."""
        ids = [id for id, aliases in self._aliases.items() if any(a.name == name for a in aliases)]
        return ids[0] if len(ids) == 1 else None

    def set_aliases(self, id: str, aliases: tuple[Alias, ...]) -> None:
        """Replace the names that principals have given to a shared snapshot."""
        for owner, name in self._aliases.pop(id, ()):
            if self._names[owner].get(name) == id:
                del self._names[owner][name]
        if aliases:
            self._aliases[id] = aliases
        for owner, name in aliases:
            self._names[owner].setdefault(name, id)

    def remove_leaf(self, id: str) -> list[str]:
        """Remove a leaf, and the ancestors that were kept only for it. Return their ids."""
        self.set_aliases(id, ())
        for name in self._made.pop(id, ()):
            if self._owners_names(id).get(name) == id:
                del self._owners_names(id)[name]
        self._revoked.pop(id, None)
        self._revoked_and_dropped.pop(id, None)
        gone: list[str] = []
        step: str | None = id
        while step and not (self._children[step] or step in self._made or step in self.declared):
            gone.append(step)
            del self._children[step]
            self._unavailable.pop(step, None)
            self._endings.pop(step, None)
            if step := self._contents.pop(step).parent:
                self._children[step].remove(gone[-1])
        return gone

    def revoke(self, id: str, reason: str, declared_as: Content | None = None) -> None:
        """Revoke a snapshot. `declared_as` is its content, if an ontology once declared it."""
        self._revoked[id] = reason
        if declared_as and id not in self.declared:
            self._revoked_and_dropped[id] = declared_as

    def revoked_among(self, ids: list[str]) -> list[str]:
        """Return those of these snapshots, and of their predecessors, that were revoked."""
        predecessors = [old for id in ids for old in self.predecessors(id)]
        return [id for id in dict.fromkeys((*ids, *predecessors)) if id in self._revoked]

    def reinstate(self, ids: list[str]) -> None:
        """Undo the revocations of these snapshots."""
        for id in ids:
            del self._revoked[id]
            self._revoked_and_dropped.pop(id, None)

    def set_interpreter(self, installed: Distributions) -> None:
        """Record what the guests' interpreter has installed."""
        self.interpreter = installed

    def set_advisories(self, advisories: Advisories) -> None:
        """Replace the advisories."""
        self.advisories = advisories

    def set_unavailable(self, id: str, reason: str | None) -> bool:
        """Mark a snapshot unavailable, or with None clear the mark. Return whether that is news."""
        old = self._unavailable.pop(id, None)
        if reason is not None:
            self._unavailable[id] = reason
        return reason != old

    def set_alive(self, id: str, is_alive: bool, reason: str) -> None:
        """Record whether a branch point's process is alive, and if not, why it ended."""
        if is_alive:
            self._alive.add(id)
        else:
            self._alive.discard(id)
        if reason and id in self._contents:
            self._endings[id] = reason

    def set_saved(self, id: str, is_saved: bool) -> None:
        """Record whether a branch point is on disk, and so outlasts its process."""
        if is_saved:
            self._saved.add(id)
        else:
            self._saved.discard(id)

    def is_gone(self, id: str) -> bool:
        """Return whether the snapshot is a branch point that has no process and no save."""
        return bool(self._contents[id].recipe.captured) and not self._is_alive_or_saved(id)

    def _is_alive_or_saved(self, id: str) -> bool:
        return id in self._alive or id in self._saved

    def revocation(self, id: str) -> str | None:
        """Return why this snapshot itself was revoked, or None. Bans and ancestors do not count."""
        return self._revoked.get(id)

    @property
    def has_bans(self) -> bool:
        """Whether the ontology or an advisory bans anything."""
        return bool(self.ontology.bans or self.advisories)

    def ban_on(self, distributions: Collection[tuple[str, str]]) -> str | None:
        """Return a sentence on the ontology's ban or the advisory that matches one, or None."""
        return self.ontology.ban_on(distributions) or self.advisories.ban_on(distributions)

    def revoked_views(self) -> dict[str, Snapshot]:
        """Return every snapshot whose state is revoked, for whatever cause."""
        views = self.views() if self.has_bans or self._revoked else {}
        return {id: view for id, view in views.items() if view.state == "revoked"}

    def predecessors(self, id: str) -> list[str]:
        """Return the revoked snapshots that this declared one replaced when an ancestor changed."""
        if not self._revoked_and_dropped or id not in self.declared:
            return []
        own = _own_part(self._contents[id])
        dropped = self._revoked_and_dropped.items()
        return [old for old, content in dropped if _own_part(content) == own]

    def names(self, owner: str = "") -> Mapping[str, str]:
        """Return the id for each name of a principal's own snapshots, or else of shared ones."""
        return self._names.get(owner, {})

    def children(self, id: str) -> list[str]:
        """Return the snapshots that are directly derived from this one."""
        return sorted(self._children[id])

    def subtree(self, id: str) -> list[str]:
        """Return a snapshot and its descendants, nearest first."""
        found = [id]
        for step in found:
            found.extend(self.children(step))
        return found

    def chain(self, id: str | None) -> Iterator[str]:
        """Yield a snapshot and its ancestors, nearest first."""
        while id:
            yield id
            id = self._contents[id].parent

    def views(self) -> dict[str, Snapshot]:
        """Work out every snapshot with all that it inherits, parents first."""
        found: dict[str, Snapshot] = {}
        for id, content in self._contents.items():
            found[id] = self.view(id, content, found[content.parent] if content.parent else None)
        return found

    def view(self, id: str, content: Content, parent: Snapshot | None) -> Snapshot:
        """Work out one snapshot from its own content and from its parent's view."""
        recipe = content.recipe
        declared = self.declared.get(id)
        given = (name for name in self._made.get(id, ()) if self._owners_names(id).get(name) == id)
        names = tuple(dict.fromkeys((*(declared.names if declared else ()), *given)))
        state, reason = self._state(id, recipe, parent)
        holds = dict(parent.holds if parent else ()) | dict(recipe.resolved)
        has_state = recipe.has_state or (parent and parent.has_state)
        owner = recipe.owner or (ADMIN.name if recipe.has_state else parent and parent.owner)
        # A branch point's packages were copied into its own files.
        has_layer = (recipe.packages or recipe.resolved) and not recipe.captured
        return Snapshot(
            id=id,
            name=names[0] if names else None,
            iri=declared.iris[0] if declared and declared.iris else SNAPSHOT_NS + id,
            parent=content.parent,
            recipe=recipe,
            policy=content.policy or (parent.policy if parent else None),
            provides=tuple(
                sorted(with_prefixes(recipe.imports).union(parent.provides if parent else ()))
            ),
            state=state,
            declared=declared is not None,
            keep_warm=bool(declared and declared.keep_warm),
            pure=not (has_state or content.policy or (parent and not parent.pure)),
            layer=id if has_layer else parent.layer if parent else None,
            names=names,
            reason=reason,
            depth=parent.depth + 1 if parent else 0,
            holds=tuple(sorted(holds.items())),
            has_state=bool(has_state),
            superseded=parent.superseded if parent else id != self._root,
            owner=None if declared and not declared.exported else owner,
        )

    def _state(self, id: str, recipe: Recipe, parent: Snapshot | None) -> tuple[State, str]:
        """Return a snapshot's state, and the reason if it is not ready."""
        for each in (id, *self.predecessors(id)):
            if each in self._revoked:
                return "revoked", self._revoked[each]
        if ban := self.ban_on(recipe.resolved if parent else self.interpreter):
            return "revoked", ban
        if recipe.captured and not (parent and parent.state == "revoked"):
            if self._is_alive_or_saved(id):
                return "ready", ""
            why = self._endings.get(id, "the service was restarted")
            return "gone", f"Its process ended: {why}."
        if parent and parent.state != "ready":
            return parent.state, parent.reason
        if id in self._unavailable:
            return "unavailable", self._unavailable[id]
        if recipe.packages and not recipe.resolved:
            return "unavailable", f"Its packages are not installed: {', '.join(recipe.packages)}."
        return "ready", ""

    def _add_with_ancestors(self, id: str, contents: Mapping[str, Content]) -> None:
        if id in self._contents:
            return
        if parent := contents[id].parent:
            self._add_with_ancestors(parent, contents)
            self._children[parent].add(id)
        self._contents[id] = contents[id]
        self._children[id] = set()

    def _owners_names(self, id: str) -> dict[str, str]:
        """Return the id for each name of this snapshot's owner, among which its own are unique."""
        return self._names[self._contents[id].recipe.owner]

    def _add_declared(self) -> dict[str, Declared]:
        """Add the ontology's snapshots, and return what it says of each id."""
        declared: dict[str, Declared] = {}
        ids: dict[str | None, str] = {}
        policies: dict[str | None, str | None] = {}
        for node in self.ontology.snapshots:
            recipe = node.recipe
            if node.needs_resolving:
                resolved = self._resolved.get(node.requirements, ())
                recipe = replace(recipe, resolved=resolved).canonical()
            own_policy = None if policies.get(node.parent) else node.policy
            content = Content(ids.get(node.parent), recipe, own_policy)
            id = ids[node.iri] = content.id
            policies[node.iri] = node.policy
            self._add_with_ancestors(id, {id: content})
            known = declared.get(id, Declared(node.iri))
            # An exported IRI spells an id, which an edit above it may have made wrong.
            iris = () if node.iri.startswith(SNAPSHOT_NS) else (node.iri,)
            declared[id] = Declared(
                written=known.written,
                iris=known.iris + iris,
                names=known.names + node.names,
                keep_warm=known.keep_warm or node.keep_warm,
                exported=known.exported and node.exported,
                revoked=known.revoked or node.revoked,
            )
            self._owners_names(id).update(dict.fromkeys(node.names, id))
            if node.revoked:
                self.revoke(id, "It was revoked when it was exported.")
        return declared


def _own_part(content: Content) -> Content:
    """Return a content less its parent, and less the CRLFs that the first release kept in setup."""
    recipe = replace(content.recipe, setup=with_line_feeds(content.recipe.setup))
    return Content(None, recipe, content.policy)
