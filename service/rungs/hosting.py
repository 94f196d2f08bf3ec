"""The execution layer on this machine, sized to it. A cluster has one on each node."""

import resource
from contextlib import suppress

from ...sandboxes.host import capacity
from ...sandboxes.host.scratch import Scratch
from ...sandboxes.protocol import MIB, Limits, RungSettings
from ...sandboxes.registry import WarmParentRegistry
from ..settings import Settings
from ..state import cache_directory
from .local import Rungs

# What a run or a parent is taken to need, in working out how many fit.
_TYPICAL_BYTES = 256 * MIB
_AWAKE_A_CORE = 4
_AS_THEY_ARE = (
    *("container_image", "container_cpus", "container_processes", "vm_ahead"),
    *("qemu", "qemu_kernel", "qemu_cpus", "qemu_memory_mb", "kvm"),
)


def own_rungs(settings: Settings, scratch: Scratch, owns_state: bool) -> Rungs:
    return Rungs(_rung_settings(settings, scratch, owns_state), _registry(settings))


def turns(settings: Settings) -> tuple[int, int, int]:
    """Its cores, and how many runs may be awake, and under way."""
    cpus = capacity.cpus()
    fitting = min(32 * cpus, capacity.memory_bytes() // _TYPICAL_BYTES)
    running = settings.max_running or max(fitting, 4)
    return cpus, min(_AWAKE_A_CORE * cpus, running), running


def allow_more_descriptors() -> None:
    """Every waiting request holds a connection, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _rung_settings(settings: Settings, scratch: Scratch, owns_state: bool) -> RungSettings:
    lasting = (settings.state_dir, *filter(None, [cache_directory()]))
    return RungSettings(
        python=settings.python,
        scratch=scratch.path,
        mounts=settings.mount + settings.skills,
        private=(settings.state_dir,),
        cache=cache_directory(),
        jail=settings.jail,
        landlock_abi=settings.landlock_abi,
        cgroups=settings.cgroups,
        disk_bytes=settings.max_disk_bytes,
        warming=Limits(
            timeout_s=settings.setup_timeout_s,
            memory_bytes=min(settings.setup_memory_mb * MIB, capacity.memory_bytes()),
            processes=max(settings.max_processes, 64),
        ),
        journals=lasting if owns_state else lasting[::-1],
        container_memory_bytes=settings.container_memory_mb and settings.container_memory_mb * MIB,
        **{name: getattr(settings, name) for name in _AS_THEY_ARE},
    )


def _registry(settings: Settings) -> WarmParentRegistry:
    budget = (settings.parents_memory_mb or 0) * MIB or capacity.memory_bytes() // 2
    fitting = min(16 * capacity.cpus(), capacity.memory_bytes() // _TYPICAL_BYTES)
    return WarmParentRegistry(settings.max_parents or max(fitting, 6), budget)
