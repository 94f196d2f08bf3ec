"""wasmtime, and the only module that imports it. The service's own process never loads this."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import wasmtime
from wasmtime import _ffi, component

from . import cache
from .recipe import ENGINE_SETTINGS

# Enough for CPython's own guard to be met first. The calling thread's stack must be larger.
STACK_BYTES = 6 << 20
FOLDERS = ("work", "tmp", "home")
_ENV = {"LANG": "C.UTF-8", "USER": "sandbox", "HOME": "/home", "TMPDIR": "/tmp"}
_PAGE = 1 << 16

Sink = str | Callable[[bytes], None]  # a path, or what takes each write


class Trapped(Exception):
    """The instance has stopped for good. The message is the engine's reason."""


class HostFunctions:
    """The functions that an instance can call. None of them may raise."""

    def job(self) -> str:
        """Return the job, as JSON."""
        return ""

    def tell(self, frame: bytes) -> None:
        """Take one frame from the guest."""

    def listen(self, within_s: float) -> bytes:
        """Return the bytes of callbacks' answers that come within that time."""
        return b""


class WasmEngine:
    """One component, loaded. It starts no thread until an instance is made, so it can be forked."""

    def __init__(self, path: Path) -> None:
        self.host = HostFunctions()
        self.cpu_base_s = 0.0
        self._engine = _new_engine()
        with cache.checked(path) as name:
            try:
                self._component = component.Component.deserialize_file(self._engine, name)
            except wasmtime.WasmtimeError as cause:
                raise cache.Damaged(f"{path} was refused: {_reason(cause)}") from None
        self._linker = component.Linker(self._engine)
        self._linker.add_wasip2()
        with self._linker.root() as root:
            root.add_func("job", lambda _: self.host.job())
            root.add_func("tell", lambda _, text: self.host.tell(text.encode("latin-1", "replace")))
            root.add_func("listen", lambda _, wait_s: self.host.listen(wait_s).decode("latin-1"))
            root.add_func("cpu", lambda _: time.process_time() - self.cpu_base_s)
        self.heap_bytes = self._measure_heap()

    def instantiate(
        self, root: str, stdin: str, stdout: Sink, stderr: Sink, mounts: Mapping[str, str]
    ) -> Instance:
        """Make an instance whose file system is `root`, and `mounts` (guest to host) read-only."""
        wasi = wasmtime.WasiConfig()
        wasi.env = _ENV.items()
        wasi.stdin_file = stdin
        for name, sink in (("stdout", stdout), ("stderr", stderr)):
            setattr(wasi, f"{name}_file" if isinstance(sink, str) else f"{name}_custom", sink)
        wasi.preopen_dir(root, "/")
        for inside, outside in mounts.items():
            wasi.preopen_dir(outside, inside, False)
        store = wasmtime.Store(self._engine)
        store.set_wasi(wasi)
        return Instance(self, store, self._linker.instantiate(store, self._component))

    def _measure_heap(self) -> int:
        """Return the size of the baked heap, which only wasmtime's refusal of it names."""
        with wasmtime.Store(self._engine) as store:
            store.set_limits(memory_size=0)
            try:
                self._linker.instantiate(store, self._component)
            except wasmtime.WasmtimeError as refusal:
                if pages := re.search(r"(\d+) pages", str(refusal)):
                    return int(pages[1]) * _PAGE
        raise RuntimeError("wasmtime does not hold an instance to its memory limit")


class Instance:
    """A copy-on-write copy of the baked heap, which serves once."""

    def __init__(
        self, engine: WasmEngine, store: wasmtime.Store, instance: component.Instance
    ) -> None:
        self._engine = engine
        self._store = store
        self._exports: dict[str, Any] = {
            name: instance.get_func(store, name) for name in ("arrive", "run", "describe")
        }

    def limit(self, memory_bytes: int) -> None:
        """Let the instance's memory grow by this much beyond the baked heap."""
        self._store.set_limits(memory_size=self._engine.heap_bytes + memory_bytes)

    def call(self, export: str) -> None:
        """Call one of the component's exports. Raises Trapped if the instance stops in it."""
        try:
            self._exports[export](self._store)
        except wasmtime.WasmtimeError as cause:
            raise Trapped(_reason(cause)) from None

    def close(self) -> None:
        """Free the instance's memory and files."""
        self._store.close()


def compile_component(path: Path) -> bytes | bytearray:
    """Compile a component to native code, and return that."""
    return component.Component.from_file(_new_engine(), str(path)).serialize()


def _new_engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    for name, value in ENGINE_SETTINGS.items():
        setattr(config, name, value)
    # wasmtime aborts if the stack for wasm is larger than this one, which has no public setter.
    _ffi.wasmtime_config_async_stack_size_set(config.ptr(), STACK_BYTES + (1 << 20))
    config.max_wasm_stack = STACK_BYTES
    if sys.platform == "darwin":  # they do not survive a fork
        config.macos_use_mach_ports = False
    return wasmtime.Engine(config)


def _reason(error: Exception) -> str:
    """Return the last line of wasmtime's error, which names the cause."""
    return str(error).strip().rpartition("\n")[2].strip()
