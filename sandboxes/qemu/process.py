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
from ..host import orphans
from ..jail import seccomp
from ..protocol import NotStarted
from .monitor import Monitor
from .tools import Tools

_KERNEL_FLAGS = "console=ttyS0 quiet panic=-1 no_timer_check cryptomgr.notests random.trust_cpu=on"
# An emulated processor does not speculate, and its clock is as steady as the host's.
_EMULATED_FLAGS = "mitigations=off tsc=reliable"
# Between the service and QEMU, since neither step is safe between a threaded fork and its exec.
# 1. The signal makes `timeout` kill QEMU when the service dies.
# 2. QEMU gives a ballooned page back by punching a hole in the RAM's file, even if that is mapped
#    privately, which would damage the template for all. With that call made to do nothing, it drops
#    only the child's own copy.
_PREPARE = """
import ctypes, os, signal, struct, sys
prctl, (service, code) = ctypes.CDLL(None).prctl, sys.argv[1:3]
prctl.argtypes = (ctypes.c_int, *[ctypes.c_void_p] * 4)
failed = prctl(1, signal.SIGALRM, 0, 0, 0) or os.getppid() != int(service)
if code:
    held = ctypes.create_string_buffer(bytes.fromhex(code))
    program = struct.pack("HP", len(code) // 16, ctypes.addressof(held))
    failed = failed or prctl(38, 1, 0, 0, 0) or prctl(22, 2, program, 0, 0)
if failed:
    sys.exit("QEMU could not be tied to the service")
os.execvp(sys.argv[3], sys.argv[3:])
"""
_NO_HOLES = seccomp.assemble({"fallocate": seccomp.DO_NOTHING}, otherwise=seccomp.ALLOW).hex()
_LAST_WORDS = 1500


@dataclass(frozen=True)
class Hardware:
    """All that a template has to be restored with. There is no network device."""

    tools: Tools
    root: IO[bytes]
    initramfs: IO[bytes]
    kvm: bool
    cpus: int
    memory_mb: int


class Process:
    def __init__(
        self,
        hardware: Hardware,
        ram: IO[bytes] | None,
        shares_ram: bool,
        boots: bool,
        max_age_s: float,
    ) -> None:
        """One that does not boot waits, paused, for a state to be sent to it."""
        self.on_end: Callable[[str], None] = lambda _: None
        self.port, port = socket.socketpair()
        near, monitor = socket.socketpair()
        self.monitor = Monitor(near)
        argv = _command(hardware, ram, shares_ram, boots, port.fileno(), monitor.fileno())
        files = [port, monitor, hardware.root, *[hardware.initramfs] * boots, *filter(None, [ram])]
        prepare = [sys.executable, "-I", "-S", "-c", _PREPARE, str(os.getpid())]
        prepare.append(_NO_HOLES if ram and not shares_ram else "")
        try:
            with port, monitor:
                self._child = subprocess.Popen(
                    [*prepare, *command.expiring(argv, max_age_s)],
                    env={"PATH": os.defpath, **orphans.label(max_age_s)},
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
        self.ended = asyncio.ensure_future(self._see_out())

    def kill(self) -> None:
        """Until it has been waited for, its number cannot be another group's."""
        if self._child.returncode is None:
            with suppress(OSError):
                os.killpg(self._child.pid, signal.SIGKILL)

    async def _see_out(self) -> str:
        reader, said = asyncio.StreamReader(), b""
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), self._child.stdout
        )
        try:
            while more := await reader.read(1 << 16):
                said = (said + more)[-_LAST_WORDS:]
        finally:
            transport.close()
            self.kill()
        words = " ".join(said.decode(errors="replace").split())
        self.on_end(reason := f"the virtual machine ended{': ' * bool(words)}{words}")
        while self._child.poll() is None:
            await asyncio.sleep(0.01)
        self.port.close()
        self.monitor.close()
        return reason


def _command(
    hardware: Hardware, ram: IO[bytes] | None, shares: bool, boots: bool, port: int, monitor: int
) -> list[str]:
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
        ("-mon", "chardev=monitor,mode=control"),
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
    """By descriptor, so that no file needs a name, and one that is replaced is not mistaken."""
    return f"/proc/self/fd/{file.fileno()}"
