"""The `wasm` rung: a fresh copy-on-write instance of a pre-initialised CPython, under WASI.

    service             sandbox, with builds, workers and trial. It never imports wasmtime.
    ├─ builder          makes one component from a recipe and packages, into the cache
    └─ nursery          has one component loaded (engine), and forks a worker for each link
       └─ warden …      speaks to the service, keeps a room, and enforces the limits
          └─ runner     makes an instance ahead of each job; `inside/` is what runs in it

`processes` starts the builder and the nursery. `modules` lists what works in an instance, and
`direct` is the bare engine, for benchmarks.
"""

from .sandbox import WasmSandbox

__all__ = ["WasmSandbox"]
