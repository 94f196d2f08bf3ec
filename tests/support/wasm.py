"""Drives the wasm rung directly, with no service."""

import asyncio
import sys
from contextlib import asynccontextmanager, suppress

import psutil
from warmgraph.sandboxes.protocol import (
    Blueprint,
    Channel,
    Job,
    RungSettings,
)
from warmgraph.sandboxes.registry import WarmParentRegistry
from warmgraph.sandboxes.wasm import WasmSandbox

from support.services import wait_for

BASE = Blueprint("base", imports=("json",))
DEEP = "x = []\nfor _ in range(1_000_000): x = [x]\ndel x"


class Recorder(Channel):
    def __init__(self):
        self.written = {"stdout": b"", "stderr": b""}
        self.has_written = asyncio.Event()
        self.is_asleep = asyncio.Event()
        self.together = asyncio.Barrier(3)

    def started(self, controls):
        self.controls = controls

    def sleeping(self, asleep):
        if asleep:
            self.is_asleep.set()

    def output(self, stream, data):
        self.written[stream] += data
        self.has_written.set()

    async def call(self, name, args, kwargs):
        if name == "meet":
            await self.together.wait()
        return args[0]


@asynccontextmanager
async def opened(scratch, cache_folder, **settings):
    scratch.mkdir()
    registry = WarmParentRegistry(8, 1 << 32)
    rung = WasmSandbox(
        RungSettings(sys.executable, scratch, cache=cache_folder, **settings), registry
    )
    try:
        assert (await rung.probe()).available
        yield rung
    finally:
        await registry.drain()
        await rung.close()


def run(rung, code, channel=None, snapshot=BASE, **fields):
    return rung.execute(Job(code.encode(), snapshot, **fields), channel or Channel())


async def eventually(condition, what):
    return await asyncio.to_thread(wait_for, condition, what)


def children(program):
    """Return our direct children that run `program`. Theirs briefly have the same command line."""
    found = []
    for process in psutil.Process().children():
        with suppress(psutil.Error):
            if f"warmgraph.sandboxes.wasm.{program}" in process.cmdline():
                found.append(process)
    return found


def workers_of(rung):
    (entry,) = rung.registry.entries()
    return psutil.Process(entry.value.pid).children(recursive=True)
