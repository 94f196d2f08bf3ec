"""The handlers for workspaces: a name for a sandbox, which lasts while that is only a snapshot."""

import time

from .errors import check_tag, find, refuse_if


class Workspaces:
    def __init__(self, controller):
        self._controller, self._table = controller, {}

    def list(self):
        return 200, [dict(each) for _, each in sorted(self._table.items())]

    def get(self, name):
        return 200, dict(find(self._table, "workspace", name))

    def create(self, name, snapshot_tag, **placement):
        check_tag(name, "name")
        check_tag(snapshot_tag, "snapshot_tag")
        refuse_if(name in self._table, 409, f"workspace {name} already exists; DELETE first")
        id, now = self._spawn(snapshot_tag, **placement), int(time.time())
        self._table[name] = {
            "id": f"ws-{id[:16]}",
            "name": name,
            "source_snapshot_tag": snapshot_tag,
            "status": "running",
            "created_at_unix": now,
            "last_active_unix": now,
            "live_sandbox_id": id,
        }
        return 201, dict(self._table[name])

    def delete(self, name):
        workspace = find(self._table, "workspace", name)
        self._table.pop(name, None)
        self._controller.remove(workspace.get("live_sandbox_id"))
        self._controller.snapshots.remove(workspace.get("current_state_tag"))
        return 204, None

    def suspend(self, name, diff):
        controller, tag = self._controller, f"ws-{name}-state"
        workspace = find(self._table, "workspace", name)
        refuse_if(workspace["status"] != "running", 400, f"workspace {name} is not running")
        with controller.branch_slot(tag, "suspend"):
            sandbox = find(controller.sandboxes, "sandbox", workspace["live_sandbox_id"])
            controller.save(sandbox, tag, "suspend", diff)
            controller.remove(workspace.pop("live_sandbox_id"))
            workspace.update(
                status="suspended",
                current_state_tag=tag,
                last_branch_memory_path=sandbox.info["last_branch_memory_path"],
                last_active_unix=int(time.time()),
            )
        return 200, dict(workspace)

    def resume(self, name):
        workspace = find(self._table, "workspace", name)
        refuse_if(workspace["status"] == "running", 400, f"workspace {name} is already running")
        id = self._spawn(workspace["current_state_tag"])
        workspace.update(status="running", live_sandbox_id=id, last_active_unix=int(time.time()))
        return 200, dict(workspace)

    def _spawn(self, tag, **placement):
        is_unknown = tag not in self._controller.snapshots.table
        refuse_if(is_unknown, 500, f"spawn workspace sandbox: snapshot {tag} not found")
        _, [sandbox] = self._controller.spawn(tag, **placement)
        return sandbox["id"]
