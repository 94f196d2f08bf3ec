"""The programs and the kernel that the rung needs. Finding them runs none."""

from __future__ import annotations

import os
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..protocol import RungSettings, Unavailable

INSTALL = (
    "On Debian, run `sudo apt install qemu-system-x86 linux-image-cloud-amd64 squashfs-tools "
    "busybox-static`."
)
_KVM = "/dev/kvm"


@dataclass(frozen=True)
class Tools:
    """The paths of the programs, the kernel and its modules."""

    qemu: str
    mksquashfs: str
    busybox: Path
    kernel: Path
    modules: Path | None  # None for a kernel that has all built in


def find(settings: RungSettings) -> Tools:
    """Locate all that the rung needs, or raise Unavailable with what to install."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Unavailable("it needs Linux on x86-64", "Use another rung on this host.")
    programs = (settings.qemu, "mksquashfs", "busybox", "timeout", "tar", "bash")
    qemu, mksquashfs, busybox, *_ = map(_program, programs)
    with open(busybox, "rb") as file:
        if b"/ld-" in file.read(4096):
            raise Unavailable(f"{busybox} is not linked statically", INSTALL)
    if settings.kvm and not os.access(_KVM, os.R_OK | os.W_OK):
        fix = "Run `sudo usermod -aG kvm $USER` and log in again, or unset WARMGRAPH_KVM."
        raise Unavailable(f"WARMGRAPH_KVM is set, and {_KVM} cannot be used", fix)
    kernel = _kernel(settings.qemu_kernel)
    release, root = kernel.name.partition("-")[2], kernel.parent.parent
    places = (root / folder / release for folder in ("lib/modules", "usr/lib/modules"))
    modules = next((place for place in places if release and place.is_dir()), None)
    return Tools(qemu, mksquashfs, Path(busybox), kernel, modules)


def _program(name: str) -> str:
    if found := shutil.which(name) or shutil.which(name, path="/usr/bin:/usr/sbin:/bin"):
        return found
    raise Unavailable(f"{name} is not installed", INSTALL)


def _kernel(named: Path | None) -> Path:
    """Return the named kernel, or else the newest in /boot, preferring a cloud kernel."""

    def newness(path: Path) -> tuple[bool, list[int]]:
        return "cloud" in path.name, [int(number) for number in re.findall(r"\d+", path.name)]

    kernel = named or max(Path("/boot").glob("vmlinuz-*"), key=newness, default=None)
    if kernel is None or not kernel.is_file():
        fix = f"{INSTALL} Or set WARMGRAPH_QEMU_KERNEL."
        raise Unavailable(f"there is no kernel at {kernel or '/boot/vmlinuz-*'}", fix)
    if not os.access(kernel, os.R_OK):
        raise Unavailable(f"the kernel {kernel} cannot be read", f"Run `sudo chmod a+r {kernel}`.")
    return kernel.resolve()
