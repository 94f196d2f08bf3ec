"""The files that an interpreter needs around it in a jail."""

from __future__ import annotations

import os
from collections.abc import Sequence

# Programs, libraries and data of the system, and nothing that is this machine's own.
_SYSTEM = (
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/sys/devices/system/cpu"),
    *(f"/etc/{name}" for name in ("alternatives", "fonts", "ld.so.cache", "localtime")),
    *(f"/etc/{name}" for name in ("mime.types", "os-release", "matplotlibrc")),
    *(f"/etc/{name}" for name in ("ssl/certs", "ssl/openssl.cnf")),
)
_UNDER_A_PREFIX = (
    *("bin", "sbin", "lib", "lib32", "lib64", "libexec"),
    *("include", "share", "pyvenv.cfg"),
)


def readable(prefixes: Sequence[str], release: Sequence[int], others: Sequence[str]) -> list[str]:
    """Return the paths that a jailed interpreter must be able to read.

    `others` has its executable, its `sys.path` and its library path.
    """
    paths = [f"{at}/{name}" for at in ("/usr", "/usr/local", *prefixes) for name in _UNDER_A_PREFIX]
    debian = "/etc/python{}.{}".format(*release)  # where its sitecustomize points
    wanted = {*_SYSTEM, *paths, *others, debian}
    return sorted(path for path in wanted if path.startswith("/") and os.path.exists(path))


def search_path(executable: str) -> str:
    """Return a guest's PATH, with its own interpreter first."""
    return f"{os.path.dirname(executable)}:/usr/local/bin:/usr/bin:/bin"
