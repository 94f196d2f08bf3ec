"""The code that is built into the wasm component. It runs only there, on CPython 3.14 under WASI.

`app.py` is the entry point, and `main.py` runs one snippet. It imports only the standard library
and the modules of `guest` that `..recipe` lists. None of it is trusted: a snippet shares its
memory, and can say to the worker whatever this code can.
"""
