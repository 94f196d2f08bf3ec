"""A Debian image with Python, made on this machine, so that no test needs an image registry."""

import fcntl
import os
import platform
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from .containers import engine
from .needs import lacking

_PACKAGES = "python3,python3-venv"


@cache
def debian_image():
    """Its name. It is made once, and stays for later test runs."""
    suite = platform.freedesktop_os_release().get("VERSION_CODENAME", "unknown")
    name = f"warmgraph-test-debian:{suite}"
    if not engine().images(name):
        _check_tools()
        mirror = _mirror(suite)
        with open("/run/lock/warmgraph-test-debian", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not engine().images(name):  # or another worker made it meanwhile
                _make(name, suite, mirror)
    return name


def _check_tools():
    if os.geteuid() != 0:
        lacking("debootstrap needs root")
    for program in ("debootstrap", "apt-get", "docker"):
        if not shutil.which(program):
            lacking(f"{program} is not installed")


def _mirror(suite):
    """Where this machine's apt gets its own release of Debian."""
    wanted = ("Label: Debian", f"Codename: {suite}", "Component: main", "Identifier: Packages")
    mirrors = _run("apt-get", "indextargets", "--format", "$(REPO_URI)", *wanted).split()
    for mirror in mirrors:
        if mirror.startswith(("http:", "https:", "file:")):
            return mirror
    lacking(f"apt knows no mirror of Debian {suite}: on Debian, run `apt-get update`")


def _make(name, suite, mirror):
    with tempfile.TemporaryDirectory(prefix="wg-debian-") as scratch:
        root, archive = Path(scratch, "root"), Path(scratch, "root.tar")
        root.mkdir()
        # On a tmpfs, dpkg's syncs cost nothing. In namespaces of its own, no mount or process of
        # debootstrap's outlives it, however it ends.
        script = f"""
            mount -t tmpfs -o mode=755 tmpfs "$1"
            debootstrap --variant=minbase --include={_PACKAGES} "$3" "$1" "$4"
            cd "$1"
            rm -r var/cache/apt/* var/lib/apt/lists/* usr/share/doc usr/share/man usr/share/locale
            tar --create --one-file-system --file "$2" .
        """
        apart = ("unshare", "--mount", "--pid", "--kill-child", "--mount-proc")
        _run(*apart, "sh", "-ec", script, "sh", root, archive, suite, mirror)
        _run("docker", "import", archive, name)


def _run(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr}"
    return done.stdout
