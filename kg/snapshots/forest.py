"""Every snapshot's recipe, and what each inherits from its parent. Plain values, no store.

A snapshot is here because the ontology declares it, because it was made at run time, or because
one made at run time descends from it. The last keeps ids and lineage whole when an edit changes or
drops a declared ancestor: the old ancestor stays, without its name.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ..model import Distributions, Recipe, Snapshot, State, snapshot_id, with_prefixes
from ..ontology import Ontology
from ..principals import ADMIN
from ..requirements import banned
from ..terms import NS

Resolved = Mapping[tuple[str, ...], Distributions]

SNAPSHOT_NS = f"{NS}snapshot:"


@dataclass(frozen=True, slots=True)
class Content:
    """All that an id hashes."""

    parent: str | None
    recipe: Recipe
    policy: str | None
    """Only one that it sets and does not inherit."""

    @property
    def id(self) -> str:
        return snapshot_id(self.parent, self.recipe, self.policy)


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


@dataclass(slots=True)
class Forest:
    contents: dict[str, Content] = field(default_factory=dict)
    """Parents come before their children."""
    children: dict[str, set[str]] = field(default_factory=dict)
    declared: dict[str, Declared] = field(default_factory=dict)
    made: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Those made at run time, with the names they were given."""
    names: dict[str, str] = field(default_factory=dict)
    """The id for each name of a shared snapshot, or of the admin's."""
    own_names: dict[str, dict[str, str]] = field(default_factory=dict)
    """The same for each declared principal's own snapshots."""
    principals: Mapping[str, str] = field(default_factory=dict)
    revoked: dict[str, str] = field(default_factory=dict)
    """With the reason. A revocation outlasts its snapshot's absence from the ontology."""
    bygone: dict[str, Content] = field(default_factory=dict)
    """Revoked while declared, and no longer so. Their recipes stay revoked on a new parent."""
    unavailable: dict[str, str] = field(default_factory=dict)
    held: set[str] = field(default_factory=set)
    """The branch points whose process is alive. Any other is gone for good."""
    endings: dict[str, str] = field(default_factory=dict)
    """Why each of those that were held since the service started is no longer."""
    bans: tuple[str, ...] = ()
    """A ban revokes only for as long as it stands, so it leaves nothing in `revoked`."""
    interpreter: Distributions = ()
    """What the guests' interpreter has installed, which every root holds."""
    written: set[str] = field(default_factory=set)
    """The IRIs of all the snapshots in the ontology's text."""
    root: str = ""

    def under(self, ontology: Ontology, resolved: Resolved) -> "Forest":
        """A new forest: what `ontology` declares, and what was made at run time in this one."""
        forest = Forest(
            revoked=dict(self.revoked),
            held=set(self.held),
            endings=dict(self.endings),
            bans=ontology.bans,
            principals=ontology.principals,
            interpreter=self.interpreter,
        )
        forest._declare(ontology, resolved)
        for id in self.contents:
            if id in self.made:
                forest.graft(id, self.contents)
                forest.name(id, self.made[id])
        were_declared = {id: self.contents[id] for id in self.revoked if id in self.declared}
        for id, content in (self.bygone | were_declared).items():
            forest.note_revoked(id, content)
        forest.unavailable = {i: why for i, why in self.unavailable.items() if i in forest.contents}
        return forest

    def note_revoked(self, id: str, content: Content) -> None:
        if id not in self.declared:
            self.bygone[id] = content

    def predecessors(self, id: str) -> list[str]:
        """The revoked snapshots that this declared one replaced when an ancestor changed."""
        if not self.bygone or id not in self.declared:
            return []
        own = replace(self.contents[id], parent=None)
        return [old for old, content in self.bygone.items() if replace(content, parent=None) == own]

    def plant(self, id: str, content: Content) -> None:
        if id not in self.contents:
            self.contents[id] = content
            self.children[id] = set()
            if content.parent:
                self.children[content.parent].add(id)

    def graft(self, id: str, contents: Mapping[str, Content]) -> None:
        """Plant a snapshot from `contents`, after whichever of its ancestors are not here."""
        content = contents[id]
        if content.parent and content.parent not in self.contents:
            self.graft(content.parent, contents)
        self.plant(id, content)

    def names_beside(self, id: str) -> dict[str, str]:
        """The names among which this snapshot's have to be unique."""
        owner = self.contents[id].recipe.owner
        return self.own_names.setdefault(owner, {}) if owner else self.names

    def name(self, id: str, names: tuple[str, ...]) -> None:
        """Record a snapshot as made at run time. A name that another has stays with the other."""
        self.made[id] = tuple(dict.fromkeys((*self.made.get(id, ()), *names)))
        for name in names:
            self.names_beside(id).setdefault(name, id)

    def unname(self, id: str, name: str) -> None:
        self.made[id] = tuple(each for each in self.made[id] if each != name)
        del self.names_beside(id)[name]

    def uproot(self, id: str) -> list[str]:
        """Remove a leaf, and the ancestors that were kept only for it. Returns their ids."""
        for name in self.made.pop(id, ()):
            if self.names_beside(id).get(name) == id:
                del self.names_beside(id)[name]
        self.revoked.pop(id, None)
        self.bygone.pop(id, None)
        gone: list[str] = []
        step: str | None = id
        while step and not (self.children[step] or step in self.made or step in self.declared):
            gone.append(step)
            del self.children[step]
            self.unavailable.pop(step, None)
            self.endings.pop(step, None)
            if step := self.contents.pop(step).parent:
                self.children[step].remove(gone[-1])
        return gone

    def subtree(self, id: str) -> list[str]:
        """A snapshot and its descendants, nearest first."""
        found = [id]
        for step in found:
            found.extend(sorted(self.children[step]))
        return found

    def chain(self, id: str | None) -> Iterator[str]:
        """A snapshot and its ancestors, nearest first."""
        while id:
            yield id
            id = self.contents[id].parent

    def views(self) -> dict[str, Snapshot]:
        found: dict[str, Snapshot] = {}
        for id, content in self.contents.items():
            found[id] = self.view(id, content, found[content.parent] if content.parent else None)
        return found

    def view(self, id: str, content: Content, parent: Snapshot | None) -> Snapshot:
        """One step of the closure: all that a snapshot inherits comes from its parent's view."""
        recipe, declared = content.recipe, self.declared.get(id)
        given = (name for name in self.made.get(id, ()) if self.names_beside(id).get(name) == id)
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
            superseded=parent.superseded if parent else id != self.root,
            owner=None if declared and not declared.exported else owner,
        )

    def _state(self, id: str, recipe: Recipe, parent: Snapshot | None) -> tuple[State, str]:
        for each in (id, *self.predecessors(id)):
            if each in self.revoked:
                return "revoked", self.revoked[each]
        if ban := banned(self.bans, recipe.resolved if parent else self.interpreter):
            return "revoked", ban
        if recipe.captured and not (parent and parent.state == "revoked"):
            why = self.endings.get(id, "the service was restarted")
            return ("ready", "") if id in self.held else ("gone", f"Its process ended: {why}.")
        if parent and parent.state != "ready":
            return parent.state, parent.reason
        if id in self.unavailable:
            return "unavailable", self.unavailable[id]
        if recipe.packages and not recipe.resolved:
            return "unavailable", f"Its packages are not installed: {', '.join(recipe.packages)}."
        return "ready", ""

    def _declare(self, ontology: Ontology, resolved: Resolved) -> None:
        ids: dict[str | None, str] = {}
        policies: dict[str | None, str | None] = {}
        for node in ontology.snapshots:
            recipe = node.recipe
            if node.needs_resolving:
                recipe = replace(recipe, resolved=resolved.get(node.requirements, ())).canonical()
            own_policy = None if policies.get(node.parent) else node.policy
            content = Content(ids.get(node.parent), recipe, own_policy)
            id = ids[node.iri] = content.id
            policies[node.iri] = node.policy
            self.written.add(node.iri)
            self.root = self.root or id
            self.plant(id, content)
            known = self.declared.get(id, Declared(node.iri))
            # An exported IRI spells an id, which an edit above it may have made wrong.
            iris = () if node.iri.startswith(SNAPSHOT_NS) else (node.iri,)
            self.declared[id] = Declared(
                written=known.written,
                iris=known.iris + iris,
                names=known.names + node.names,
                keep_warm=known.keep_warm or node.keep_warm,
                exported=known.exported and node.exported,
                revoked=known.revoked or node.revoked,
            )
            self.names_beside(id).update(dict.fromkeys(node.names, id))
            if node.revoked:
                self.revoked.setdefault(id, "It was revoked when it was exported.")
