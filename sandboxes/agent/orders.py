"""Turns a job into the frames that a warden takes."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping
from itertools import islice
from typing import Any, cast

from ..encoded import EncodedInputs
from ..guest.programs import mentions_pip
from ..guest.system.frames import encode, header
from ..guest.system.messages.orders import CallFrame, JobLimits, OpenFrame, RunFrame, SnippetFields
from ..protocol import MIB, Job, Limits

_SEARCHED_FILES = 50
_SEARCHED_BYTES = 16_384


def limits_field(limits: Limits) -> JobLimits:
    """Return the limits as they are sent."""
    return cast(JobLimits, vars(limits))


def snippet_fields(job: Job, may_show: bool) -> SnippetFields:
    """Return the fields that a job's `run` or `call` frame has in either case."""
    is_encoded = isinstance(job.inputs, EncodedInputs)  # then `frames_for` puts them in
    fields: SnippetFields = {
        "env": dict(job.env),
        "inputs": json.dumps(job.inputs) if job.inputs and not is_encoded else "",
        "callbacks": dict(job.callbacks),
        "stream": job.stream,
        "fetch": list(job.fetch),
        "limits": limits_field(job.limits),
        "may_show": may_show,
    }
    if job.network:
        fields["proxy_variables"] = job.network.variables()
    return fields


async def frames_for(job: Job, order: RunFrame | CallFrame | OpenFrame) -> bytes:
    """Return the frames that carry a job: its files, its input, and the order with its code.

    A large job's are joined in a thread, by steps that each let the event loop run.
    """
    if _is_large(job):
        return await asyncio.to_thread(lambda: b"".join(_pieces(job, order, is_large=True)))
    return b"".join(_pieces(job, order, is_large=False))


def _is_large(job: Job) -> bool:
    size = len(job.stdin)
    if isinstance(job.inputs, EncodedInputs):
        size += job.inputs.size
    if job.files or job.env:
        size += sum(map(len, job.files.values())) + 1000 * len(job.files)
        size += sum(map(len, job.env)) + sum(map(len, job.env.values()))
    return size > MIB


def _pieces(job: Job, order: RunFrame | CallFrame | OpenFrame, is_large: bool) -> list[bytes]:
    """Return a job's frames in pieces, with nothing large copied."""
    pieces: list[bytes] = []
    for path, data in job.files.items():
        pieces += _frame([json.dumps({"op": "file", "path": path}).encode()], [data])
    blob = [job.code]
    if job.stdin and order["op"] == "call":
        blob.append(job.stdin)
    elif job.stdin:
        pieces += _frame([b'{"op": "stdin"}'], [job.stdin])
    if is_large or isinstance(job.inputs, EncodedInputs):
        return pieces + _frame(_order_text(job, order), blob)
    return [*pieces, encode(order, b"".join(blob))]


def _order_text(job: Job, order: Mapping[str, Any]) -> list[bytes]:
    """Return an order's JSON in pieces: one for encoded inputs, and one for each variable."""
    fields = dict(order)
    text = [b'{"env": {']
    for index, (name, value) in enumerate(fields.pop("env").items()):
        comma = "," if index else ""
        text.append(f"{comma}{json.dumps(name)}: {json.dumps(value)}".encode())
    text.append(b"}, ")
    if isinstance(job.inputs, EncodedInputs):
        del fields["inputs"]
        text += [b'"inputs": ', job.inputs.quoted, b", "]
    return [*text, json.dumps(fields).removeprefix("{").encode()]


def _frame(text: list[bytes], blob: list[bytes]) -> list[bytes]:
    return [header(sum(map(len, text)), sum(map(len, blob))), *text, *blob]


def may_run_pip(job: Job) -> bool:
    """Return whether a job's code, or the start of one of its first files, has the word pip."""
    if not job.files:
        return mentions_pip(job.code)
    starts = (data[:_SEARCHED_BYTES] for data in islice(job.files.values(), _SEARCHED_FILES))
    return any(map(mentions_pip, (job.code, *starts)))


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
