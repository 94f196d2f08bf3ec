"""The Monty rung: its probe, and the check of a job's code before a worker runs it."""

from __future__ import annotations

import ast
import asyncio
import sys
from collections.abc import Collection
from dataclasses import replace
from importlib import import_module

from ..host.interpreter import inspect
from ..protocol import (
    Blueprint,
    Channel,
    Echo,
    Job,
    Probe,
    RungSettings,
    Sandbox,
    SandboxFatalError,
    SandboxResult,
    Unfit,
)
from ..registry import WarmParentRegistry
from .program import program_for
from .subset.allowed import MODULES
from .subset.names import Misfit
from .subset.statements import check
from .workers import MontyWorkers

_INSTALL = "pip install '.[monty]' in the checkout"
_READ_ON_THE_LOOP = 2048  # bytes of code
_PROBE_JOB = Job(b"print(echo(6) * 7)", Blueprint("probe"), callbacks={"echo": False})
# The allow-list refuses all of these, but confinement must not rest on it.
_ESCAPE_ATTEMPTS = """
def files():
    return open("/etc/passwd").read()
def environment():
    import os
    return os.environ["PATH"]
def network():
    import socket
def processes():
    import subprocess
for attempt in (files, environment, network, processes):
    try:
        attempt()
        print("reached")
    except Exception:
        print("refused")
"""


class MontySandbox(Sandbox):
    """Runs code that fits Monty's subset of Python, each job in a fresh interpreter."""

    name = "monty"

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        super().__init__(settings, registry)
        self._workers = MontyWorkers()
        self._sums_plainly = sys.version_info < (3, 12)

    async def probe(self) -> Probe:
        """Check that Monty answers, calls back, and refuses files, sockets and processes."""
        try:
            await asyncio.to_thread(import_module, "pydantic_monty")
        except ImportError:
            return Probe(False, detail="pydantic-monty is not installed", fix=_INSTALL)
        from .run import MontyRun

        if self.settings.python != sys.executable:
            guests = await asyncio.to_thread(inspect, self.settings.python)
            self._sums_plainly = tuple(guests.release) < (3, 12)
        job = replace(_PROBE_JOB, limits=replace(_PROBE_JOB.limits, timeout_s=3))
        try:
            program = program_for(job, self._sums_plainly)
            answered = await MontyRun(job, program, Echo()).execute(self._workers)
            attempts = replace(program, source=_ESCAPE_ATTEMPTS, text=_ESCAPE_ATTEMPTS)
            attempted = await MontyRun(job, attempts, Channel()).execute(self._workers)
        except (SandboxFatalError, Unfit) as fault:
            return Probe(False, detail=str(fault), fix=f"Check MONTY_BIN, or run {_INSTALL}")
        if answered.stdout != b"42\n":
            return Probe(False, detail="Monty gave a wrong answer", fix=_INSTALL)
        shown = {"HostCallbacks"}
        if attempted.stdout == b"refused\n" * 4:
            shown.add("Confined")
        return Probe(True, frozenset(shown), "a subset of Python, in workers", modules=MODULES)

    @staticmethod
    def misfit(tree: ast.Module, inputs: Collection[str], callbacks: Collection[str]) -> str | None:
        """Return what keeps the code off Monty, such as "line 3 has a class", or None."""
        try:
            check(tree, inputs, callbacks)
        except Misfit as reason:
            return str(reason)
        return None

    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        """Run a job, or raise Unfit if Monty may not give CPython's answer."""
        from .run import MontyRun

        if len(job.code) > _READ_ON_THE_LOOP:
            program = await asyncio.to_thread(program_for, job, self._sums_plainly)
        else:
            program = program_for(job, self._sums_plainly)
        return await MontyRun(job, program, channel).execute(self._workers)

    async def close(self) -> None:
        """Kill the workers."""
        await self._workers.close()
