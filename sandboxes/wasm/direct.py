"""Runs code on the bare engine, for benchmarks. With no time limit, it is for trusted code."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from ..protocol import Blueprint, Job
from . import cache, recipe
from .engine import FOLDERS, HostFunctions, WasmEngine
from .runner import instance_job
from .workers import run_order


class _CodeOnlyHost(HostFunctions):
    """The host's functions for a run that has only its code."""

    def __init__(self, code: str) -> None:
        job = Job(code.encode(), Blueprint("direct"))
        self._job = instance_job(run_order(job), job.code, [])

    def job(self) -> str:
        return self._job


class Direct:
    """Runs code on the root component, in the calling process.

        with Direct(cache_directory()) as engine:
            assert engine.run("print(1 + 1)") == "2\\n"

    `cache_folder` is that of a service which has built the component.
    """

    def __init__(self, cache_folder: Path) -> None:
        if not (path := cache.find(cache_folder / "wasm", recipe.root().key)):
            raise FileNotFoundError(f"No component is built in {cache_folder}. Use the rung once.")
        self._engine = WasmEngine(path)
        self._root = tempfile.TemporaryDirectory(prefix="wasm-direct-")
        for name in FOLDERS:
            os.mkdir(f"{self._root.name}/{name}")

    def run(self, code: str) -> str:
        """Run the code in a fresh instance, and return all its output."""
        said = bytearray()
        self._engine.host = _CodeOnlyHost(code)
        instance = self._engine.instantiate(
            self._root.name, os.devnull, said.extend, said.extend, {}
        )
        try:
            instance.call("arrive")
            instance.call("run")
        finally:
            instance.close()
        return said.decode(errors="replace")

    def __enter__(self) -> Direct:
        return self

    def __exit__(self, *_: object) -> None:
        self._root.cleanup()
