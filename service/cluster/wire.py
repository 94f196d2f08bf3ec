"""What passes between the front and a node. Both are ours, so it is pickled, as all in Ray is.

What a guest or a caller has shaped goes as JSON text inside that, since it may nest too deeply.
"""

import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...sandboxes.protocol import Blueprint, Check, Job, Probe, SandboxResult

_NO_SNAPSHOT = Blueprint("")


class NodeFacts(NamedTuple):
    fingerprint: str
    release: tuple[int, ...]
    cpus: int
    most_awake: int
    most_running: int
    most_parents: int
    memory_bytes: int


class RungState(NamedTuple):
    probe: Probe
    hope: frozenset[str] | None  # until its first probe: the most that it could show
    max_chain: int  # 0 for a rung that keeps no parents
    own_modules: frozenset[str] | None
    checks: tuple[Check, ...]


@dataclass(frozen=True)
class ParentFacts:
    rung: str
    key: str
    snapshot: bytes  # its blueprint, as the front sent it
    hash_seed: str | None
    pid: int | None
    memory_bytes: int
    template_name: str | None
    modules: frozenset[str]
    import_ms: Mapping[str, float] = field(default_factory=dict)


class Failure(NamedTuple):
    """An exception. Ours take other arguments than they keep, which pickle cannot follow."""

    kind: type[Exception]
    args: tuple[Any, ...]
    fields: dict[str, Any]

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if not type(error).__module__.startswith(("warmgraph.", "builtins")):
            return cls(RuntimeError, (repr(error),), {})
        fields = {
            k: packed(v) if isinstance(v, SandboxResult) else v for k, v in vars(error).items()
        }
        return cls(type(error), error.args, fields)

    def error(self) -> Exception:
        error = self.kind.__new__(self.kind, *self.args)
        error.args = self.args
        for name, value in self.fields.items():
            setattr(error, name, unpacked(value) if isinstance(value, PackedResult) else value)
        return error


class PackedJob(NamedTuple):
    job: Job
    snapshot: bytes
    inputs: str


class PackedResult(NamedTuple):
    result: SandboxResult
    values: str


def pack_job(job: Job, snapshot: bytes) -> PackedJob:
    inputs = json.dumps(job.inputs) if job.inputs else ""
    return PackedJob(replace(job, snapshot=_NO_SNAPSHOT, inputs={}), snapshot, inputs)


def unpack_job(sent: PackedJob, snapshot: Blueprint) -> Job:
    sent.job.snapshot, sent.job.inputs = snapshot, json.loads(sent.inputs or "{}")
    return sent.job


def packed(result: SandboxResult) -> PackedResult:
    if not (result.vars or result.outputs):
        return PackedResult(result, "")
    values = json.dumps([result.vars, result.outputs])
    return PackedResult(replace(result, vars={}, outputs=[]), values)


def unpacked(sent: PackedResult) -> SandboxResult:
    if sent.values:
        sent.result.vars, sent.result.outputs = json.loads(sent.values)
    return sent.result


def dumps(content: object) -> bytes:
    """Ray passes bytes on with far less work than it gives any other object."""
    return pickle.dumps(content, pickle.HIGHEST_PROTOCOL)


loads = pickle.loads
