"""The nodes' parents, as entries of the front's registry. Closing one there ends it on its node."""

from math import inf
from time import monotonic
from typing import NoReturn

from ...sandboxes.forkable import ParentHandle, WarmSpec
from ...sandboxes.registry import Entry, Lease, WarmParentRegistry
from . import wire
from .node import Node
from .wire import ParentFacts


class RemoteParent(ParentHandle):
    def __init__(self, host: Node, facts: ParentFacts) -> None:
        super().__init__(WarmSpec(_key(host, facts), wire.loads(facts.snapshot), facts.hash_seed))
        self.host, self.node, self.facts = host, host.name, facts
        self.pid, self.memory_bytes = facts.pid, facts.memory_bytes
        self.modules, self.import_ms = facts.modules, facts.import_ms
        self.template_name = facts.template_name
        self.is_gone = False

    def close(self, reason: str) -> None:
        if not self.is_gone:
            self.host.tell("end_parent", self.facts.rung, self.facts.key, reason)


class Mirror(WarmParentRegistry):
    """Its room is that of all nodes together. Each node holds its own parents to the age cap."""

    def __init__(self) -> None:
        super().__init__(0, 0)
        self._kept: dict[Node, set[str]] = {}

    def add(self, host: Node, facts: ParentFacts) -> Entry[RemoteParent]:
        parent = RemoteParent(host, facts)
        build = None if parent.spec.snapshot.captured else _on_its_node
        entry = Entry(facts.rung, parent.spec.key, parent, build, born=inf, used=monotonic())
        self._entries[entry.kind, entry.key] = entry
        self.on_added(entry)
        return entry

    def lend(self, rung: str, key: str) -> Lease[RemoteParent] | None:
        entry = self._entries.get((rung, key))
        return entry and Lease(self, entry, waited=False)

    def lend_or_add(self, host: Node, facts: ParentFacts) -> Lease[RemoteParent]:
        """It is missing only if the front has ended it, and the node has yet to hear."""
        found = self.lend(facts.rung, _key(host, facts))
        return found or Lease(self, self.add(host, facts), waited=False)

    def remove(self, host: Node, reason: str, key: str | None = None) -> None:
        """One that has ended on its node, or with no key all of that node's."""
        for entry in self.on(host):
            if key in (None, entry.value.facts.key):
                entry.value.is_gone = True
                self.discard(entry, reason)
        if key is None:
            self._kept.pop(host, None)

    def on(self, host: Node) -> list[Entry[RemoteParent]]:
        entries = self.entries()
        return [e for e in entries if isinstance(e.value, RemoteParent) and e.value.host is host]

    def tell_what_to_keep(self, host: Node) -> None:
        """Those that are kept warm, and the branch points that workspaces descend from."""
        own = self.on(host)
        keys = {e.value.facts.key for e in own if e.keep_warm or not (e.build or e.is_spare)}
        if keys != self._kept.get(host, set()):
            self._kept[host] = keys
            host.tell("keep", keys)


def _key(host: Node, facts: ParentFacts) -> str:
    """Two nodes may give their parents the same one."""
    return f"{host.name}/{facts.key}"


def _on_its_node() -> NoReturn:
    raise AssertionError("only its node makes it again")
