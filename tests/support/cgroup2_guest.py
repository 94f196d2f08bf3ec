"""A QEMU guest on Debian's kernel that has only cgroup v2, and sees this machine's files.

It is emulated, and has no network. What it writes stays in its own memory. As root,

    .venv/bin/python tests/support/cgroup2_guest.py [--root] PYTEST_ARGUMENTS...

runs pytest there, in a group that is delegated to an ordinary user as systemd would do it.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from warmgraph.kg import Ontology, shipped_text
from warmgraph.sandboxes.protocol import RungSettings, Unavailable
from warmgraph.sandboxes.qemu import initramfs, tools

CHECKOUT = Path(__file__).parents[2]
_MEMORY = "3G"
_DRIVERS = ("virtio_pci", "virtiofs", "overlay")
_ENDED = "the script ended with "
_INIT = """#!/busybox sh
set -e
for module in /modules/*.ko; do /busybox insmod $module; done
/busybox mkdir /host /changes
/busybox mount -t virtiofs -o ro host /host
/busybox mount -t tmpfs changes /changes
/busybox mkdir /changes/upper /changes/work
/busybox mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /new
/busybox mount -t devtmpfs dev /new/dev
/busybox mkdir /new/dev/shm
/busybox ln -s /proc/self/fd /new/dev/fd
/busybox mount -t tmpfs shm /new/dev/shm
/busybox mount -t proc proc /new/proc
/busybox mount -t sysfs sys /new/sys
/busybox mount -t cgroup2 -o nsdelegate groups /new/sys/fs/cgroup
/busybox ip link set lo up
/busybox cp /script /busybox /ontology-* /new/dev
exec /busybox switch_root /new /bin/bash -c \\
    'bash -e /dev/script 2>&1 | cat; echo "{ended}${{PIPESTATUS[0]}}"; /dev/busybox poweroff -f'
"""
# `in_group NAME COMMAND...` runs a command in a group, and `as_user` also delegates that to nobody.
_PRELUDE = """
export PATH=/usr/bin:/usr/sbin:/bin:/sbin HOME=/dev/shm LANG=C.UTF-8 CI=true TESTS_SLOWDOWN=20
cache=$HOME/.cache/warmgraph-tests/warmgraph
mkdir -p $cache && mv /dev/ontology-* $cache && chown -R nobody $HOME/.cache
chmod a+x {folders}
cd {checkout}
echo +memory +pids +cpu >/sys/fs/cgroup/cgroup.subtree_control
in_group() (
    mkdir -p /sys/fs/cgroup/$1
    echo 0 >/sys/fs/cgroup/$1/cgroup.procs
    exec "${{@:2}}"
)
as_user() {{
    mkdir -p /sys/fs/cgroup/$1
    chown nobody /sys/fs/cgroup/$1/{{,cgroup.procs,cgroup.subtree_control,cgroup.threads}}
    {python} -ISc "import os; os.setxattr('/sys/fs/cgroup/$1', 'user.delegate', b'1')"
    in_group $1 setpriv --reuid 65534 --regid 65534 --clear-groups "${{@:2}}"
}}
"""


def run(script, timeout_s=600, show=False):
    """Run a bash script in a new guest, and return its exit code and its output."""
    found = tools.find(RungSettings(sys.executable, Path()))
    places = (Path("/usr/libexec/virtiofsd"), Path("/usr/lib/qemu/virtiofsd"))
    if not (virtiofsd := next(filter(Path.exists, places), None)) or os.geteuid():
        raise Unavailable("sharing files needs virtiofsd, and root", "Install it, and be root.")
    folders = {*CHECKOUT.parents, CHECKOUT, *Path(sys.executable).resolve().parents}
    prelude = _PRELUDE.format(
        folders=shlex.join(map(str, folders)),
        checkout=shlex.quote(str(CHECKOUT)),
        python=shlex.quote(sys.executable),
    )
    programs = {"init": _INIT.format(ended=_ENDED).encode(), "script": (prelude + script).encode()}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wg-")))
        Ontology.parse(shipped_text(), folder / "cache")  # which takes 20 s in the guest
        programs |= {path.name: path.read_bytes() for path in folder.glob("cache/ontology-*")}
        (folder / "initramfs").write_bytes(initramfs.archive(found, _DRIVERS, programs))
        (folder / "root").mkdir()
        sharing = stack.enter_context(_share_root(virtiofsd, folder))
        stack.callback(sharing.kill)
        while not (folder / "socket").exists():
            assert sharing.poll() is None, sharing.stderr.read()
            time.sleep(0.02)
        # The emulator has one thread. Beside other tests' many, it would get too little of a core.
        command = ["nice", "-n", "-10", "timeout", str(timeout_s), *_qemu_command(found, folder)]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "errors": "replace"}
        guest = stack.enter_context(subprocess.Popen(command, **options))
        stack.callback(guest.terminate)
        output = ""
        for line in guest.stdout:
            output += line
            if show:
                print(line, end="", flush=True)
    code = output.partition(_ENDED)[2].partition("\n")[0]
    return int(code or 1), output


def pytest_command(arguments):
    """The command for pytest in a guest, where importing plugins would take many seconds."""
    options = ["--disable-plugin-autoload", "-p", "no:cacheprovider", "-p", "pytest_asyncio.plugin"]
    options += ["-p", "pytest_timeout", "--timeout=0", "-o", "markers=slow\nxdist_group"]
    return shlex.join([sys.executable, "-m", "pytest", *options, "-q", "--color=no", *arguments])


def _share_root(virtiofsd, folder):
    """Start serving a read-only view of `/`, without the file systems that are mounted in it."""
    serve = [virtiofsd, f"--socket-path={folder}/socket", "-o", f"source={folder}/root"]
    serve += ["-o", "cache=always", "-o", "sandbox=chroot", "-o", "log_level=err"]
    script = 'mount --bind -o ro / "$0" && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, folder / "root", *serve]
    return subprocess.Popen(command, stderr=subprocess.PIPE)


def _qemu_command(found, folder):
    return [
        found.qemu,
        *("-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"),
        *("-accel", "tcg", "-cpu", "Nehalem,+rdrand", "-m", _MEMORY),
        *("-object", f"memory-backend-memfd,id=ram,size={_MEMORY},share=on"),
        *("-machine", "pc,memory-backend=ram"),
        *("-chardev", f"socket,id=files,path={folder}/socket"),
        *("-device", "vhost-user-fs-pci,chardev=files,tag=host"),
        *("-kernel", found.kernel, "-initrd", folder / "initramfs"),
        *("-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off tsc=reliable"),
    ]


if __name__ == "__main__":
    arguments = sys.argv[1:]
    starter = "as_user"
    if arguments[:1] == ["--root"]:
        starter = "in_group"
        del arguments[0]
    sys.exit(run(f"{starter} tests {pytest_command(arguments)}", timeout_s=4 * 3600, show=True)[0])
