"""What passes between the front and a node. Both are ours, so it is pickled, as all in Ray is.

What a guest or a caller has shaped goes as JSON text inside that, since it may nest too deeply.
"""

import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...sandboxes.encoded import EncodedInputs
from ...sandboxes.protocol import Blueprint, Check, Job, Probe, SandboxResult


class NodeFacts(NamedTuple):
    """A node's interpreter and size, which it reports as it starts."""

    fingerprint: str
    distributions: frozenset[tuple[str, str]]
    release: tuple[int, ...]
    cpus: int
    most_busy: int
    most_running: int
    most_parents: int
    memory_bytes: int


class RungState(NamedTuple):
    """One rung as it stands on one node."""

    probe: Probe
    possible_capabilities: frozenset[str] | None  # until its first probe
    max_chain: int  # 0 for a rung that keeps no parents
    own_modules: frozenset[str] | None
    own_distributions: frozenset[tuple[str, str]] | None
    checks: tuple[Check, ...]


@dataclass(frozen=True)
class ParentFacts:
    """A parent on a node, as the front is told of it."""

    rung: str
    key: str
    snapshot: bytes  # its blueprint, as the front sent it
    hash_seed: str | None
    pid: int | None
    memory_bytes: int
    template_name: str | None
    modules: frozenset[str]
    import_ms: Mapping[str, float] = field(default_factory=dict)
    sets_up_each_child: bool = False


class Failure(NamedTuple):
    """An exception in a form that pickles. Ours take other arguments than they keep."""

    kind: type[Exception]
    args: tuple[Any, ...]
    fields: dict[str, Any]

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """Pack an exception. One of a library's becomes a RuntimeError."""
        if not type(error).__module__.startswith(("warmgraph.", "builtins")):
            return cls(RuntimeError, (repr(error),), {})
        fields = {
            k: packed(v) if isinstance(v, SandboxResult) else v for k, v in vars(error).items()
        }
        return cls(type(error), error.args, fields)

    def error(self) -> Exception:
        """Return the exception that was packed."""
        error = self.kind.__new__(self.kind, *self.args)
        error.args = self.args
        for name, value in self.fields.items():
            setattr(error, name, unpacked(value) if isinstance(value, PackedResult) else value)
        return error


class PackedJob(NamedTuple):
    """A job whose snapshot is only an id, and whose inputs are JSON, with the pickled blueprint."""

    job: Job
    snapshot: bytes | None


class PackedResult(NamedTuple):
    """A result, with its variables and outputs as JSON."""

    result: SandboxResult
    values: str


def pack_job(job: Job, snapshot: bytes | None) -> PackedJob:
    """Pack a job with its pickled blueprint, which a call in a workspace does without."""
    inputs = job.inputs
    if inputs and not isinstance(inputs, EncodedInputs):
        inputs = EncodedInputs(inputs)
    return PackedJob(replace(job, snapshot=Blueprint(job.snapshot.id), inputs=inputs), snapshot)


def packed(result: SandboxResult) -> PackedResult:
    """Pack a result for sending."""
    if not (result.vars or result.outputs):
        return PackedResult(result, "")
    values = json.dumps([result.vars, result.outputs])
    return PackedResult(replace(result, vars={}, outputs=[]), values)


def unpacked(sent: PackedResult) -> SandboxResult:
    """Return the result that was packed."""
    if sent.values:
        sent.result.vars, sent.result.outputs = json.loads(sent.values)
    return sent.result


def dumps(content: object) -> bytes:
    """Pickle a message. Ray passes bytes on with far less work than any other object."""
    return pickle.dumps(content, pickle.HIGHEST_PROTOCOL)


loads = pickle.loads
