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

# Only debootstrap's first stage. The second runs each package's scripts, which nearly doubles
# the time, so the rest is unpacked as it is and the accounts and bytecode are made here.
_SCRIPT = """
root=$1 archive=$2 suite=$3 mirror=$4
mount -t tmpfs -o mode=755 tmpfs "$root"
cd "$root"
debootstrap --foreign --variant=minbase --include=python3,python3-venv "$suite" . "$mirror"
for package in var/cache/apt/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar --extract --skip-old-files --keep-directory-symlink
done
cp usr/share/base-passwd/passwd.master etc/passwd
cp usr/share/base-passwd/group.master etc/group
chroot . python3 -m compileall -q usr/lib/python3.*
# Each step of a build walks every file.
rm -rf debootstrap var/cache/apt var/lib/apt usr/lib/*/perl-base usr/lib/*/gconv
find usr/share -mindepth 1 -maxdepth 1 ! -name 'python*' -exec rm -r {} +
tar --create --one-file-system --file "$archive" .
"""


@cache
def debian_image():
    """Its name. It is made once, and stays for later test runs. apt does not work in it."""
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
        # In namespaces of its own, no mount or process outlives the script, however it ends.
        apart = ("unshare", "--mount", "--pid", "--kill-child", "--mount-proc")
        _run(*apart, "sh", "-ec", _SCRIPT, "sh", root, archive, suite, mirror)
        _run("docker", "import", archive, name)


def _run(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr}"
    return done.stdout
