"""Which of a request's variables come too late for a process that is already warm."""

from __future__ import annotations

from collections.abc import Mapping

from ..forkable import hash_seed_of
from ..protocol import Job, JobRefused

# A pool of threads would not survive the fork.
ONE_THREAD = dict.fromkeys(
    (
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "BLIS_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
        "NUMEXPR_NUM_THREADS",
        "ORT_INTRA_OP_NUM_THREADS",
        "ORT_INTER_OP_NUM_THREADS",
    ),
    "1",
)
NO_HELPER_THREADS = {"TOKENIZERS_PARALLELISM": "false", "ORT_DISABLE_TELEMETRY": "1"}
BASE = {"LANG": "C.UTF-8", "USER": "sandbox", **NO_HELPER_THREADS, **ONE_THREAD}

_READ_AT_START_UP = ("PYTHON", "LC_", "LD_", "MALLOC_", "GLIBC_", "OPENSSL_")


def for_agent(interpreters: Mapping[str, str], hash_seed: str | None) -> dict[str, str]:
    """Return the environment in which the agent's interpreter is started."""
    return {**BASE, **interpreters, **({"PYTHONHASHSEED": hash_seed} if hash_seed else {})}


def changed_names(job: Job) -> list[str]:
    """Return the names of the job's variables that differ from the base environment."""
    return [name for name, value in job.env.items() if BASE.get(name) != value]


def needs_new_interpreter(job: Job) -> list[str]:
    """Return the job's variables that are read only while an interpreter starts."""
    honoured = {"PYTHONUNBUFFERED"}
    if hash_seed_of(job) or job.env.get("PYTHONHASHSEED") in ("", "random"):
        honoured.add("PYTHONHASHSEED")
    names = [name for name in changed_names(job) if name not in honoured]
    return [name for name in names if name == "LANG" or name.startswith(_READ_AT_START_UP)]


def refuse_if_too_late(job: Job, seed_is_set: bool) -> None:
    """Refuse a job that needs a new interpreter, for a process whose state that would lose."""
    names = needs_new_interpreter(job) if job.env else []
    if hash_seed_of(job) and not seed_is_set:
        names.append("PYTHONHASHSEED")
    if names:
        raise JobRefused(
            "env_too_late",
            f"{names[0]} is read only as an interpreter starts, and the one that holds this "
            "snapshot's or workspace's state is already running.",
            "Leave the variable out, or use a plain run.",
        )
