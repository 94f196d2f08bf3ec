"""Each route, by the name that faults know it by, with the fields of its body."""

from typing import NamedTuple

REQUIRED = object()


def text(value):
    return isinstance(value, str)


def flag(value):
    return isinstance(value, bool)


def unsigned(value):
    return type(value) is int and 0 <= value < 1 << 64


def texts(value):
    return isinstance(value, list) and all(map(text, value))


def mode(value):
    return value in ("full", "diff", "live")


class Route(NamedTuple):
    method: str
    path: str  # a * is one segment, which the handler takes as its first argument
    handler: str  # an attribute of the controller
    fields: dict | None = None  # name: (check, default). One whose default is None may be null.
    query: tuple = ()  # booleans


_PLACEMENT = {
    "snapshot_tag": (text, REQUIRED),
    "per_child_netns": (flag, False),
    "memory_limit_mib": (unsigned, None),
}
_BOOT = {
    **dict.fromkeys(("tag", "kernel", "rootfs"), (text, REQUIRED)),
    "rw": (flag, False),
    "tap": (text, None),
    "boot_wait_secs": (unsigned, 10),
}
_SPAWN = {
    **_PLACEMENT,
    "n": (unsigned, 1),
    **dict.fromkeys(("prewarm", "live_fork", "hugepages"), (flag, False)),
}
_EXEC = {"args": (texts, REQUIRED), "timeout_secs": (unsigned, 30)}
_BRANCH = {
    "tag": (text, None),
    "mode": (mode, None),
    "wait": (flag, True),
    "parent_tag": (text, None),
    **dict.fromkeys(("diff", "live", "measure_diff"), (flag, False)),
}

ROUTES = {
    "healthz": Route("GET", "/healthz", "healthz"),
    "version": Route("GET", "/version", "version"),
    "metrics": Route("GET", "/metrics", "metrics"),
    "list_snapshots": Route("GET", "/v1/snapshots", "snapshots.list"),
    "create_snapshot": Route("POST", "/v1/snapshots", "snapshots.create", _BOOT),
    "delete_snapshot": Route(
        "DELETE", "/v1/snapshots/*", "snapshots.delete", query=("cascade", "force")
    ),
    "info": Route("GET", "/v1/snapshots/*/info", "snapshots.info"),
    "compact": Route(
        "POST", "/v1/snapshots/*/compact", "snapshots.compact", {"to": (text, REQUIRED)}
    ),
    "list": Route("GET", "/v1/sandboxes", "list"),
    "spawn": Route("POST", "/v1/sandboxes", "spawn", _SPAWN),
    "get": Route("GET", "/v1/sandboxes/*", "get"),
    "delete": Route("DELETE", "/v1/sandboxes/*", "delete"),
    "ping": Route("POST", "/v1/sandboxes/*/ping", "ping"),
    "exec": Route("POST", "/v1/sandboxes/*/exec", "exec", _EXEC),
    "eval": Route("POST", "/v1/sandboxes/*/eval", "eval", {"code": (text, REQUIRED)}),
    "branch": Route("POST", "/v1/sandboxes/*/branch", "branch", _BRANCH),
    "list_workspaces": Route("GET", "/v1/workspaces", "workspaces.list"),
    "create_workspace": Route(
        "POST", "/v1/workspaces", "workspaces.create", {"name": (text, REQUIRED), **_PLACEMENT}
    ),
    "get_workspace": Route("GET", "/v1/workspaces/*", "workspaces.get"),
    "delete_workspace": Route("DELETE", "/v1/workspaces/*", "workspaces.delete"),
    "suspend": Route(
        "POST", "/v1/workspaces/*/suspend", "workspaces.suspend", {"diff": (flag, False)}
    ),
    "resume": Route("POST", "/v1/workspaces/*/resume", "workspaces.resume"),
}
