"""QEMU's command line, as a program that is started in QEMU's place receives it."""

import re
from pathlib import Path

import pytest
from warmgraph.sandboxes.qemu.process import Hardware, QemuProcess
from warmgraph.sandboxes.qemu.tools import Tools


@pytest.mark.parametrize("boots", [True, False], ids=["booting", "restoring"])
async def test_the_monitor_is_opened_without_the_option_that_qemu_11_deprecates(tmp_path, boots):
    endings = []
    with open(tmp_path / "image", "wb") as image:
        tools = Tools("echo", "mksquashfs", Path("busybox"), Path("kernel"), None)
        hardware = Hardware(tools, image, image, kvm=False, cpus=1, memory_mb=64)
        await QemuProcess(hardware, None, False, boots, 30, endings.append).ended
    (ending,) = endings  # which quotes the program's output
    assert "ended: -nodefaults " in ending
    assert "-mon" not in ending.split()
    (name,) = re.findall(r" -qmp chardev:(\w+) ", ending)
    assert f" -chardev socket,id={name},fd=" in ending
