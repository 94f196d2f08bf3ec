"""The `wasm` rung: a fresh copy-on-write instance of a pre-initialised CPython, under WASI.

    service             `sandbox`, where to start reading. It never imports wasmtime.
    ├─ builder          makes one component from a recipe and packages, into the cache
    └─ spawner          has one component loaded, and forks a warden for each link
       └─ warden …      the agent's warden, with a runner as its child
          └─ runner     makes an instance ahead of each job; `inside/` is what runs in it

A warden and its runner are together a worker. This package imports `agent`, `guest`, `jail`, `host`
and the modules directly in `sandboxes`, and no other rung.
"""

from .sandbox import WasmSandbox

__all__ = ["WasmSandbox"]
