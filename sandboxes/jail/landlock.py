"""Landlock: which files a process may open, and which processes it may signal."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Iterable

from . import kernel

ABI_REFER, ABI_TRUNCATE, ABI_NETWORK, ABI_SCOPES = 2, 3, 4, 6
ABI_UNIX_SOCKETS = 9

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICES = (1 << 6) | (1 << 11)
_REFER, _TRUNCATE = 1 << 13, 1 << 14
# Connecting to a Unix socket that was made outside the Landlock domain. No rule grants it.
_RESOLVE_UNIX = 1 << 16
_APPLY_TO_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_TCP_BIND_AND_CONNECT = 3
_ABSTRACT_SOCKETS_AND_SIGNALS = 3
_PATH_BENEATH = 1
_GET_VERSION = 1

READ = _EXECUTE | _READ_FILE | _READ_DIR
READ_FILES = _READ_FILE
DEVICE = _READ_FILE | _WRITE_FILE | _TRUNCATE
EVERYTHING = ((1 << 15) - 1) & ~_MAKE_DEVICES


def abi_version() -> int:
    """Return the kernel's newest version of Landlock. Raises JailError where Landlock is off."""
    return kernel.call("landlock_create_ruleset", None, 0, _GET_VERSION)


def _known_rights(abi: int) -> int:
    """Return the rights over files that this version of Landlock can deny."""
    rights = (1 << 13) - 1
    if abi >= ABI_REFER:
        rights |= _REFER
    if abi >= ABI_TRUNCATE:
        rights |= _TRUNCATE
    if abi >= ABI_UNIX_SOCKETS:
        rights |= _RESOLVE_UNIX
    return rights


class Rule:
    """Rights beneath one open file or directory. It follows the inode, not the name."""

    def __init__(self, abi: int, fd: int, rights: int) -> None:
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            rights &= _APPLY_TO_A_FILE
        self.fd = fd
        self._attributes = struct.pack("=Qi", rights & _known_rights(abi), fd)

    def add_to(self, ruleset: int) -> None:
        """Add this rule to a ruleset."""
        kernel.call("landlock_add_rule", ruleset, _PATH_BENEATH, self._attributes)


def rules_for(abi: int, paths: Iterable[str], rights: int) -> list[Rule]:
    """Return a rule for each of `paths` that exists. The caller closes each rule's descriptor."""
    return [Rule(abi, os.open(path, os.O_PATH), rights) for path in paths if os.path.exists(path)]


def ruleset(abi: int, rules: Iterable[Rule], allow_tcp: bool = False) -> int:
    """Return the descriptor of a ruleset that allows `rules`, and denies all else that it can."""
    network = _TCP_BIND_AND_CONNECT if abi >= ABI_NETWORK and not allow_tcp else 0
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if abi >= ABI_SCOPES else 0
    attributes = struct.pack("QQQ", _known_rights(abi), network, scopes)
    fd = kernel.call("landlock_create_ruleset", attributes, len(attributes))
    for rule in rules:
        rule.add_to(fd)
    return fd


def restrict(fd: int) -> None:
    """Apply a ruleset to this process for good. Rulesets only intersect, so none adds a right."""
    kernel.call("landlock_restrict_self", fd)


def deny_outside_sockets() -> None:
    """Let this process and its descendants connect only to the Unix sockets that they make."""
    attributes = struct.pack("Q", _RESOLVE_UNIX | _REFER)
    fd = kernel.call("landlock_create_ruleset", attributes, len(attributes))
    # Any ruleset denies moving a file to another directory, unless a rule allows that.
    (moving,) = rules_for(ABI_UNIX_SOCKETS, ["/"], _REFER)
    moving.add_to(fd)
    restrict(fd)
    os.close(moving.fd)
    os.close(fd)
