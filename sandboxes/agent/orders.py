"""Turns a job into the frames that a warden takes."""

from __future__ import annotations

import json
from typing import cast

from ..guest.system.frames import encode
from ..guest.system.messages import JobLimits, RunFrame, SnippetFields
from ..protocol import Job, Limits


def limits_field(limits: Limits) -> JobLimits:
    """Return the limits as they are sent."""
    return cast(JobLimits, vars(limits))


def snippet_fields(job: Job, may_show: bool) -> SnippetFields:
    """Return the fields that a job's `run` or `call` frame has in either case."""
    return {
        "env": dict(job.env),
        "inputs": json.dumps(job.inputs) if job.inputs else "",
        "callbacks": dict(job.callbacks),
        "stream": job.stream,
        "fetch": list(job.fetch),
        "limits": limits_field(job.limits),
        "may_show": may_show,
    }


def file_frames(job: Job) -> bytes:
    """Return the frames that put a job's files in its work directory."""
    return b"".join(encode({"op": "file", "path": path}, data) for path, data in job.files.items())


def run_frames(job: Job, order: RunFrame) -> bytes:
    """Return all the frames of a run: its files, its input, and the order with its code."""
    stdin = encode({"op": "stdin"}, job.stdin) if job.stdin else b""
    return file_frames(job) + stdin + encode(order, job.code)


def module_names(job: Job) -> list[str]:
    """Return the top-level modules that a job's files could be imported as.

    A file in any folder that is no package counts, since the code may put that on its path.
    """
    names = []
    for path in job.files:
        module = path.removesuffix("/__init__.py").removesuffix(".py")
        folder, _, name = module.rpartition("/")
        if module not in job.files and not (folder and f"{folder}/__init__.py" in job.files):
            names.append(name)
    return names
