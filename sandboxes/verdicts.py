"""The status, and the words, for each way in which a run can end. The same on every rung."""

from __future__ import annotations

from .protocol import MIB, Limits, Status

HOST_OUT_OF_MEMORY = "HostOutOfMemory"
_HOST_RAN_OUT = "the host ran out of memory, and the kernel killed it within its own limit"


def limit_causes(limits: Limits) -> dict[str, str]:
    """Return, by error type, the words for passing the time or the memory limit."""
    return {
        "Timeout": f"it ran for more than {limits.timeout_s:g} s",
        "MemoryLimit": f"it used more than {limits.memory_bytes // MIB} MiB of memory",
    }


def judge(ending: str, code: int | None, limits: Limits) -> tuple[Status, dict[str, str] | None]:
    """Return the status of a run that ended this way, and the error if a limit ended it."""
    if ending in ("exit", "died") and code is not None:
        if code < 0:
            return "killed", None
        return ("error" if code else "ok"), None
    causes = limit_causes(limits)
    verdicts: dict[str, tuple[Status, str, str]] = {
        "time": ("timeout", "Timeout", f"{causes['Timeout']} (timeout_s)"),
        "cpu": (
            "timeout",
            "CpuLimit",
            f"it used over {limits.cpu_s or 0:g} s of CPU (cpu_limit_s)",
        ),
        "memory": ("memory", "MemoryLimit", f"{causes['MemoryLimit']} (memory_mb)"),
        "host_memory": ("fault", HOST_OUT_OF_MEMORY, _HOST_RAN_OUT),
        "processes": (
            "killed",
            "ProcessLimit",
            f"it had more than {limits.processes} processes and threads",
        ),
        "disk": (
            "killed",
            "DiskLimit",
            "its files passed the limit on their size, number or depth",
        ),
        "cancelled": ("killed", "Cancelled", "its caller cancelled it"),
        "warmed": ("error", "Unforkable", "it left a process running. Wait for it, or end it"),
    }
    lost = ("fault", "SandboxFault", "its parent ended first, and took the exit status with it")
    status, kind, message = verdicts.get(ending, lost)
    return status, {"type": kind, "message": message, "traceback": ""}
