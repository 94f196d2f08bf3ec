"""Sets up this machine's rungs from the settings, sized to its cores and memory."""

import resource
from contextlib import suppress

from ...sandboxes.host import capacity
from ...sandboxes.host.scratch import Scratch
from ...sandboxes.protocol import MIB, Limits, RungSettings
from ...sandboxes.registry import WarmParentRegistry
from ..settings import Settings
from ..state import cache_directory
from .local import LocalRungs
from .protocol import Turns

# What a run or a parent is taken to need, in working out how many fit.
_TYPICAL_BYTES = 256 * MIB


def local_rungs(settings: Settings, scratch: Scratch, owns_state: bool) -> LocalRungs:
    """Return this machine's rungs, with a registry and a number of turns that fit it."""
    rung_settings = _rung_settings(settings, scratch, owns_state)
    return LocalRungs(rung_settings, _registry(settings), _turns(settings))


def _turns(settings: Settings) -> Turns:
    cpus = capacity.cpus()
    fitting = min(32 * cpus, capacity.memory_bytes() // _TYPICAL_BYTES)
    running = settings.max_running or max(fitting, 4)
    # The one more keeps the cores in use between runs, and lets a short run past long ones.
    return Turns(cpus + 1, running)


def allow_more_descriptors() -> None:
    """Raise the soft limit on open files, since every waiting request holds a connection."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _rung_settings(settings: Settings, scratch: Scratch, owns_state: bool) -> RungSettings:
    cache = cache_directory()
    if cache is None:
        journals = (settings.state_dir,)
    elif owns_state:
        journals = (settings.state_dir, cache)
    else:
        journals = (cache, settings.state_dir)
    return RungSettings(
        python=settings.python,
        scratch=scratch.path,
        mounts=settings.mount + settings.skills,
        private=(settings.state_dir,),
        cache=cache,
        jail=settings.jail,
        landlock_abi=settings.landlock_abi,
        cgroups=settings.cgroups,
        disk_bytes=settings.max_disk_bytes,
        share_directories=settings.share_directories,
        warming=Limits(
            timeout_s=settings.setup_timeout_s,
            memory_bytes=min(settings.setup_memory_mb * MIB, capacity.memory_bytes()),
            processes=max(settings.max_processes, 64),
        ),
        journals=journals,
        container_memory_bytes=settings.container_memory_mb and settings.container_memory_mb * MIB,
        container_image=settings.container_image,
        container_cpus=settings.container_cpus,
        container_processes=settings.container_processes,
        qemu=settings.qemu,
        qemu_kernel=settings.qemu_kernel,
        qemu_cpus=settings.qemu_cpus,
        qemu_memory_mb=settings.qemu_memory_mb,
        kvm=settings.kvm,
        vm_ahead=settings.vm_ahead,
    )


def _registry(settings: Settings) -> WarmParentRegistry:
    given_mb = settings.parents_memory_mb
    budget = given_mb * MIB if given_mb else capacity.memory_bytes() // 2
    fitting = min(16 * capacity.cpus(), capacity.memory_bytes() // _TYPICAL_BYTES)
    return WarmParentRegistry(settings.max_parents or max(fitting, 6), budget)
