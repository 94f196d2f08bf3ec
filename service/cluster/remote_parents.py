"""The nodes' parents, as entries of the front's registry."""

from ...sandboxes.forkable import ParentHandle, WarmSpec
from ...sandboxes.registry import Entry, Lease, WarmParentRegistry
from . import wire
from .node import Node
from .wire import ParentFacts


class RemoteParent(ParentHandle):
    """A parent on a node. Closing it here ends it there."""

    def __init__(self, host: Node, facts: ParentFacts) -> None:
        super().__init__(WarmSpec(_key(host, facts), wire.loads(facts.snapshot), facts.hash_seed))
        self.host, self.facts = host, facts
        self.node = host.name
        self.pid, self.memory_bytes = facts.pid, facts.memory_bytes
        self.modules, self.import_ms = facts.modules, facts.import_ms
        self.template_name = facts.template_name
        self.sets_up_each_child = facts.sets_up_each_child
        self.is_gone = False

    def close(self, reason: str) -> None:
        if not self.is_gone:
            self.host.tell("end_parent", self.facts.rung, self.facts.key, reason)


class RemoteParents:
    """Keeps the front's registry in step with the nodes' own."""

    def __init__(self, registry: WarmParentRegistry) -> None:
        self.registry = registry
        self._kept: dict[Node, set[str]] = {}

    def add(self, host: Node, facts: ParentFacts) -> Entry[RemoteParent]:
        """Add a parent that a node has reported."""
        parent = RemoteParent(host, facts)
        is_replaceable = not parent.spec.snapshot.captured
        return self.registry.track(facts.rung, parent.spec.key, parent, is_replaceable)

    def lend_or_add(self, host: Node, facts: ParentFacts) -> Lease[RemoteParent]:
        """Lend a node's parent.

        It is missing only if we have ended it and the node has yet to hear.
        """
        found = self.registry.lend(facts.rung, _key(host, facts))
        return found or Lease(self.registry, self.add(host, facts), waited=False)

    def remove(self, host: Node, reason: str, key: str | None = None) -> None:
        """Remove a parent that has ended on its node, or with no key all of that node's."""
        for entry in self.on(host):
            if key in (None, entry.value.facts.key):
                entry.value.is_gone = True
                self.registry.discard(entry, reason)
        if key is None:
            self._kept.pop(host, None)

    def on(self, host: Node) -> list[Entry[RemoteParent]]:
        """Return the entries of one node's parents."""
        entries = self.registry.entries()
        return [e for e in entries if isinstance(e.value, RemoteParent) and e.value.host is host]

    def tell_what_to_keep(self, host: Node) -> None:
        """Tell a node to keep its :keepWarm parents, and branch points that workspaces need."""
        own = self.on(host)
        keys = {
            e.value.facts.key for e in own if e.keep_warm or not (e.is_replaceable or e.is_spare)
        }
        if keys != self._kept.get(host, set()):
            self._kept[host] = keys
            host.tell("keep_warm", keys)


def _key(host: Node, facts: ParentFacts) -> str:
    """Return a parent's key in the front. Two nodes may give their parents the same key."""
    return f"{host.name}/{facts.key}"
