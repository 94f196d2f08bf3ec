"""One QEMU: its command line, and its life, which ends with the service's or at the cap."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from ..guest.system import command
from ..guest.warden import priority
from ..host import orphans
from ..host.streams import read_until_closed
from ..jail import seccomp
from ..protocol import NotStarted
from .monitor import Monitor
from .tools import Tools

_KERNEL_FLAGS = "console=ttyS0 quiet panic=-1 no_timer_check cryptomgr.notests random.trust_cpu=on"
# An emulated processor does not speculate, and its clock is as steady as the host's.
_EMULATED_FLAGS = "mitigations=off tsc=reliable"
# Run before `timeout` and before QEMU, since neither step is safe between a threaded fork and its
# exec.
# 1. Each is killed when its parent dies. Not every `timeout` would pass a signal on.
# 2. QEMU gives a ballooned page back by punching a hole in the RAM's file, even if that is mapped
#    privately, which would damage the template for all. With that call made to do nothing, it drops
#    only the child's own copy.
_PREPARE = """
import ctypes, os, signal, struct, sys
prctl, code = ctypes.CDLL(None).prctl, sys.argv[1]
prctl.argtypes = (ctypes.c_int, *[ctypes.c_void_p] * 4)
failed = prctl(1, signal.SIGKILL, 0, 0, 0) or os.getppid() != int(os.environ["PARENT"])
os.environ["PARENT"] = str(os.getpid())
if code:
    held = ctypes.create_string_buffer(bytes.fromhex(code))
    program = struct.pack("HP", len(code) // 16, ctypes.addressof(held))
    failed = failed or prctl(38, 1, 0, 0, 0) or prctl(22, 2, program, 0, 0)
if failed:
    sys.exit("QEMU could not be tied to the service")
os.execvp(sys.argv[2], sys.argv[2:])
"""
_NO_HOLES = seccomp.assemble({"fallocate": seccomp.DO_NOTHING}, otherwise=seccomp.ALLOW).hex()
_KEPT_OUTPUT_BYTES = 1500


@dataclass(frozen=True)
class Hardware:
    """The virtual hardware, which a template must be restored on too. It has no network device."""

    tools: Tools
    root: IO[bytes]
    initramfs: IO[bytes]
    kvm: bool
    cpus: int
    memory_mb: int


class QemuProcess:
    """A running QEMU. `on_end` is told why it ended, and `ended` resolves once it is reaped."""

    def __init__(
        self,
        hardware: Hardware,
        ram: IO[bytes] | None,
        shares_ram: bool,
        boots: bool,
        max_age_s: float,
        on_end: Callable[[str], None],
    ) -> None:
        """Start QEMU. Unless it `boots`, it waits, paused, for a saved state to be sent to it."""
        self.port, port = socket.socketpair()
        near, monitor = socket.socketpair()
        self.monitor = Monitor(near)
        argv = _command(hardware, ram, shares_ram, boots, port.fileno(), monitor.fileno())
        files = [port, monitor, hardware.root]
        if boots:
            files.append(hardware.initramfs)
        if ram:
            files.append(ram)
        prepare = [sys.executable, "-I", "-S", "-c", _PREPARE]
        argv = [*prepare, _NO_HOLES if ram and not shares_ram else "", *argv]
        try:
            with port, monitor:
                self._child = subprocess.Popen(
                    [*prepare, "", *command.expiring(argv, max_age_s)],
                    env={
                        "PATH": os.defpath,
                        "PARENT": str(os.getpid()),
                        **orphans.label(max_age_s),
                    },
                    cwd="/",
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[file.fileno() for file in files],
                    start_new_session=True,
                )
        except (OSError, ValueError) as cause:
            self.port.close()
            self.monitor.close()
            raise NotStarted(f"QEMU could not be started: {cause}") from None
        priority.set_oom_score(self._child.pid, priority.workspace_oom_score())  # it may hold one
        self.ended = asyncio.ensure_future(self._await_end(on_end))

    def kill(self) -> None:
        """Kill QEMU's process group, unless it has been reaped and its id could be another's."""
        if self._child.returncode is None:
            with suppress(OSError):
                os.killpg(self._child.pid, signal.SIGKILL)

    async def _await_end(self, on_end: Callable[[str], None]) -> None:
        """Wait for QEMU to end, report the last of its output, and reap it."""
        tail = bytearray()

        def keep(data: bytes) -> None:
            tail[:] = (tail + data)[-_KEPT_OUTPUT_BYTES:]

        assert self._child.stdout
        try:
            await read_until_closed(self._child.stdout, keep)
        finally:
            self.kill()
        output = " ".join(tail.decode(errors="replace").split())
        on_end(f"the virtual machine ended: {output}" if output else "the virtual machine ended")
        while self._child.poll() is None:
            await asyncio.sleep(0.01)
        self.port.close()
        self.monitor.close()


def _command(
    hardware: Hardware, ram: IO[bytes] | None, shares: bool, boots: bool, port: int, monitor: int
) -> list[str]:
    """Return QEMU's command line. `port` and `monitor` are the descriptors of its two sockets."""
    backend = "memory-backend-ram"
    if ram:
        backend = f"memory-backend-file,mem-path={_path(ram)},share={'on' if shares else 'off'}"
    root = f"driver=file,filename={_path(hardware.root)},read-only=on,locking=off,node-name=root"
    options = [
        ("-machine", "pc,memory-backend=ram,usb=off,vmport=off,smm=off"),
        ("-accel", "kvm" if hardware.kvm else "tcg,tb-size=64"),
        ("-cpu", "host" if hardware.kvm else "Nehalem,+rdrand"),
        ("-smp", str(hardware.cpus)),
        ("-m", f"{hardware.memory_mb}M"),
        ("-object", f"{backend},id=ram,size={hardware.memory_mb}M,merge=on,dump=off"),
        ("-blockdev", root),
        ("-device", "virtio-blk-pci,drive=root"),
        ("-chardev", f"socket,id=port,fd={port}"),
        ("-device", "virtio-serial-pci,max_ports=2"),
        ("-device", "virtserialport,chardev=port"),
        ("-device", "virtio-balloon-pci,free-page-reporting=on"),
        ("-chardev", f"socket,id=monitor,fd={monitor}"),
        ("-qmp", "chardev:monitor"),
        ("-nic", "none"),
        ("-display", "none"),
        ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
    ]
    if boots:
        flags = _KERNEL_FLAGS if hardware.kvm else f"{_KERNEL_FLAGS} {_EMULATED_FLAGS}"
        options += [("-serial", "stdio"), ("-kernel", str(hardware.tools.kernel))]
        options += [("-initrd", _path(hardware.initramfs)), ("-append", flags)]
    else:
        options += [("-serial", "null"), ("-incoming", "defer"), ("-S",)]
    plain = ["-nodefaults", "-no-user-config", "-no-reboot"]
    return [hardware.tools.qemu, *plain, *(word for option in options for word in option)]


def _path(file: IO[bytes]) -> str:
    """Return a path to an open file, so that it needs no name and cannot be replaced under us."""
    return f"/proc/self/fd/{file.fileno()}"
