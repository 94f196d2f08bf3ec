"""What is baked into the component. It runs only there, on CPython 3.14 under WASI.

    app         the entry point, which loads the rest and the parts of `guest` that they share
    library     the standard library, kept in the heap
    baking      imports done ahead of time
    heap        the last steps before the snapshot, which make an instance cheap
    life        one run, from the arrival of an instance to its exit
    calls       callbacks, and an event loop that needs no socket
    streams     writes that are not cut short
    blame       whether an exception is the fault of wasm
    host        the functions that the worker provides

None of it is trusted: a snippet shares its memory, and can say to the worker whatever it can.
"""
