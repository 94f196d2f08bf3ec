"""Landlock: which files a process may open, and which processes it may signal."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Iterable

from . import kernel

ABI_REFER, ABI_TRUNCATE, ABI_NETWORK, ABI_SCOPES = 2, 3, 4, 6

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICES = (1 << 6) | (1 << 11)
_REFER, _TRUNCATE = 1 << 13, 1 << 14
_APPLY_TO_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_TCP_BIND_AND_CONNECT = 3
_ABSTRACT_SOCKETS_AND_SIGNALS = 3
_PATH_BENEATH = 1
_GET_VERSION = 1

READ = _EXECUTE | _READ_FILE | _READ_DIR
DEVICE = _READ_FILE | _WRITE_FILE | _TRUNCATE
EVERYTHING = ((1 << 15) - 1) & ~_MAKE_DEVICES


def abi_version() -> int:
    """The newest version that this kernel speaks. Raises JailError where Landlock is off."""
    return kernel.call("landlock_create_ruleset", None, 0, _GET_VERSION)


def _handled(abi: int) -> int:
    rights = (1 << 13) - 1
    return rights | _REFER * (abi >= ABI_REFER) | _TRUNCATE * (abi >= ABI_TRUNCATE)


class Rule:
    """Rights beneath one open file or directory. It follows the inode, not the name."""

    def __init__(self, abi: int, fd: int, rights: int) -> None:
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            rights &= _APPLY_TO_A_FILE
        self.fd = fd
        self._attributes = struct.pack("=Qi", rights & _handled(abi), fd)

    def add_to(self, ruleset: int) -> None:
        kernel.call("landlock_add_rule", ruleset, _PATH_BENEATH, self._attributes)


def rules_for(abi: int, paths: Iterable[str], rights: int) -> list[Rule]:
    """The caller closes each rule's descriptor."""
    return [Rule(abi, os.open(path, os.O_PATH), rights) for path in paths if os.path.exists(path)]


def ruleset(abi: int, rules: Iterable[Rule]) -> int:
    """A descriptor for a ruleset that denies all that this ABI can, but for `rules`."""
    attributes = struct.pack(
        "QQQ",
        _handled(abi),
        _TCP_BIND_AND_CONNECT * (abi >= ABI_NETWORK),
        _ABSTRACT_SOCKETS_AND_SIGNALS * (abi >= ABI_SCOPES),
    )
    fd = kernel.call("landlock_create_ruleset", attributes, len(attributes))
    for rule in rules:
        rule.add_to(fd)
    return fd


def restrict(fd: int) -> None:
    """For good. Layers only intersect, so a child never has more than its parent."""
    kernel.call("landlock_restrict_self", fd)
