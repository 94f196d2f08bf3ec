"""The process that watches one cell and enforces its limits. It runs no caller's code.

Start at `main.Warden`. The wasm rung uses the same warden, with another kind of child. This package
imports `system`, `jail` and `forking.working_set`, and nothing of `snippet` or `child`.
"""
