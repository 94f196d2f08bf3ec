"""The files that an interpreter needs around it in a jail."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence

from . import procfs

# Programs, libraries and data of the system, and nothing that is this machine's own.
_SYSTEM = (
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/sys/devices/system/cpu"),
    *(f"/etc/{name}" for name in ("alternatives", "fonts", "ld.so.cache", "localtime")),
    *(f"/etc/{name}" for name in ("mime.types", "os-release", "matplotlibrc")),
    *(f"/etc/{name}" for name in ("ssl/certs", "ssl/openssl.cnf")),
    *(f"/etc/{name}" for name in ("services", "protocols", "networks", "rpc", "timezone")),
    *(f"/etc/{name}" for name in ("debian_version", "shells", "terminfo", "inputrc")),
)
# The configuration without which installed tools do not start. Only what any user may read is
# shown. Files that often hold a password, such as Maven's settings.xml, are not listed.
_CONFIGURATION = (
    *("maven/m2.conf", "maven/logging", "R/Renviron", "R/ldpaths", "R/Makeconf", "groff", "texmf"),
    *("ssl/cert.pem", "crypto-policies", "pki/tls/openssl.cnf", "pki/tls/cert.pem"),
    *("pki/tls/certs", "pki/ca-trust/extracted", "pki/java/cacerts"),
)
_VERSIONED = ("java", "ImageMagick-")  # as /etc/java-17-openjdk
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
    wanted = {*_SYSTEM, *paths, *others, debian, *_configuration()}
    return sorted(path for path in wanted if path.startswith("/") and os.path.exists(path))


def public_parts(path: str) -> list[str]:
    """Return the fewest paths that hold all that any user may read at `path`, and no more."""
    try:
        mode = os.lstat(path).st_mode
        names = os.listdir(path) if stat.S_ISDIR(mode) else []
        if not os.stat(path).st_mode & stat.S_IROTH:
            return []
    except FileNotFoundError:
        return [path]  # a link that leads nowhere shows nothing
    except OSError:
        return []
    entries = [f"{path}/{name}" for name in names]
    parts = [part for entry in entries for part in public_parts(entry)]
    return [path] if parts == entries else parts


def _configuration() -> list[str]:
    """Return the public parts of installed tools' configuration."""
    versioned = [name for name in procfs.names_in("/etc") if name.startswith(_VERSIONED)]
    return [part for name in (*_CONFIGURATION, *versioned) for part in public_parts(f"/etc/{name}")]


def search_path(executable: str) -> str:
    """Return a guest's PATH, with its own interpreter first."""
    return f"{os.path.dirname(executable)}:/usr/local/bin:/usr/bin:/bin"
