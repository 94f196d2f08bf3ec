"""The handlers for snapshots and their chains. Each returns a status and a body."""

import os
import threading
import time
from dataclasses import dataclass, field

from .errors import Refusal, check_tag, failing_as, find, refuse_if
from .machine import Machine

MEMORY_BYTES = 512 << 20
_DEEPEST_CHAIN = 32


@dataclass
class Snapshot:
    machine: Machine
    info: dict
    parent_tag: str | None = None
    parent_hash: str | None = None
    is_writing: bool = False
    hash: str = field(default_factory=lambda: os.urandom(32).hex())


class Snapshots:
    def __init__(self, folder):
        self._folder, self._lock = folder, threading.RLock()
        self.table = {}

    def add(self, tag, machine, parent_tag=None, is_writing=False, **more):
        info = {
            "tag": tag,
            "dir": f"{self._folder}/snapshots/{tag}",
            "created_at_unix": int(time.time()),
            "status": "ready",
            "bootable": True,
            **more,
        }
        with self._lock:
            parent = self.table.get(parent_tag)
            self.remove(tag)
            snapshot = Snapshot(machine, info, parent_tag, parent and parent.hash, is_writing)
            self.table[tag] = snapshot
        return snapshot

    def remove(self, tag):
        with self._lock:
            if snapshot := self.table.pop(tag, None):
                snapshot.machine.kill()

    def refuse_taken(self, tag, status):
        refuse_if(tag in self.table, status, f"snapshot {tag} already exists; DELETE first")

    def chain(self, tag):
        """The snapshot and its ancestors, root first."""
        chain, link, failure = [], tag, f"resolve chain for `{tag}`"
        with self._lock:
            while link is not None:
                refuse_if(link not in self.table, 500, f"{failure}: `{link}` is missing")
                refuse_if(len(chain) >= _DEEPEST_CHAIN, 500, f"{failure}: too deep, or a cycle")
                chain.insert(0, self.table[link])
                link = chain[0].parent_tag
        return chain

    def restorable(self, tag, step):
        chain = self.chain(tag)
        is_changed = any(chain[i].hash != each.parent_hash for i, each in enumerate(chain[1:]))
        refuse_if(is_changed, 500, f"{step}: a parent of `{tag}` does not match its hash")
        return chain[-1].machine

    def list(self):
        """One that is being written is there twice, since the scan of the disk finds it too."""
        with self._lock:
            every = [self.table[tag] for tag in sorted(self.table)]
        unfinished = [as_writing(each.info) for each in every if each.is_writing]
        return 200, [each.info for each in every] + unfinished

    def create(self, tag, kernel, rootfs, rw, tap, boot_wait_secs):
        check_tag(tag)
        refuse_if(not os.path.exists(kernel), 400, f"kernel not found: {kernel}")
        refuse_if(not os.path.exists(rootfs), 400, f"rootfs not found: {rootfs}")
        refuse_if(boot_wait_secs > 60, 400, "boot_wait_secs must be ≤ 60")
        self.refuse_taken(tag, 400)
        with failing_as("snapshot"):
            machine = Machine.boot(self._folder, has_network=tap is not None)
        time.sleep(boot_wait_secs)
        return 201, self.add(tag, machine).info

    def delete(self, tag, cascade, force):
        check_tag(tag)
        refuse_if(cascade and force, 400, "cascade and force are mutually exclusive")
        with self._lock:
            children = self._dependents(tag)
            if children and not (cascade or force):
                raise Refusal(409, f"snapshot `{tag}` is the parent of {', '.join(children)}")
            find(self.table, "snapshot", tag)
            doomed = [tag]
            while doomed:
                self.remove(each := doomed.pop())
                doomed += self._dependents(each) if cascade else []
        return 204, None

    def info(self, tag):
        check_tag(tag)
        with self._lock:
            snapshot = find(self.table, "snapshot", tag)
            ancestors = [each.info["tag"] for each in self.chain(tag)[:-1]]
            dependents = self._dependents(tag)
        edge = {"parent_tag": snapshot.parent_tag, "parent_content_hash": snapshot.parent_hash}
        return 200, {
            **{key: snapshot.info[key] for key in ("tag", "dir", "created_at_unix")},
            "memory_logical_bytes": MEMORY_BYTES,
            "memory_physical_bytes": MEMORY_BYTES,
            "vmstate_bytes": 32 << 10,
            **(edge if ancestors else {}),
            "chain_depth": len(ancestors),
            "ancestors": ancestors,
            "dependents": dependents,
        }

    def compact(self, tag, to):
        check_tag(tag)
        check_tag(to, "to")
        refuse_if(to == tag, 400, "`to` must differ from the source tag")
        self.refuse_taken(to, 409)
        with failing_as("compact"):
            machine = self.restorable(tag, "compact").copy()
        return 200, self.add(to, machine, branched_from=f"compact:{tag}").info

    def _dependents(self, tag):
        return sorted(name for name, each in self.table.items() if each.parent_tag == tag)


def as_writing(info):
    return {**info, "status": "writing", "bootable": False}
