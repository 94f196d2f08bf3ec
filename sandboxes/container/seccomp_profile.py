"""The engine's seccomp profile for a container in which the jail makes namespaces.

deploy/seccomp.json is a copy of it, for compose.yaml.
"""

from __future__ import annotations

import errno
import json
import socket
from typing import Any

from ..jail import namespaces
from ..jail.syscall_numbers import NAMES
from ..jail.syscall_policy import CLONE_NEW_ANYTHING

_AF_NETLINK = 16  # for the C library's `getaddrinfo`
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, _AF_NETLINK)


def text() -> str:
    """Return the profile as JSON. It allows the calls that the jail's table names, and no other.

    That is fewer than Docker's default allows, but for those that make and enter namespaces.
    """
    narrowed = [
        _without_flags("clone", CLONE_NEW_ANYTHING),
        _without_flags("unshare", 0xFFFFFFFF & ~namespaces.KINDS_MADE),
        *(_allow(["socket"], value=int(family), op="SCMP_CMP_EQ") for family in _FAMILIES),
    ]
    plain = sorted(set(NAMES) - {rule["names"][0] for rule in narrowed})
    # For engines that ignore `defaultErrnoRet`. The C library falls back only on ENOSYS.
    absent = {
        "names": ["clone3", "openat2"],
        "action": "SCMP_ACT_ERRNO",
        "errnoRet": errno.ENOSYS,
    }
    profile = {
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": errno.ENOSYS,
        "syscalls": [_allow(plain), *narrowed, absent],
    }
    return json.dumps(profile, indent=1)


def _allow(names: list[str], **first_argument: object) -> dict[str, Any]:
    """Return a rule that allows calls, on a condition if `first_argument` gives one."""
    rule: dict[str, Any] = {"names": names, "action": "SCMP_ACT_ALLOW"}
    if first_argument:
        rule["args"] = [{"index": 0, **first_argument}]
    return rule


def _without_flags(name: str, flags: int) -> dict[str, Any]:
    """Return a rule that allows a call whose first argument has none of `flags`."""
    return _allow([name], value=flags, valueTwo=0, op="SCMP_CMP_MASKED_EQ")
