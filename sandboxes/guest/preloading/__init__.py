"""Makes a preloaded module behave as if the program had imported it.

A parent imports modules under a `recorder`, which notes in the `catalogue` what each import
consulted and what it changed. It then undoes those changes, and takes the modules out of
`sys.modules`. When a program imports one, `handover` puts it back with its dependencies and redoes
their changes, but only if `staleness` finds all that they consulted as it was. Otherwise the module
is imported afresh.

docs/internals/preloading.md has the whole design, and its limits.
"""
